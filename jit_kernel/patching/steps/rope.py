"""QK norm + RoPE, by the angles that the model has worked out itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.axes import spell
from ...ops import model_rope
from ...ops.heads import HEAD_DIMS
from ...ops.machinery.expect import HALVES
from . import norms
from .launch import Unfused, require_dtype, require_unwatched, run


class Rope(NamedTuple):
    is_neox: bool
    by_value: bool  # its angles have a column for each value that turns, and else one for each pair
    columns: int  # that it reads


def require_heads(dtype: torch.dtype, head_dim: int) -> None:
    if dtype not in HALVES or head_dim not in HEAD_DIMS:
        raise Unfused(f"the fused kernel has no heads of {head_dim} in {spell(dtype)}")


def norm_arguments(q_norm: Any, k_norm: Any, q: Any, k: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    """The last four of `model_rope`. Without tensors, it checks what it can."""
    require_unwatched(q_norm)
    kind, q_weight, _ = norms.operands(q_norm) if q is None else norms.operands_for(q_norm, q)
    k_kind, k_weight = kind, None
    if k_norm is not None or k is not None:
        require_unwatched(k_norm)
        k_kind, k_weight, _ = norms.operands(k_norm) if k is None else norms.operands_for(k_norm, k)
    if kind != k_kind or kind.op == "layernorm":
        raise Unfused("the norms of Q and K are not one kind of RMSNorm")
    require_dtype(dtype, q_weight, k_weight)
    return kind.eps, q_weight, k_weight, 1.0 if kind.op == "gemma_rmsnorm" else 0.0


def turn(
    rope: Rope, normed: tuple[Any, ...] | None, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, q_out: Tensor,
    k_out: Tensor | None, across_heads: bool = False,
) -> None:  # fmt: skip
    """Heads are `[batch, tokens, heads, head_dim]`, and `normed` comes from `norm_arguments`."""
    run(
        model_rope.OP, q, k, cos, sin, q_out, k_out, rope.is_neox, rope.by_value, normed is not None, across_heads,
        *(normed or (0.0, None, None, 0.0)),
    )  # fmt: skip
