"""The RoPE functions of transformers, in the three forms that its models call them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops import model_rope
from ...ops.heads import HEAD_DIMS
from ...ops.machinery.expect import FLOATS, HALVES
from ...ops.machinery.op import OPS
from .. import explain
from ..recognition import recognize
from ..recognition.trial import agree, random
from ..steps import hub
from ..steps.launch import Unfused, run
from ..steps.rope import Rope, norm_arguments, require_heads, turn

Function = Callable[..., Any]
_UNFUSED = OPS["apply_rotary_emb"]


# Each form calls a function for Q and K as [batch, tokens, heads, head_dim], and angles as [batch, tokens, columns].
def heads_first(function: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.transpose(1, 2) for x in function(q.transpose(1, 2), k.transpose(1, 2), cos, sin))


def packed(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Vision towers have no batch."""
    return tuple(
        x.view_as(like) for x, like in zip(function(*(x.flatten(0, 1) for x in tensors)), tensors[:2], strict=True)
    )


def one_by_one(function: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(function(x, cos, sin, unsqueeze_dim=2) for x in (q, k))


def _find_rope(function: Function, form: Function, head_dim: int, width: int, has_float32_angles: bool) -> Rope | None:
    kinds = [Rope(is_neox, True, width) for is_neox in (True, False)]
    kinds += [Rope(is_neox, False, columns) for is_neox in (True, False) for columns in (width // 2, width)]
    heads, angles = (random(2, 5, 3, head_dim), random(2, 5, 1, head_dim, seed=1)), random(2, 2, 5, width, seed=2)
    for dtype in FLOATS:
        before = [*(x.to(dtype) for x in heads), *(angles if has_float32_angles else angles.to(dtype))]
        got = form(function, *(given := [each.clone() for each in before]))
        if not all(map(torch.equal, before, given)):
            return None

        def ours(kind: Rope, before: list[Tensor] = before) -> tuple[Tensor, ...]:
            cos, sin = (each[..., : kind.columns] for each in before[2:])
            return tuple(model_rope.rotate(x, cos, sin, kind.is_neox, kind.by_value).to(x.dtype) for x in before[:2])

        fitting = (kind for kind in kinds if kind.columns * (1 if kind.by_value else 2) <= head_dim)
        kinds = [kind for kind in fitting if agree(got, ours(kind))]
    return kinds[0] if kinds else None


def rope_of(function: Any, form: Function, head_dim: int, width: int, has_float32_angles: bool = False) -> Rope:
    function = hub.without_module(function)
    if found := recognize.of_function(_find_rope, function, form, head_dim, width, has_float32_angles):
        return found
    raise Unfused(f"{getattr(function, '__name__', type(function).__name__)} is an unsupported RoPE")


def is_fused(kind: Rope, dtype: torch.dtype, head_dim: int, has_norms: bool) -> bool:
    """Whether `model_rope` takes it, or else `apply_rotary_emb`, which has every head size and dtype but no norm."""
    if dtype in HALVES and head_dim in HEAD_DIMS:
        return True
    if has_norms or kind != (True, True, head_dim):
        require_heads(dtype, head_dim)
    return False


def _turned(
    function: Any, form: Function, q: Tensor, k: Any, cos: Any, sin: Any, normed: Any = None, across_heads: bool = False
) -> tuple[Tensor, Any]:
    """`q`, and `k` unless it is None, are `[batch, tokens, heads, head_dim]`."""
    (_, tokens, _, head_dim), dtype = q.shape, q.dtype
    if not (type(cos) is type(sin) is Tensor and len(shape := cos.shape) == 3 and shape[1] == tokens):
        raise Unfused("the angles do not have a row for each token")
    kind = rope_of(function, form, head_dim, shape[2], cos.dtype is not dtype)
    if kind.columns != shape[2]:
        cos, sin = cos[..., : kind.columns], sin[..., : kind.columns]
    if cos.stride(2) != 1:  # as a matrix product leaves them
        cos, sin = cos.contiguous(), sin.contiguous()
    q_out, k_out = torch.empty_like(q), None if k is None else torch.empty_like(k)
    if is_fused(kind, dtype, head_dim, normed is not None):
        turn(kind, normed, q, k, cos, sin, q_out, k_out, across_heads)
    elif k is not None and (k.dtype, k.shape[1]) == (dtype, tokens):
        run(_UNFUSED, q, cos, sin, q_out, None)
        run(_UNFUSED, k, cos, sin, k_out, None)
    else:
        raise Unfused("Q and K differ in dtype or length")
    return q_out, k_out


def _require_rank(rank: int, q: Any, k: Any) -> None:
    if not (type(q) is type(k) is Tensor and q.dim() == k.dim() == rank):
        raise Unfused(f"Q and K are no plain tensors of {rank} dimensions")


def rope(function: Function, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """`function(q, k, cos, sin)`."""
    try:
        if type(q) is type(k) is type(cos) is type(sin) is Tensor and q.dim() == k.dim() == 3:
            q_out, k_out = _turned(function, packed, q[None], k[None], cos[None], sin[None])
            return q_out[0], k_out[0]
        _require_rank(4, q, k)
        q_out, k_out = _turned(function, heads_first, q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q_out.transpose(1, 2), k_out.transpose(1, 2)
    except Unfused as why:
        explain.fell_back(why)
    return function(q, k, cos, sin)


def norm_rope(q_norm: Any, k_norm: Any, function: Function, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """The norms take `[batch, tokens, heads, head_dim]`, and the heads then come first."""
    try:
        _require_rank(4, q, k)
        q_out, k_out = _turned(function, heads_first, q, k, cos, sin, norm_arguments(q_norm, k_norm, q, k, q.dtype))
        return q_out.transpose(1, 2), k_out.transpose(1, 2)
    except Unfused as why:
        explain.fell_back(why)
    return rope(function, q_norm(q).transpose(1, 2), k_norm(k).transpose(1, 2), cos, sin)


def norm_rope_heads_first(q_norm: Any, k_norm: Any, function: Function, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    try:
        _require_rank(4, q, k)
        normed = norm_arguments(q_norm, k_norm, q, k, q.dtype)
        q_out, k_out = _turned(function, heads_first, q.transpose(1, 2), k.transpose(1, 2), cos, sin, normed)
        return q_out.transpose(1, 2), k_out.transpose(1, 2)
    except Unfused as why:
        explain.fell_back(why)
    return rope(function, q_norm(q), k_norm(k), cos, sin)


def norm_rope_across(
    q_norm: Any, k_norm: Any, function: Function, q: Any, k: Any, shape: Any, cos: Any, sin: Any
) -> Any:
    """The norms take whole rows, which `view(shape)` then splits into heads."""
    try:
        _require_rank(3, q, k)
        normed, heads = norm_arguments(q_norm, k_norm, q, k, q.dtype), (q.view(shape), k.view(shape))
        _require_rank(4, *heads)
        if heads[0].shape[:2] != q.shape[:2] or heads[1].shape[:2] != k.shape[:2]:
            raise Unfused("a token's heads are not one row")
        q_out, k_out = _turned(function, heads_first, *heads, cos, sin, normed, True)
        return q_out.transpose(1, 2), k_out.transpose(1, 2)
    except Unfused as why:
        explain.fell_back(why)
    return rope(function, q_norm(q).view(shape).transpose(1, 2), k_norm(k).view(shape).transpose(1, 2), cos, sin)


def norm_rope_one(norm: Any, function: Function, x: Any, cos: Any, sin: Any) -> Any:
    """`function(norm(x), cos, sin, unsqueeze_dim=2)`."""
    try:
        _require_rank(4, x, x)
        return _turned(function, one_by_one, x, None, cos, sin, norm_arguments(norm, None, x, None, x.dtype))[0]
    except Unfused as why:
        explain.fell_back(why)
    return function(norm(x), cos, sin, unsqueeze_dim=2)
