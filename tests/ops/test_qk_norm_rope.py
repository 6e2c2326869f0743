"""QK norm, table RoPE and KV store: random cases and float64 oracles for the common suite, and known answers."""

import math

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops.heads import HEAD_DIMS

from ..suite import draw, exact
from ..suite.draw import BF16, FLOAT8, HALVES, TABLE_ROWS, randn
from ..suite.harness import check, describe


def _kv_store(m, leading, heads, dim, dtype, flat):
    cache_dtype, tokens = m.pick(dtype, FLOAT8), math.prod(leading)
    pages = m.pick((tokens + 3,), (tokens // 3 + 1, 3))
    cache_is_flat = m.pick(True, False) and len(pages) == 1
    store = {
        "v": draw.heads(m, leading, heads, dim, dtype, flat),
        "k_cache": draw.heads(m, pages, heads, dim, cache_dtype, cache_is_flat),
        "v_cache": draw.heads(m, pages, heads, dim, cache_dtype, cache_is_flat),
        # Some are negative and some past the end.
        "slots": m.index(torch.randperm(math.prod(pages) + 2, generator=m.generator)[:tokens] - 1, leading),
    }
    for name in ("k_scale", "v_scale") if cache_dtype == FLOAT8 else ():
        if (shape := m.pick(None, (), (1,), (heads,))) is not None:
            store[name] = m.normal(shape, torch.float32, mean=m.pick(0.5, 0.003), std=0.0003)
    return store


def qk_norm_rope_case(m, head_dim=None):
    dtype, head_dim = m.dtype(*HALVES), head_dim or m.pick(*HEAD_DIMS)
    leading, flat, rotary_dim = m.pick((m.tokens,), (2, m.tokens)), m.pick(True, False), draw.rotary_dim(m, head_dim)
    (q_heads, kv_heads), axes, norm = m.pick((8, 2), (5, 1), (3, 3)), m.pick((), (), (3,)), m.pick(True, True, False)
    arguments = {
        "q": draw.heads(m, leading, q_heads, head_dim, dtype, flat),
        "k": draw.heads(m, leading, kv_heads, head_dim, dtype, flat),
        "positions": m.indices((*axes, *leading), 0, TABLE_ROWS),
        "cos_sin_cache": m.normal((TABLE_ROWS, rotary_dim), m.pick(dtype, torch.float32)),
        "head_dim": head_dim if flat else None,
        "is_neox": m.pick(True, False),
        "norm": norm,
        "eps": m.pick(1e-6, 0.1),
        "weight_offset": m.pick(0.0, 1.0),
        "axis_map": m.indices((rotary_dim // 2,), 0, 3) if axes else None,
    }
    for name in ("q_weight", "k_weight"):
        arguments[name] = draw.weight(m, head_dim, dtype) if norm and m.pick(True, True, False) else None
    return arguments | (_kv_store(m, leading, kv_heads, head_dim, dtype, flat) if m.pick(True, True, False) else {})


def _stored(cache, heads, slots, scale):
    rows = cache.double().reshape(-1, *heads.shape[-2:]).clone()
    if cache.dtype == torch.float8_e4m3fn:
        heads = (heads / (1 if scale is None else scale.double().reshape(-1, 1))).clamp(-448, 448)
    for slot, token in zip(slots.flatten().tolist(), heads.flatten(0, -3), strict=True):
        if 0 <= slot < len(rows):
            rows[slot] = token
    return rows.reshape(cache.shape)


def qk_norm_rope_oracle(
    q, k, positions, cos_sin_cache, head_dim=None, is_neox=True, norm=True, eps=1e-6, q_weight=None, k_weight=None,
    weight_offset=0, axis_map=None, v=None, k_cache=None, v_cache=None, slots=None, k_scale=None, v_scale=None, **_,
):  # fmt: skip
    table, dim = exact.table(cos_sin_cache), head_dim or q.shape[-1]
    if axis_map is None:
        turn = table[positions.long()]
    else:
        turn = torch.stack([table[positions[axis].long(), pair] for pair, axis in enumerate(axis_map.tolist())], -1)
    result = {}
    for name, part, weight in (("q", q, q_weight), ("k", k, k_weight)):
        heads = exact.heads(part, turn.shape[:-1], dim)
        if norm:
            heads = exact.norm(heads, 1 if weight is None else weight.double() + weight_offset, eps)
        heads = exact.turn(heads, turn, is_neox)
        result[name] = heads.reshape(part.shape)
    if v is not None:
        result["k_cache"] = _stored(k_cache, heads, slots, k_scale)
        result["v_cache"] = _stored(v_cache, exact.heads(v, turn.shape[:-1], dim), slots, v_scale)
    return result


describe(
    "qk_norm_rope",
    qk_norm_rope_case,
    qk_norm_rope_oracle,
    bad=[
        ("k", lambda a: a["q"]),
        ("k", lambda a: a["k"][1:]),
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
