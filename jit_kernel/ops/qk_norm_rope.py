"""QK norm, RoPE from a table and the KV store, in one launch."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..checks import qk as checks
from ..checks.expect import FLOAT8, HALVES
from ..checks.heads import HEAD_DIMS
from ..kernel import Variant
from ..probes import probe
from .declare import BOTH, builtin_kernel
from .dispatch import Op, dispatcher

KERNEL = builtin_kernel(
    "qk_norm_rope", head_dim=HEAD_DIMS, interleave=BOTH, kv_cache=("none", "same", "fp8"), dtype=HALVES
)


def variant(head_dim: int, is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None) -> Variant:
    kv_cache = {None: "none", dtype: "same", FLOAT8: "fp8"}.get(cache_dtype)
    if kv_cache is None:
        raise ValueError(f"qk_norm_rope: cache_dtype must be None, {dtype} or {FLOAT8}, got {cache_dtype}")
    return {"head_dim": head_dim, "interleave": not is_neox, "kv_cache": kv_cache, "dtype": dtype}


def _variant_of(q: Tensor, head_dim: int | None, is_neox: bool, k_cache: Tensor | None) -> Variant:
    return variant(head_dim or q.shape[-1], is_neox, q.dtype, None if k_cache is None else k_cache.dtype)


_run = dispatcher(Op("qk_norm_rope", KERNEL, checks.qk_norm_rope, ("q", "k", "k_cache", "v_cache"), _variant_of))


def qk_norm_rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin_cache: Tensor, *, head_dim: int | None = None,
    is_neox: bool = True, norm: bool = True, eps: float = 1e-6, q_weight: Tensor | None = None,
    k_weight: Tensor | None = None, weight_offset: float = 0.0, axis_map: Tensor | None = None,
    v: Tensor | None = None, k_cache: Tensor | None = None, v_cache: Tensor | None = None, slots: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """RMSNorm, then RoPE, on each head of `q` and `k` in place, and optionally store K and V in a cache.

    Args:
        q, k: `[tokens, heads, head_dim]`, or `[tokens, heads * head_dim]` with `head_dim` given. Here
            and below, `tokens` may be `batch, tokens`.
        positions: `[tokens]`, or `[axes, tokens]` with `axis_map`. Outside the table they give NaN.
        cos_sin_cache: `[max_position, rotary_dim]`, cosines then sines; see `RopeConfig`.
        norm: False for models with no QK norm.
        q_weight, k_weight: `[head_dim]`. The norm is multiplied by `weight_offset + weight`, or by 1 if None.
        axis_map: `[rotary_dim / 2]`, the row of `positions` that each pair uses.
        v: Shaped like `k`. Only copied.
        k_cache, v_cache: `[slots, heads, head_dim]`, `[slots, heads * head_dim]` or
            `[blocks, block size, heads, head_dim]`, in q's dtype or float8_e4m3fn.
        slots: `[tokens]`. A token whose slot is negative or past the end is not stored.
        k_scale, v_scale: float32, one value or one per head. A float8 cache gets `value / scale`, saturated.
    """
    _run[is_dynamo_compiling()](
        q, k, positions, cos_sin_cache, head_dim, is_neox, norm, eps, q_weight, k_weight, weight_offset, axis_map,
        v, k_cache, v_cache, slots, k_scale, v_scale, enable_pdl,
    )  # fmt: skip


@probe
def can_use_qk_norm_rope(
    head_dim: int, is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
) -> None:
    """Whether `qk_norm_rope` runs on the current GPU. `cache_dtype` is None for calls with no KV store."""
    KERNEL.load(**variant(head_dim, is_neox, dtype, cache_dtype))
