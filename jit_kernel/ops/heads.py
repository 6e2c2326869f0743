"""What the checks of the ops on attention heads share."""

import torch
from torch import Tensor

from .machinery import expect

HEAD_DIMS = (64, 80, 96, 128, 192, 256, 512)
MAX_HEADS = MAX_HEAD_DIM = 1 << 20


def built_head_dim(name: str, head_dim: int) -> None:
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"{name} must be {expect.either(HEAD_DIMS)}, got {head_dim}")


def count_heads(name: str, value: Tensor, leading: tuple[int, ...], head_dim: int, like: str) -> int:
    """`value` has the leading dimensions of `like`, then [heads, head_dim] or [heads * head_dim]."""
    rest = value.shape[len(leading) :]
    fits = (len(rest) == 1 and rest[0] % head_dim == 0) or (len(rest) == 2 and rest[1] == head_dim)
    if not fits or value.shape[: len(leading)] != leading:
        front = ", ".join(map(str, leading))
        raise ValueError(
            f"{name} must have shape [{front}, heads, {head_dim}] or [{front}, heads * {head_dim}] to match {like}, "
            f"got {list(value.shape)}"
        )
    heads = rest[0] if len(rest) == 2 else rest[0] // head_dim
    if heads > MAX_HEADS:
        raise ValueError(f"{name} must have at most {MAX_HEADS} heads, got {heads}")
    return heads


def head_weight(name: str, weight: Tensor, like: Tensor, width: int, of: str = "head_dim") -> None:
    expect.dtype(name, weight, like.dtype, torch.float32)
    if weight.shape != (width,):
        expect.refuse_shape(name, weight, [width], f" to match {of}")


def angle_table(table: Tensor, like: Tensor, head_dim: int) -> None:
    expect.dtype("cos_sin_cache", table, like.dtype, torch.float32)
    if table.dim() != 2 or table.shape[1] % 2 or not 0 < table.shape[1] <= head_dim:
        raise ValueError(
            f"cos_sin_cache must have shape [positions, rotary_dim] with an even rotary_dim from 2 to {head_dim}, "
            f"got {list(table.shape)}"
        )
    if table.shape[0] >= 2**31:
        raise ValueError(f"cos_sin_cache must have fewer than 2^31 rows, got {list(table.shape)}")
