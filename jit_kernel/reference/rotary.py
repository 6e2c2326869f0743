"""RoPE from tables in plain torch."""

import torch
from torch import Tensor

from .. import outputs
from ..checks import rotary as checks
from ..checks.expect import validate
from .steps import as_heads, look_up, rotate


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True,
    *, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    validate(
        "rotary_embedding",
        checks.rotary_embedding,
        positions,
        query,
        key,
        head_size,
        cos_sin_cache,
        is_neox,
        enable_pdl,
    )
    cos, sin = look_up(cos_sin_cache, positions.unsqueeze(-1))
    for part in (query, key):
        if part is not None:
            front = as_heads(part, positions.dim(), head_size)[..., : cos_sin_cache.shape[1]]
            front.copy_(rotate(front, cos, sin, is_neox))


def apply_rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False,
    *, out: Tensor | None = None, enable_pdl: bool | None = None,
) -> Tensor:  # fmt: skip
    out = outputs.like(x) if out is None else out
    validate("apply_rotary_embedding", checks.apply_rotary_embedding, x, cos, sin, interleaved, out, enable_pdl)
    step = 2 if cos.shape[1] == x.shape[-1] else 1
    return out.copy_(rotate(x, cos[:, ::step], sin[:, ::step], is_neox=False))


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, *, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    out = outputs.like(x) if out is None else out
    validate("apply_rotary_emb", checks.apply_rotary_emb, x, cos, sin, out, enable_pdl)
    cos, sin = (table.flatten(0, -2)[: x.shape[1], None].float() for table in (cos, sin))
    first, second = x.float().chunk(2, dim=-1)
    return out.copy_(x.float() * cos + torch.cat([-second, first], dim=-1) * sin)
