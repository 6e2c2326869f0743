"""Attention of one new token over a cache, against float64."""

import pytest
import torch
from torch.nn import functional

from jit_kernel.ops.decode.attention import OP, WIDEST_TURNED, workspace

from ..slow import mostly_slow
from ..suite.maker import Maker, identical
from .test_matvec import assert_close, exact


def turned(x, weight, options):
    if "cos" not in options:
        return exact(x)
    x, (cos, sin) = exact(x), (exact(options[name])[:, None] for name in ("cos", "sin"))
    if options["norm"]:
        x = functional.rms_norm(x, x.shape[-1:], exact(weight) + options["weight_offset"], options["eps"])
    if cos.shape[2] < x.shape[2]:
        cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


# The sizes of a key and of a value, and whether that is the key's start.
SIZES = [(64, 64, False), (128, 128, False), (256, 256, False), (96, 96, False), (80, 40, False), (576, 512, True)]
MORE_SIZES = [
    (512, 512, False),
    (192, 128, False),
    (8, 8, False),
    (112, 112, False),
    (288, 256, True),
    (64, 320, False),
]


def check_case(seed, device, layout, length=None, batch=None):
    m, sizes = Maker(seed, device, "dense" if layout == "dense" else "sliced"), SIZES + MORE_SIZES * (device == "cuda")
    dtype = (torch.bfloat16, torch.float16)[(seed // len(sizes) if device == "cuda" else seed) % 2]
    head_dim, value_dim, is_latent = sizes[seed % len(sizes)]
    batch, kv_heads, group = batch or m.pick(1, 1, 3), m.pick(1, 2), m.pick(1, 2, 3, 8, 11)
    held, dropped = length or m.pick(0, 1, 15, 16, 17, 130, 400, 700), m.pick(0, 0, 1000)
    window, softcap = m.pick(2, 50, 390, held + 1) if dropped else 2**30, m.pick(0.0, 2.0)
    window, heads = min(window, held + 1) if dropped else window, kv_heads * group
    pads = [m.pick(0, 0, (dropped + held) // 2, dropped + held) for _ in range(batch)]
    q, k = (m.normal([batch, count, head_dim], dtype) for count in (heads, kv_heads))
    v = k[:, :, :value_dim] if is_latent else m.normal([batch, kv_heads, value_dim], dtype)
    value_at = 0 if is_latent else head_dim
    cache = torch.randn(batch, kv_heads, held + 3, max(head_dim, value_at + value_dim), generator=m.generator).to(dtype)
    firsts = [max(pad - dropped, held + 1 - window, 0) for pad in pads]
    for row, first in enumerate(firsts):  # what it must not read
        cache[row, :, :first] = cache[row, :, held:] = torch.nan
    options = {"sinks": m.pick(None, m.normal([heads], dtype, std=3)), "is_latent": is_latent}
    if head_dim <= WIDEST_TURNED and m.pick(False, True, True):
        angles = [m.pick(1, batch), m.pick(head_dim, head_dim // 2)]
        options |= {name: m.normal(angles, dtype, std=0.7) for name in ("cos", "sin")}
        options |= {"norm": m.pick(False, True), "turns_key": m.pick(False, True, True)}
    if options.get("norm"):
        options |= {name: m.normal([head_dim], dtype, std=0.7) for name in ("q_weight", "k_weight")}
        options |= {"eps": 0.1, "weight_offset": m.pick(0.0, 1.0)}
    before, cache, out = cache.clone(), cache.to(device), q.new_empty(batch, heads, value_dim)
    tables = {"place": [cache.data_ptr(), held + 3, dropped, window], "lengths": [dropped + held] * batch, "pads": pads}
    options |= {name: torch.tensor(values, device=device) for name, values in tables.items()}
    partials, arrivals = workspace(batch, heads, kv_heads, head_dim, value_dim, q.device)
    given = {"cache": cache, "partials": partials, "arrivals": arrivals, "scale": head_dim**-0.5, "softcap": softcap}
    OP.routes[False](*OP.arguments_from(q=q, k=k, v=v, out=out, **given, **options))

    after, key = cache.cpu(), turned(k, options.get("k_weight"), options if options.get("turns_key") else {})
    assert_close(after[:, :, held, :head_dim], key)
    before[:, :, held, :head_dim] = after[:, :, held, :head_dim]
    before[:, :, held, value_at : value_at + value_dim] = v.cpu()
    assert identical(after, before) and not arrivals.any() and m.unchanged_except()
    queries = exact(turned(q, options.get("q_weight"), options).to(dtype)).view(batch, kv_heads, group, head_dim)
    sinks = exact(torch.full([heads], -torch.inf) if options["sinks"] is None else options["sinks"])
    for row, first in enumerate(firsts):
        seen = exact(after[row, :, first : held + 1])
        scores = queries[row] @ seen[..., :head_dim].mT * head_dim**-0.5
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        weights = torch.cat([scores, sinks.view(kv_heads, group, 1)], -1).softmax(-1)[..., :-1]
        assert_close(out[row], (weights @ seen[..., value_at : value_at + value_dim]).flatten(0, 1))


@pytest.mark.parametrize("seed", mostly_slow(range(24), every=3))
def test_random_cases(kernel_device, seed):
    check_case(seed, kernel_device, "dense" if seed % 3 else "sliced")


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "batch"), [(32768, 1), (5000, 2), (600, 40)])
def test_long_texts_and_large_batches(length, batch):
    for seed in range(12):
        check_case(seed, "cuda", "dense", length, batch)
