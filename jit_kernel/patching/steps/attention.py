"""Keeps a patched model's short attention away from cuDNN, which makes a plan for each new length in each thread.

A plan takes tens of milliseconds. In decode every length is new, and so is nearly every prompt's. torch's switch for
its back ends holds for the whole process, so the other back ends are called directly instead.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from ...ops.machinery.expect import HALVES
from ...torch_bridge import torch_internals
from .. import explain
from ..rewrite import Unreadable, rewrite
from ..rules import Rule
from .launch import recording

_SDPA = "torch.nn.functional.scaled_dot_product_attention"
# Up to this many multiplications of queries by keys, cuDNN's faster kernels save less time than the host takes anyway.
_MOST_WORK = 2**33
_MASKED = -65504.0  # which gives what cuDNN does for a row that is all padding
_BIAS_ALIGNMENT = 16  # of the memory-efficient kernel, in elements


def _as_bias(mask: Tensor, query: Tensor, length: int) -> Tensor:
    rows = query.new_zeros((*mask.shape[:-1], -(-length // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT))[..., :length]
    bias = rows.masked_fill_(mask.logical_not(), _MASKED) if mask.dtype == torch.bool else rows.copy_(mask)
    return bias.expand(*query.shape[:-1], length)


def _without_cudnn(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    tensors = (query, key, value, attn_mask)
    # The back ends place the diagonal of a causal mask differently unless it is square.
    is_square = query.shape[2] == key.shape[2] and attn_mask is None
    is_plain = not (dropout_p or (is_causal and not is_square) or torch_internals.needs_dispatcher(tensors))
    is_plain = is_plain and not torch_internals.is_any_autocast_enabled()
    if is_plain and query.dtype in HALVES and query.shape[-1] % 8 == 0 and cuda.cudnn_sdp_enabled():
        call = cuda.SDPAParams(query, key, value, attn_mask, 0.0, is_causal, enable_gqa)
        if attn_mask is None and cuda.can_use_flash_attention(call):
            if explain.watching:
                explain.ran("attention without cuDNN")
            return torch_internals.flash_attention(query, key, value, is_causal, scale)
        has_known_mask = attn_mask is None or attn_mask.dtype in (torch.bool, query.dtype)
        is_dense = key.shape[1] == query.shape[1]
        # torch's other back ends give zeros for a row that is all padding, so they stay where torch picks them.
        is_for_cudnn = is_dense and (query.shape[2] == 1 or torch_internals.picks_cudnn(*tensors, is_causal))
        if has_known_mask and is_for_cudnn and cuda.can_use_efficient_attention(call):
            if explain.watching:
                explain.ran("attention without cuDNN")
            bias = None if attn_mask is None else _as_bias(attn_mask, query, key.shape[2])
            return torch_internals.efficient_attention(query, key, value, bias, is_causal, scale)
    return torch_internals.stock_attention(*tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _in_place_of(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Another library may have replaced torch's function."""
    return _without_cudnn if attend is torch_internals.stock_attention else attend


@functools.lru_cache(64)
def _with_short_path(function: FunctionType) -> Callable[..., Any]:
    if "scaled_dot_product_attention" not in function.__code__.co_names:
        return function
    try:
        found = rewrite(function, [Rule(None, _SDPA, f"in_place_of({_SDPA})")], {"in_place_of": _in_place_of})
    except Unreadable:
        found = None
    if not found:
        return function
    for_short = found.function

    def attend(*args: Any, **kwargs: Any) -> Any:
        query, key = args[1:3] if len(args) > 2 else (kwargs.get("query"), kwargs.get("key"))
        is_usual = type(query) is Tensor and type(key) is Tensor and query.is_cuda and query.dim() == key.dim() == 4
        is_short = is_usual and (query.shape[2] == 1 or query.numel() * key.shape[2] <= _MOST_WORK)
        return (for_short if is_short else function)(*args, **kwargs)

    return attend


def interface(function: Any) -> Any:
    """Stands in for one of transformers' attention functions, which take a module and then the query."""
    if taker := recording():
        return functools.partial(taker.attend, function)
    return _with_short_path(function) if type(function) is FunctionType else function
