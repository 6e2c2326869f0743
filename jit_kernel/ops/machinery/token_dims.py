"""Finds out whether a call that passed its check would pass with any other number of tokens.

A server's token count changes with every batch, and Python's check takes ten times as long as a launch.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ...torch_bridge.native import byte_span

# Rules compare sizes with each other and with limits, so one that holds at both ends holds in between.
# The larger is a prime, which no rule of divisibility lets pass.
TOKEN_RANGE = (2, 1_048_573)

# The dimension that may take any size in TOKEN_RANGE, and one that may take any stride which steps over those; or -1.
Dims = tuple[int, int]


def _first_dim(tensor: Tensor) -> int:
    return next((dim for dim, size in enumerate(tensor.shape) if size != 1), -1)


def _outer_dim(tensor: Tensor, dim: int) -> int:
    """The last dimension, if it steps over all the tokens in `dim`, as it does in columns of scales. Else -1."""
    last = tensor.dim() - 1
    is_outer = (
        0 <= dim < last and tensor.shape[last] > 1 and tensor.stride(last) >= tensor.shape[dim] * tensor.stride(dim)
    )
    return last if is_outer else -1


def _stay_apart(tensors: Sequence[tuple[Tensor, Dims, bool]]) -> bool:
    """Whether what overlaps what is the same for any token count, given which address ranges meet.

    It is if a token's part of each written tensor, and of all that lies between its rows, ends before the next token's.
    """
    places = []
    for tensor, (dim, outer), written in tensors:
        span, step = byte_span(tensor), tensor.stride(dim) * tensor.itemsize if dim >= 0 else 0
        slab = span - step * (tensor.shape[dim] - 1) if dim >= 0 else span
        column = slab - (tensor.shape[outer] - 1) * tensor.stride(outer) * tensor.itemsize if outer >= 0 else slab
        if written and dim >= 0 and column > step:
            return False
        places.append((tensor.data_ptr(), span, step, slab, written))
    for (a, a_span, a_step, a_slab, a_written), (b, b_span, b_step, b_slab, b_written) in combinations(places, 2):
        meet = (a_written or b_written) and a < b + b_span and b < a + a_span
        if meet and (a_step or b_step) and not (a_step == b_step >= max(a + a_slab, b + b_slab) - min(a, b)):
            return False
    return True


def token_dims(
    args: Sequence[Any], written: Sequence[bool], any_stride: Sequence[bool], variant_of: Callable[[list[Any]], Any]
) -> tuple[Dims, ...]:
    """The `Dims` of each argument. Empty if no size may change.

    `variant_of` checks dtypes and shapes, and gives the kernel's variant.
    """
    lead = next(arg for arg, is_written in zip(args, written, strict=True) if is_written and arg is not None)
    if (first := _first_dim(lead)) < 0 or not lead.numel():
        return ()
    dims = []
    for arg, is_free in zip(args, any_stride, strict=True):
        dim = _first_dim(arg) if isinstance(arg, Tensor) and arg.numel() else -1
        dim = dim if dim >= 0 and arg.shape[dim] == lead.shape[first] else -1
        dims.append((dim, _outer_dim(arg, dim) if is_free and dim >= 0 else -1))
    if not _stay_apart([each for each in zip(args, dims, written, strict=True) if isinstance(each[0], Tensor)]):
        return ()

    def resized(tensor: Tensor, dim: int, tokens: int) -> Tensor:
        shape = (*tensor.shape[:dim], tokens, *tensor.shape[dim + 1 :])
        return torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    try:
        ends = [
            [resized(arg, dim, end) if dim >= 0 else arg for arg, (dim, _) in zip(args, dims, strict=True)]
            for end in TOKEN_RANGE
        ]
        return tuple(dims) if variant_of(ends[0]) == variant_of(ends[1]) else ()
    except (TypeError, ValueError):  # a size that only happens to equal the token count, or one with a limit
        return ()
