"""The arithmetic that the reference implementations share, in float32."""

import torch
from torch import Tensor

from .machinery.expect import FLOAT8

LARGEST_FLOAT8 = 448.0


def normalize(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float = 0.0) -> Tensor:
    x = x.float().contiguous()  # one summation order for every layout
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x if weight is None else x * (weight.float() + weight_offset)


def to_float8(x: Tensor, scale: Tensor | None) -> Tensor:
    return (x if scale is None else x / scale).clamp(-LARGEST_FLOAT8, LARGEST_FLOAT8).to(FLOAT8)


def as_heads(x: Tensor, leading_dims: int, head_dim: int) -> Tensor:
    """A [..., heads, head_dim] view."""
    return x if x.dim() == leading_dims + 2 else x.unflatten(-1, (x.shape[-1] // head_dim, head_dim))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    """Turn the first pairs of each head. `cos` and `sin` are [..., pairs], shared by the heads."""
    pairs = cos.shape[-1]
    x, cos, sin = x.float(), cos.float().unsqueeze(-2), sin.float().unsqueeze(-2)
    front, tail = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (front[..., :pairs], front[..., pairs:]) if is_neox else (front[..., 0::2], front[..., 1::2])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-2 if is_neox else -1)
    return torch.cat([turned.flatten(-2), tail], dim=-1)


def look_up(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines for positions [..., 1] or [..., pairs]; NaN outside the table."""
    rows, pairs = table.shape[0], table.shape[1] // 2
    inside = (positions >= 0) & (positions < rows)
    row = torch.where(inside, positions, 0).long()
    column = torch.arange(pairs, device=table.device)
    table = table if rows else table.new_zeros((1, 2 * pairs))
    return torch.where(inside, table[row, column], torch.nan), table[row, column + pairs]


def store(cache: Tensor, heads: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    pages = cache if cache.dim() == 4 else as_heads(cache, 1, heads.shape[-1]).unsqueeze(0)
    if cache.is_meta or not pages.numel():
        return
    wanted = (slots >= 0) & (slots < pages.shape[0] * pages.shape[1])
    slot, heads = slots[wanted].long(), heads[wanted]
    if cache.dtype == FLOAT8:  # as bytes, since few devices can index float8
        heads = to_float8(heads.float(), None if scale is None else scale.reshape(-1, 1)).view(torch.uint8)
        pages = pages.view(torch.uint8)
    pages[slot // pages.shape[1], slot % pages.shape[1]] = heads.to(pages.dtype)
