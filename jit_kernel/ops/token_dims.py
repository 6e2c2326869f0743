"""Finds out whether a call that passed its check would pass with any other number of tokens.

A server's token count changes with every batch, and Python's check takes ten times as long as a launch.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..runtime.native import byte_span

# Rules compare sizes with each other and with limits, so one that holds at both ends holds in between.
# The larger is a prime, which no rule of divisibility lets pass.
TOKEN_RANGE = (2, 1_048_573)


def _first_dim(tensor: Tensor) -> int:
    return next((dim for dim, size in enumerate(tensor.shape) if size != 1), -1)


def _stay_apart(tensors: Sequence[tuple[Tensor, int, bool]]) -> bool:
    """Whether what overlaps what is the same for any token count, given which address ranges meet.

    It is if a token's part of each written tensor, and of all that lies between its rows, ends before the next token's.
    """
    places = []
    for tensor, dim, written in tensors:
        span, step = byte_span(tensor), tensor.stride(dim) * tensor.itemsize if dim >= 0 else 0
        slab = span - step * (tensor.shape[dim] - 1) if dim >= 0 else span
        if written and dim >= 0 and slab > step:
            return False
        places.append((tensor.data_ptr(), span, step, slab, written))
    for (a, a_span, a_step, a_slab, a_written), (b, b_span, b_step, b_slab, b_written) in combinations(places, 2):
        meet = (a_written or b_written) and a < b + b_span and b < a + a_span
        if meet and (a_step or b_step) and not (a_step == b_step >= max(a + a_slab, b + b_slab) - min(a, b)):
            return False
    return True


def token_dims(args: Sequence[Any], written: Sequence[bool], variant_of: Callable[[list[Any]], Any]) -> tuple[int, ...]:
    """For each argument the dimension that may take any size in TOKEN_RANGE, or -1. Empty if none may.

    `variant_of` checks dtypes and shapes, and gives the kernel's variant.
    """
    lead = next(arg for arg, is_written in zip(args, written, strict=True) if is_written and arg is not None)
    if (first := _first_dim(lead)) < 0 or not lead.numel():
        return ()
    firsts = (_first_dim(arg) if isinstance(arg, Tensor) and arg.numel() else -1 for arg in args)
    dims = tuple(
        dim if dim >= 0 and arg.shape[dim] == lead.shape[first] else -1 for arg, dim in zip(args, firsts, strict=True)
    )
    if not _stay_apart([each for each in zip(args, dims, written, strict=True) if isinstance(each[0], Tensor)]):
        return ()

    def resized(tensor: Tensor, dim: int, tokens: int) -> Tensor:
        shape = (*tensor.shape[:dim], tokens, *tensor.shape[dim + 1 :])
        return torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    try:
        ends = [
            [resized(arg, dim, end) if dim >= 0 else arg for arg, dim in zip(args, dims, strict=True)]
            for end in TOKEN_RANGE
        ]
        return dims if variant_of(ends[0]) == variant_of(ends[1]) else ()
    except (TypeError, ValueError):  # a size that only happens to equal the token count, or one with a limit
        return ()
