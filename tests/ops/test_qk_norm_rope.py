"""QK norm, table RoPE and KV store: random cases and float64 oracles for the common suite, and known answers."""

import math

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops.heads import HEAD_DIMS

from ..suite import draw, exact
from ..suite.draw import BF16, FLOAT8, HALVES, TABLE_ROWS, randn
from ..suite.harness import Call, check, describe


def _kv_store(m, leading, heads, dim, v_dim, dtype, flat):
    cache_dtype, tokens = m.pick(dtype, FLOAT8), math.prod(leading)
    pages = m.pick((tokens + 3,), (tokens // 3 + 1, 3))
    cache_is_flat = m.pick(True, False) and len(pages) == 1 and not (flat and v_dim != dim)
    store = {
        "v": draw.heads(m, leading, heads, v_dim, dtype, flat),
        "k_cache": draw.heads(m, pages, heads, dim, cache_dtype, cache_is_flat),
        "v_cache": draw.heads(m, pages, heads, v_dim, cache_dtype, cache_is_flat),
        "slots": draw.slots(m, leading, pages),
    }
    for name in ("k_scale", "v_scale") if cache_dtype == FLOAT8 else ():
        if (shape := m.pick(None, (), (1,), (heads,))) is not None:
            store[name] = m.normal(shape, torch.float32, mean=m.pick(0.5, 0.003), std=0.0003)
    return store


def qk_norm_rope_case(m, head_dim=None, stages=None):
    stages = stages or m.pick("basic", "basic", "extended", "across_heads")
    # Few head sizes for the rarer variants, since each costs a compile.
    head_dim = head_dim or m.pick(*(HEAD_DIMS if stages == "basic" else (80, 128)))
    dtype, extended, across = m.dtype(*HALVES), stages != "basic", stages == "across_heads"
    leading, flat, rotary_dim = m.pick((m.tokens,), (2, m.tokens)), m.pick(True, False), draw.rotary_dim(m, head_dim)
    (q_heads, kv_heads), axes = m.pick((8, 2), (5, 1), (3, 3), (18, 9)), m.pick((), (), (3,))
    norm, by_index = across or m.pick(True, True, False), extended and not axes and m.pick(True, False)
    shared = m.pick(leading, leading, leading[-1:], (*[1] * (len(leading) - 1), m.tokens))
    arguments = {
        "q": draw.heads(m, leading, q_heads, head_dim, dtype, flat),
        "k": draw.heads(m, leading, kv_heads, head_dim, dtype, flat) if m.pick(*[True] * 5, False) else None,
        "positions": None if by_index else m.indices((*axes, *shared), 0, TABLE_ROWS),
        "cos_sin_cache": m.normal((m.tokens if by_index else TABLE_ROWS, rotary_dim), m.pick(dtype, torch.float32)),
        "head_dim": head_dim if flat else None,
        "is_neox": m.pick(True, False),
        "norm": norm,
        "eps": m.pick(1e-6, 0.1),
        "weight_offset": m.pick(0.0, 1.0),
        "axis_map": m.indices((rotary_dim // 2,), 0, 3) if axes else None,
        "norm_across_heads": across,
    }
    for name, count in (("q", q_heads), ("k", kv_heads)):
        if arguments[name] is not None and norm and m.pick(True, True, False):
            arguments[f"{name}_weight"] = draw.weight(m, head_dim * (count if across else 1), dtype)
        if arguments[name] is not None and extended and m.pick(True, False):
            arguments[f"{name}_out"] = draw.heads(m, leading, count, head_dim, dtype, flat)
    if arguments["k"] is not None and m.pick(True, True, False):
        v_dim = m.pick(head_dim, head_dim - 16, 32) if extended else head_dim
        arguments |= _kv_store(m, leading, kv_heads, head_dim, v_dim, dtype, flat)
    return arguments


def qk_norm_rope_oracle(
    q, k, positions, cos_sin_cache, head_dim=None, is_neox=True, norm=True, eps=1e-6, q_weight=None, k_weight=None,
    weight_offset=0, axis_map=None, v=None, k_cache=None, v_cache=None, slots=None, k_scale=None, v_scale=None,
    norm_across_heads=False, q_out=None, k_out=None, **_,
):  # fmt: skip
    table, dim, leading = exact.table(cos_sin_cache), head_dim or q.shape[-1], q.shape[: -1 if head_dim else -2]
    if axis_map is None:
        turn = table[: leading[-1]] if positions is None else table[positions.long()]
    else:
        turn = torch.stack([table[positions[axis].long(), pair] for pair, axis in enumerate(axis_map.tolist())], -1)
    result = {}
    for name, part, weight, out in [("q", q, q_weight, q_out), ("k", k, k_weight, k_out)][: 1 if k is None else 2]:
        heads = exact.heads(part, leading, dim)
        if norm:
            rows = heads.flatten(-2) if norm_across_heads else heads
            heads = exact.norm(rows, exact.gain(weight, weight_offset), eps).reshape(heads.shape)
        heads = exact.turn(heads, turn, is_neox)
        result[name if out is None else f"{name}_out"] = heads.reshape(part.shape)
    if v is not None:
        v_dim = math.prod(v.shape[len(leading) :]) // heads.shape[-2]
        result["k_cache"] = exact.stored(k_cache, heads, slots, k_scale)
        result["v_cache"] = exact.stored(v_cache, exact.heads(v, leading, v_dim), slots, v_scale)
    return result


describe(
    "qk_norm_rope",
    qk_norm_rope_case,
    qk_norm_rope_oracle,
    bad=[
        ("k", lambda a: a["q"]),
        ("k", lambda a: a["q"][1:].clone()),
        ("q_out", lambda a: a["q"][..., 1:].clone()),
        ("positions", lambda a: torch.zeros(7, dtype=torch.int32, device=a["q"].device)),
        ("cos_sin_cache", lambda a: a["cos_sin_cache"][:, 1:]),
        ("cos_sin_cache", lambda a: a["cos_sin_cache"].new_zeros(4, 514)),
        ("k_scale", lambda a: a["q"].new_ones(7, dtype=torch.float32)),
    ],
)


def test_an_axis_that_does_not_exist_gives_nan(device):
    q, axis_map = randn(3, 2, 64, device=device), torch.tensor([0, 1, 2, -1] * 8, device=device)
    positions = torch.ones(2, 3, dtype=torch.int32, device=device)
    jk.qk_norm_rope(q, q[:, :0], positions, randn(4, 64, device=device), axis_map=axis_map)
    assert q.isnan().all(dim=0).all(dim=0).tolist() == [False, False, True, True] * 16


@pytest.mark.parametrize("cache_dtype", [BF16, FLOAT8])
def test_packed_qkv_into_a_cache_with_heads_before_slots(device, cache_dtype):
    q, k, v = randn(5, 12, 128, device=device).split([8, 2, 2], dim=1)
    k_cache, v_cache = randn(3, 2, 2, 4, 128, device=device, dtype=cache_dtype).transpose(2, 3).unbind(1)
    slots = torch.tensor([11, -1, 0, 12, 2**32 + 1], device=device)
    tensors = {"positions": torch.arange(5, device=device), "cos_sin_cache": randn(5, 128, device=device)}
    check("qk_norm_rope", q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, **tensors)


@pytest.mark.parametrize("stages", ["extended", "across_heads"])
@pytest.mark.parametrize("head_dim", [64, 96, 192, 256, 512])
@pytest.mark.slow
def test_the_other_head_sizes(device, stages, head_dim):
    for layout in ("dense", "odd"):
        Call("qk_norm_rope", head_dim, device, layout, {"head_dim": head_dim, "stages": stages}).check()


@pytest.mark.parametrize("head_dim", [64, 80, 128, 512])
def test_a_norm_across_as_many_heads_as_it_takes(device, head_dim):
    q, k = randn(2, 2, 10240 // head_dim, head_dim, device=device)
    arguments = {"positions": None, "cos_sin_cache": randn(2, 32, device=device), "norm_across_heads": True}
    check("qk_norm_rope", q=q, k=k[:, :3], q_weight=randn(10240, device=device), **arguments)
    with pytest.raises(ValueError, match="at most 10240 values"):
        jk.qk_norm_rope(torch.cat([q, k], 1), None, **arguments)


def test_text_and_image_go_into_one_joint_buffer(device):
    table, joint = randn(9, 128, device=device), torch.zeros(2, 2, 9, 3, 128, dtype=BF16, device=device)
    for part in (slice(0, 4), slice(4, 9)):
        (q, k), (q_out, k_out) = randn(2, 2, part.stop - part.start, 3, 128, device=device), joint[:, :, part]
        check("qk_norm_rope", q=q, k=k, positions=None, cos_sin_cache=table[part], q_out=q_out, k_out=k_out)
    assert joint.abs().sum(-1).all()


def test_k_of_192_and_v_of_128(device):
    (q, k), v = randn(2, 5, 4, 192, device=device), randn(5, 4, 128, device=device)
    caches = {"k_cache": randn(8, 4 * 192, device=device), "v_cache": randn(8, 4 * 128, device=device)}
    at = torch.arange(5, device=device)
    check("qk_norm_rope", q=q, k=k, v=v, positions=at, cos_sin_cache=randn(5, 64, device=device), slots=at, **caches)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda x: {"cos_sin_cache": x[0, :2]}, "a row for each of the 3 tokens"),
        (lambda x: {"axis_map": x[0, 0, :32].long()}, "axis_map needs positions"),
        (lambda x: {"k_out": x.clone()}, "k_out belongs to k"),
        (lambda x: {"norm": False, "norm_across_heads": True}, "belongs to the norm"),
        (lambda x: {"norm_across_heads": True, "q_weight": x[0, 0].clone()}, r"shape \[256\] to match all heads"),
    ],
)
def test_options_that_do_not_fit(device, options, words):
    q = randn(3, 4, 64, device=device)
    arguments = {"q": q, "k": None, "positions": None, "cos_sin_cache": randn(3, 64, device=device)}
    with pytest.raises(ValueError, match=f"qk_norm_rope: .*{words}"):
        jk.qk_norm_rope(**arguments | options(q.clone()))
