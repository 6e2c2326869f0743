"""Gated activations and gated residuals."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.machinery.op import OPS, Op
from ...torch_bridge import torch_internals
from .. import explain
from ..recognition import recognize
from .launch import Unfused, require_dtype, require_ordinary, require_unwatched, run


def op_for(act: Any) -> Op:
    """The op that has this activation as its gate."""
    require_unwatched(act)
    if name := recognize.activation(act):
        return OPS[name]
    raise Unfused(f"{getattr(act, '__name__', type(act).__name__)} is an unsupported activation")


def op_for_halves(module: Any) -> Op:
    """The op that stands for a module which activates one half of its input and multiplies by the other."""
    require_unwatched(module)
    children = torch_internals.children_of(module) if isinstance(module, torch.nn.Module) else {}
    if len(children) == 1:
        [(name, act)] = children.items()
        if recognize.gates_halves(module, name, (op := op_for(act)).name):
            return op
    raise Unfused(f"{type(module).__name__} is an unsupported activation")


def require_tensors(*values: Any) -> None:
    for each in values:
        if type(each) is not Tensor:
            raise Unfused("an operand is no plain tensor")


def by_op(op: Op, gate: Any, up: Any) -> Tensor:
    require_tensors(gate, up)
    run(op, gate, out := torch.empty_like(gate), None, up)
    return out


def gated(act: Any, gate: Any, up: Any) -> Any:
    """`act(gate) * up`."""
    try:
        return by_op(op_for(act), gate, up)
    except Unfused as why:
        explain.fell_back(why)
    return act(gate) * up


def _copy_in_words(target: Tensor, source: Tensor) -> None:
    """torch copies strided tensors one element at a time, so wider elements are faster."""
    with contextlib.suppress(RuntimeError):  # rows that are not whole, aligned words
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)


def _joined(op: Op, lefts: Sequence[Any], x: Any, of_halves: bool) -> Tensor:
    require_tensors(x, *lefts)
    require_dtype(x.dtype, *lefts)
    require_ordinary(x, *lefts)
    if x.dim() != 3 or any(each.dim() != 3 or each.device != x.device for each in lefts):
        raise Unfused("the parts of a concatenation differ in rank or device")
    (batch, tokens, width), lengths, left_width = x.shape, [each.shape[1] for each in lefts], lefts[0].shape[2]
    if sum(lengths) != tokens or any(each.shape[::2] != (batch, left_width) for each in lefts):
        raise Unfused("the parts of a concatenation differ in size")
    widths = left_width, width // 2 if of_halves else width
    front, back = (joint := x.new_empty(batch, tokens, sum(widths))).split_with_sizes(widths, 2)
    run(op, x, back, None, None if of_halves else x.new_ones(width).expand_as(x))
    for target, left in zip(front.split_with_sizes(lengths, 1) if lefts[1:] else [front], lefts, strict=True):
        _copy_in_words(target, left)
    return joint


def joined(lefts: Sequence[Any], act: Any, x: Any) -> Any:
    """`torch.cat([torch.cat(lefts, 1), act(x)], 2)`, with the activation written straight into its place."""
    try:
        return _joined(op_for(act), lefts, x, False)
    except Unfused as why:
        explain.fell_back(why)
    return torch.cat([torch.cat(list(lefts), 1) if lefts[1:] else lefts[0], act(x)], 2)


def joined_halves(left: Any, module: Any, x: Any) -> Any:
    """`torch.cat([left, module(x)], -1)`, for a module as in `op_for_halves`."""
    try:
        return _joined(op_for_halves(module), [left], x, True)
    except Unfused as why:
        explain.fell_back(why)
    return torch.cat([left, module(x)], -1)


def gated_add(residual: Any, gate: Any, x: Any, in_float32: bool = False) -> Any:
    """`residual + gate * x`, in one of torch's own kernels."""
    try:
        require_tensors(residual, gate, x)
        require_ordinary(x, residual, gate)
        if not (residual.shape == x.shape and gate.dim() and x.is_floating_point()):
            raise Unfused("a gated residual is broadcast")
        if in_float32 and gate.dtype == torch.float32:
            total = torch.addcmul(residual, gate, x, out=torch.empty_like(residual))
        else:
            require_dtype(x.dtype, residual, gate)
            total = torch.addcmul(residual, gate, x)
        if explain.watching:
            explain.ran("addcmul")
        return total
    except Unfused as why:
        explain.fell_back(why)
    return (residual.float() + x * gate).type_as(residual) if in_float32 else residual + gate * x
