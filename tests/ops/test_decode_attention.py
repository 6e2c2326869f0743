"""Attention of one new token over a cache, against float64."""

import pytest
import torch
from torch.nn import functional

from jit_kernel.ops.decode.attention import HEAD_DIMS, OP, workspace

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


def check_case(seed, device, layout, length=None, batch=None):
    m = Maker(seed, device, "dense" if layout == "dense" else "sliced")
    dtype, head_dim = (torch.bfloat16, torch.float16)[seed // 4 % 2], HEAD_DIMS[seed % 4]
    batch, kv_heads, group = batch or m.pick(1, 1, 3), m.pick(1, 2), m.pick(1, 2, 3, 8, 11)
    held, dropped = length or m.pick(0, 1, 15, 16, 17, 130, 400, 700), m.pick(0, 0, 1000)
    window, softcap = m.pick(2, 50, 390, held + 1) if dropped else 2**30, m.pick(0.0, 2.0)
    window, heads = min(window, held + 1) if dropped else window, kv_heads * group
    pads = [m.pick(0, 0, (dropped + held) // 2, dropped + held) for _ in range(batch)]
    q, k, v = (m.normal([batch, count, head_dim], dtype) for count in (heads, kv_heads, kv_heads))
    cache = torch.randn(2, batch, kv_heads, held + 3, head_dim, generator=m.generator).to(dtype)
    firsts = [max(pad - dropped, held + 1 - window, 0) for pad in pads]
    for row, first in enumerate(firsts):  # what it must not read
        cache[:, row, :, :first] = cache[:, row, :, held:] = torch.nan
    options = {}
    if m.pick(False, True, True):
        angles = [m.pick(1, batch), m.pick(head_dim, head_dim // 2)]
        options = {name: m.normal(angles, dtype, std=0.7) for name in ("cos", "sin")} | {"norm": m.pick(False, True)}
    if options.get("norm"):
        options |= {name: m.normal([head_dim], dtype, std=0.7) for name in ("q_weight", "k_weight")}
        options |= {"eps": 0.1, "weight_offset": m.pick(0.0, 1.0)}
    before, cache, out = cache.clone(), cache.to(device), q.new_empty(q.shape)
    tables = {"place": [cache.data_ptr(), held + 3, dropped, window], "lengths": [dropped + held] * batch, "pads": pads}
    options |= {name: torch.tensor(values, device=device) for name, values in tables.items()}
    partials, arrivals = workspace(batch, heads, kv_heads, head_dim, q.device)
    given = {"cache": cache, "partials": partials, "arrivals": arrivals, "scale": head_dim**-0.5, "softcap": softcap}
    OP.routes[False](*OP.arguments_from(q=q, k=k, v=v, out=out, **given, **options))

    after = cache.cpu()
    assert_close(after[0, :, :, held], turned(k, options.get("k_weight"), options))
    before[0, :, :, held], before[1, :, :, held] = after[0, :, :, held], v.cpu()
    assert identical(after, before) and not arrivals.any() and m.unchanged_except()
    queries = exact(turned(q, options.get("q_weight"), options).to(dtype)).view(batch, kv_heads, group, head_dim)
    for row, first in enumerate(firsts):
        keys, values = exact(after[:, row, :, first : held + 1])
        scores = queries[row] @ keys.mT * head_dim**-0.5
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        assert_close(out[row], (scores.softmax(-1) @ values).flatten(0, 1))


@pytest.mark.parametrize("seed", range(32))
def test_random_cases(kernel_device, seed):
    check_case(seed, kernel_device, "dense" if seed % 3 else "sliced")


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "batch"), [(32768, 1), (5000, 2), (600, 40)])
def test_long_texts_and_large_batches(length, batch):
    for seed in range(8):
        check_case(seed, "cuda", "dense", length, batch)
