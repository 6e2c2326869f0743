"""Arguments of the fused QK norm and RoPE ops."""

import math

import torch
from torch import Tensor

from . import expect, heads

MAX_AXES = 8


def fused_qk_norm_rope(
    qkv: Tensor, num_heads_q: int, num_heads_k: int, num_heads_v: int, head_dim: int, eps: float,
    q_weight: Tensor, k_weight: Tensor, base: float, is_neox: bool, position_ids: Tensor,
    factor: float, low: float, high: float, attention_factor: float, rotary_dim: int | None, enable_pdl: bool | None,
) -> None:  # fmt: skip
    expect.tensor("qkv", qkv, expect.HALVES)
    for name, count in (("num_heads_q", num_heads_q), ("num_heads_k", num_heads_k), ("num_heads_v", num_heads_v)):
        expect.integer(name, count, 0, heads.MAX_HEADS)
    heads.built_head_dim("head_dim", head_dim)
    width = (num_heads_q + num_heads_k + num_heads_v) * head_dim
    if qkv.dim() != 2 or qkv.shape[1] != width:
        raise ValueError(
            f"qkv must have shape [tokens, {width}] for {num_heads_q} + {num_heads_k} + {num_heads_v} heads of "
            f"{head_dim}, got {list(qkv.shape)}"
        )
    heads.head_weight("q_weight", q_weight, qkv, head_dim)
    heads.head_weight("k_weight", k_weight, qkv, head_dim)
    expect.tensor("position_ids", position_ids, expect.INDICES)
    expect.shape("position_ids", position_ids, qkv.shape[:1], "qkv", qkv)
    if rotary_dim is not None:
        expect.integer("rotary_dim", rotary_dim, 2, head_dim)
        if rotary_dim % 2:
            raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
    expect.number("eps", eps, at_least=0)
    expect.number("base", base, above=0)
    expect.number("factor", factor, above=0)
    for name, value in (("low", low), ("high", high), ("attention_factor", attention_factor)):
        expect.number(name, value)
    expect.flag("is_neox", is_neox)
    expect.pdl(enable_pdl)
    expect.dense_rows(qkv=qkv, q_weight=q_weight, k_weight=k_weight)
    expect.memory({"qkv": qkv}, {"q_weight": q_weight, "k_weight": k_weight, "position_ids": position_ids})


def _cache(name: str, cache: Tensor, scale: Tensor | None, slots: tuple[int, ...], count: int, head_dim: int) -> None:
    found = heads.count_heads(f"{name}_cache", cache, slots, head_dim, "k_cache" if name == "v" else "k")
    if found != count:
        raise ValueError(f"{name}_cache must have {count} heads to match {name}, got {found}")
    if scale is not None:
        expect.tensor(f"{name}_scale", scale, (torch.float32,))
        if cache.dtype != expect.FLOAT8:
            raise ValueError(f"{name}_scale is for float8 caches, got a cache of {expect.either([cache.dtype])}")
        if scale.dim() > 1 or scale.numel() not in (1, count):
            raise ValueError(f"{name}_scale must have shape [], [1] or [{count}], got {list(scale.shape)}")


def _store(
    q: Tensor, leading: tuple[int, ...], k_heads: int, head_dim: int, v: Tensor | None, k_cache: Tensor | None,
    v_cache: Tensor | None, slots: Tensor | None, k_scale: Tensor | None, v_scale: Tensor | None,
) -> None:  # fmt: skip
    needed = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    if v is None or k_cache is None or v_cache is None or slots is None:
        if any(value is not None for value in (*needed.values(), k_scale, v_scale)):
            missing = ", ".join(name for name, value in needed.items() if value is None)
            raise ValueError(f"the KV store needs v, k_cache, v_cache and slots together, got no {missing}")
        return
    expect.tensor("v", v, (q.dtype,))
    v_heads = heads.count_heads("v", v, leading, head_dim, "positions")
    expect.tensor("k_cache", k_cache, (q.dtype, expect.FLOAT8))
    expect.tensor("v_cache", v_cache, (k_cache.dtype,))
    expect.rank("k_cache", k_cache, (2, 3, 4), "[slots, heads, head_dim] or [blocks, block size, heads, head_dim]")
    paged = k_cache.dim() == 4
    expect.rank("v_cache", v_cache, (4,) if paged else (2, 3), f"{'paged' if paged else 'flat'} like k_cache")
    cache_slots = tuple(k_cache.shape[: 2 if paged else 1])
    if math.prod(cache_slots) >= 2**31:
        raise ValueError(f"k_cache must have fewer than 2^31 slots, got shape {list(k_cache.shape)}")
    _cache("k", k_cache, k_scale, cache_slots, k_heads, head_dim)
    _cache("v", v_cache, v_scale, cache_slots, v_heads, head_dim)
    expect.tensor("slots", slots, expect.INDICES)
    expect.shape("slots", slots, leading, "q", q)


def qk_norm_rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin_cache: Tensor, head_dim: int | None, is_neox: bool, norm: bool,
    eps: float, q_weight: Tensor | None, k_weight: Tensor | None, weight_offset: float, axis_map: Tensor | None,
    v: Tensor | None, k_cache: Tensor | None, v_cache: Tensor | None, slots: Tensor | None,
    k_scale: Tensor | None, v_scale: Tensor | None, enable_pdl: bool | None,
) -> None:  # fmt: skip
    expect.tensor("q", q, expect.HALVES)
    expect.tensor("k", k, (q.dtype,))
    expect.tensor("positions", positions, expect.INDICES)
    if axis_map is None:
        expect.rank("positions", positions, (1, 2), "[tokens] or [batch, tokens], or come with an axis_map")
    else:
        expect.rank("positions", positions, (2, 3), "[axes, tokens] or [axes, batch, tokens] beside an axis_map")
        if not 1 <= positions.shape[0] <= MAX_AXES:
            raise ValueError(f"positions must have 1 to {MAX_AXES} axes, got shape {list(positions.shape)}")
    leading = tuple(positions.shape[0 if axis_map is None else 1 :])
    if head_dim is None:
        layout = f"[{', '.join(map(str, leading))}, heads, head_dim] to match positions, unless head_dim is given"
        expect.rank("q", q, (len(leading) + 2,), layout)
        head_dim = int(q.shape[-1])
    heads.built_head_dim("head_dim", head_dim)
    heads.count_heads("q", q, leading, head_dim, "positions")
    k_heads = heads.count_heads("k", k, leading, head_dim, "positions")
    heads.angle_table(cos_sin_cache, q, head_dim)
    if axis_map is not None:
        expect.tensor("axis_map", axis_map, expect.INDICES)
        expect.shape("axis_map", axis_map, [cos_sin_cache.shape[1] // 2], "cos_sin_cache", cos_sin_cache)
    expect.flag("is_neox", is_neox)
    expect.flag("norm", norm)
    expect.number("eps", eps, at_least=0)
    expect.number("weight_offset", weight_offset)
    expect.pdl(enable_pdl)
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            heads.head_weight(name, weight, q, head_dim)
            if not norm:
                raise ValueError(f"{name} belongs to the norm, but norm is False")
    _store(q, leading, k_heads, head_dim, v, k_cache, v_cache, slots, k_scale, v_scale)
    written = {"q": q, "k": k, "k_cache": k_cache, "v_cache": v_cache}
    read = {"v": v, "cos_sin_cache": cos_sin_cache, "q_weight": q_weight, "k_weight": k_weight}
    expect.dense_rows(**written, **read)
    strided = {"positions": positions, "axis_map": axis_map, "slots": slots, "k_scale": k_scale, "v_scale": v_scale}
    expect.memory(written, {**read, **strided})
