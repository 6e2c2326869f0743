"""RoPE from tables, for any head size."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import outputs
from ..checks import rotary as checks
from ..checks.expect import FLOATS
from ..kernel import Variant
from ..probes import probe
from .declare import BOTH, builtin_kernel
from .dispatch import Op, Routes, dispatcher

KERNEL = builtin_kernel("rotary", interleave=BOTH, dtype=FLOATS)


def variant(is_neox: bool, dtype: torch.dtype) -> Variant:
    return {"interleave": not is_neox, "dtype": dtype}


def _by_token(check: Callable[..., None], *, is_neox: bool) -> Routes:
    return dispatcher(Op(check.__name__, KERNEL, check, ("out",), lambda x: variant(is_neox, x.dtype)))


_adjacent = _by_token(checks.apply_rotary_embedding, is_neox=False)
_halves = _by_token(checks.apply_rotary_emb, is_neox=True)
_by_position = dispatcher(
    Op(
        "rotary_embedding",
        KERNEL,
        checks.rotary_embedding,
        writes=("query", "key"),
        variant=lambda query, is_neox: variant(is_neox, query.dtype),
    )
)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True,
    *, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """Rotate `query` and `key` in place by the rows `positions` (`[T]` or `[B, S]`) of a table.

    They have those leading dimensions, then `[heads, head_size]` or `[heads * head_size]`. The table is
    `[max_position, rotary_dim]`, cosines then sines. A position outside it gives NaN.
    """
    _by_position[is_dynamo_compiling()](positions, query, key, head_size, cos_sin_cache, is_neox, enable_pdl)


def apply_rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False,
    *, out: Tensor | None = None, enable_pdl: bool | None = None,
) -> Tensor:  # fmt: skip
    """Rotate adjacent pairs of `x`, `[S, H, D]` or `[B, S, H, D]`, by tables `[S, D/2]`.

    `interleaved` does not change the pairing. It also allows tables `[S, D]`, of which the even columns are used.
    """
    out = outputs.like(x) if out is None else out
    _adjacent[is_dynamo_compiling()](x, cos, sin, interleaved, out, enable_pdl)
    return out


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, *, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`x * cos + concat(-x[D/2:], x[:D/2]) * sin` for `x` `[B, S, H, D]` and tables `[≥S, D]` or `[1, ≥S, 1, D]`."""
    out = outputs.like(x) if out is None else out
    _halves[is_dynamo_compiling()](x, cos, sin, out, enable_pdl)
    return out


@probe
def can_use_rotary_embedding(is_neox: bool, dtype: torch.dtype) -> None:
    """Whether `rotary_embedding` runs on the current GPU."""
    KERNEL.load(**variant(is_neox, dtype))


@probe
def can_use_apply_rotary_embedding(dtype: torch.dtype) -> None:
    """Whether `apply_rotary_embedding` runs on the current GPU."""
    KERNEL.load(**variant(False, dtype))


@probe
def can_use_apply_rotary_emb(dtype: torch.dtype) -> None:
    """Whether `apply_rotary_emb` runs on the current GPU."""
    KERNEL.load(**variant(True, dtype))
