"""Fused QK norm and RoPE in plain torch."""

import torch
from torch import Tensor

from ..checks import qk as checks
from ..checks.expect import FLOAT8, validate
from ..frequencies import frequencies
from .steps import as_heads, look_up, normalize, rotate, to_float8


def fused_qk_norm_rope(
    qkv: Tensor, num_heads_q: int, num_heads_k: int, num_heads_v: int, head_dim: int, eps: float,
    q_weight: Tensor, k_weight: Tensor, base: float, is_neox: bool, position_ids: Tensor,
    factor: float, low: float, high: float, attention_factor: float, rotary_dim: int | None = None,
    *, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    validate(
        "fused_qk_norm_rope", checks.fused_qk_norm_rope, qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps,
        q_weight, k_weight, base, is_neox, position_ids, factor, low, high, attention_factor, rotary_dim, enable_pdl,
    )  # fmt: skip
    # MPS and NPUs have no float64, which far positions need.
    where = qkv.device if qkv.device.type in ("cuda", "meta") else torch.device("cpu")
    angle = position_ids.to(where)[:, None] * frequencies(base, rotary_dim or head_dim, factor, low, high, where)
    cos, sin = ((wave * attention_factor).float().to(qkv.device) for wave in (angle.cos(), angle.sin()))
    heads = as_heads(qkv, 1, head_dim)
    q, k = heads[:, :num_heads_q], heads[:, num_heads_q : num_heads_q + num_heads_k]
    for part, weight in ((q, q_weight), (k, k_weight)):
        part.copy_(rotate(normalize(part, weight, eps), cos, sin, is_neox))


def fused_qk_norm_rope_out(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, position_ids: Tensor,
    num_heads_q: int, num_heads_k: int, num_heads_v: int, head_dim: int, eps: float, base: float, is_neox: bool,
    factor: float, low: float, high: float, attention_factor: float, rotary_dim: int | None,
    *, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    fused_qk_norm_rope(
        qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, q_weight, k_weight, base, is_neox, position_ids,
        factor, low, high, attention_factor, rotary_dim, enable_pdl=enable_pdl,
    )  # fmt: skip


def _store(cache: Tensor, heads: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    pages = cache if cache.dim() == 4 else as_heads(cache, 1, heads.shape[-1]).unsqueeze(0)
    if cache.is_meta or not pages.numel():
        return
    wanted = (slots >= 0) & (slots < pages.shape[0] * pages.shape[1])
    slot, heads = slots[wanted].long(), heads[wanted]
    if cache.dtype == FLOAT8:  # as bytes, since few devices can index float8
        heads = to_float8(heads.float(), None if scale is None else scale.reshape(-1, 1)).view(torch.uint8)
        pages = pages.view(torch.uint8)
    pages[slot // pages.shape[1], slot % pages.shape[1]] = heads.to(pages.dtype)


def qk_norm_rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin_cache: Tensor, *, head_dim: int | None = None,
    is_neox: bool = True, norm: bool = True, eps: float = 1e-6, q_weight: Tensor | None = None,
    k_weight: Tensor | None = None, weight_offset: float = 0.0, axis_map: Tensor | None = None,
    v: Tensor | None = None, k_cache: Tensor | None = None, v_cache: Tensor | None = None, slots: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    validate(
        "qk_norm_rope", checks.qk_norm_rope, q, k, positions, cos_sin_cache, head_dim, is_neox, norm, eps, q_weight,
        k_weight, weight_offset, axis_map, v, k_cache, v_cache, slots, k_scale, v_scale, enable_pdl,
    )  # fmt: skip
    if axis_map is None:
        by_pair = positions.unsqueeze(-1)
    else:
        known = (axis_map >= 0) & (axis_map < positions.shape[0])
        by_pair = torch.where(known, positions.movedim(0, -1)[..., torch.where(known, axis_map, 0).long()], -1)
    cos, sin = look_up(cos_sin_cache, by_pair)
    leading_dims, head_dim = by_pair.dim() - 1, head_dim or q.shape[-1]
    for part, weight in ((q, q_weight), (k, k_weight)):
        heads = as_heads(part, leading_dims, head_dim)
        turned = rotate(normalize(heads, weight, eps, weight_offset) if norm else heads, cos, sin, is_neox)
        heads.copy_(turned)
    if v is not None and k_cache is not None and v_cache is not None and slots is not None:
        _store(k_cache, turned, slots, k_scale)
        _store(v_cache, as_heads(v, leading_dims, head_dim), slots, v_scale)
