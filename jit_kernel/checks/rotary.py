"""Arguments of the RoPE ops that read tables."""

import torch
from torch import Tensor

from . import expect, heads


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool,
    enable_pdl: bool | None,
) -> None:  # fmt: skip
    expect.tensor("positions", positions, expect.INDICES)
    expect.rank("positions", positions, (1, 2), "[tokens] or [batch, tokens]")
    expect.integer("head_size", head_size, 1, heads.MAX_HEAD_DIM)
    expect.tensor("query", query, expect.FLOATS)
    heads.count_heads("query", query, tuple(positions.shape), head_size, "positions")
    if key is not None:
        expect.tensor("key", key, (query.dtype,))
        heads.count_heads("key", key, tuple(positions.shape), head_size, "positions")
    heads.angle_table(cos_sin_cache, query, head_size)
    expect.flag("is_neox", is_neox)
    expect.pdl(enable_pdl)
    expect.dense_rows(query=query, key=key, cos_sin_cache=cos_sin_cache)
    expect.memory({"query": query, "key": key}, {"positions": positions, "cos_sin_cache": cos_sin_cache})


def _heads(x: Tensor, cos: Tensor, ranks: tuple[int, ...], layout: str) -> None:
    expect.tensor("x", x, expect.FLOATS)
    expect.rank("x", x, ranks, layout)
    if x.shape[-1] % 2 or not 0 < x.shape[-1] <= heads.MAX_HEAD_DIM:
        raise ValueError(f"x must have an even last dimension from 2 to {heads.MAX_HEAD_DIM}, got {list(x.shape)}")
    heads.count_heads("x", x, tuple(x.shape[:-2]), x.shape[-1], "itself")
    expect.tensor("cos", cos, (x.dtype, torch.float32))


def _sines_and_output(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, enable_pdl: bool | None) -> None:
    expect.tensor("sin", sin, (cos.dtype,))
    expect.shape("sin", sin, cos.shape, "cos", cos)
    expect.tensor("out", out, (x.dtype,))
    expect.shape("out", out, x.shape, "x", x)
    expect.dense_rows(out=out)
    expect.pdl(enable_pdl)
    expect.memory({"out": out}, {"x": x, "cos": cos, "sin": sin}, may_be_same=("out", "x"))


def apply_rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, out: Tensor, enable_pdl: bool | None
) -> None:
    _heads(x, cos, (3, 4), "[tokens, heads, dim] or [batch, tokens, heads, dim]")
    expect.flag("interleaved", interleaved)
    tokens, dim = x.shape[-3], x.shape[-1]
    if cos.shape != (tokens, dim // 2) and not (interleaved and cos.shape == (tokens, dim)):
        raise ValueError(
            f"cos must have shape [{tokens}, {dim // 2}], or [{tokens}, {dim}] with interleaved=True, to match "
            f"x {list(x.shape)}, got {list(cos.shape)}"
        )
    _sines_and_output(x, cos, sin, out, enable_pdl)


def apply_rotary_emb(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, enable_pdl: bool | None) -> None:
    _heads(x, cos, (4,), "[batch, tokens, heads, dim]")
    tokens, dim = x.shape[1], x.shape[3]
    table = cos[0, :, 0] if cos.dim() == 4 and cos.shape[0] == cos.shape[2] == 1 else cos
    if table.dim() != 2 or table.shape[0] < tokens or table.shape[1] != dim:
        raise ValueError(
            f"cos must have shape [rows, {dim}] or [1, rows, 1, {dim}] with at least {tokens} rows to match "
            f"x {list(x.shape)}, got {list(cos.shape)}"
        )
    _sines_and_output(x, cos, sin, out, enable_pdl)
