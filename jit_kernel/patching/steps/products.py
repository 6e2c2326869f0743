"""The linear layers in a rewritten method. In eager decode the host is the limit, so calls count, not arithmetic."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops import matvec
from ...ops.machinery.expect import HALVES
from ...runtime import gpu, torch_internals
from ...runtime.torch_internals import linear_operands
from .. import explain
from . import gates
from .launch import Unfused, run


def _is_one_token(x: Any) -> bool:
    if type(x) is not Tensor or x.is_nested or x.dim() < 2 or x.numel() != x.shape[-1] or x.dtype not in HALVES:
        return False
    if torch_internals.is_any_autocast_enabled() and torch_internals.autocast_dtype(x) not in (None, x.dtype):
        return False
    return (x.is_cuda or gpu.index_of(x) is not None) and not torch_internals.overrides_linear()


def operands(module: Any) -> tuple[Tensor, Tensor | None]:
    """Its weight and bias, if our kernel takes it."""
    if not (found := linear_operands(module)):
        raise Unfused("a linear layer is no plain nn.Linear, or has a hook")
    weight = found[0]
    if type(weight) is not nn.Parameter or weight.numel() > matvec.MAX_VALUES or not weight.is_contiguous():
        raise Unfused("a linear layer's weight is wrapped, strided or too large for the batch-1 GEMV")
    return found


def _by_torch(module: Any, x: Any) -> Any:
    return functional.linear(x, *found) if (found := linear_operands(module)) else module(x)


def _new(x: Tensor, width: int) -> Tensor:
    return x.new_empty((1,) * (x.dim() - 1) + (width,))


def linear(module: Any, x: Any) -> Any:
    """`module(x)`."""
    if _is_one_token(x):
        try:
            weight, bias = operands(module)
            run(matvec.OP, x, out := _new(x, weight.shape[0]), weight, bias, None, None, None, None, None)
            return out
        except Unfused as why:
            explain.fell_back(why)
    return _by_torch(module, x)


def qkv(q_layer: Any, k_layer: Any, v_layer: Any, x: Any) -> Any:
    """`q_layer(x), k_layer(x), v_layer(x)`."""
    if not _is_one_token(x):
        return _by_torch(q_layer, x), _by_torch(k_layer, x), _by_torch(v_layer, x)
    try:
        q, k, v = operands(q_layer), operands(k_layer), operands(v_layer)
        sizes = q[0].shape[0], k[0].shape[0], v[0].shape[0]
        run(matvec.OP, x, out := _new(x, sum(sizes)), *q, *k, *v, None)
        # As they are no views of one tensor in the stock code, autograd must not take them for such.
        return torch.unsafe_split_with_sizes(out, sizes, -1)
    except Unfused:
        return linear(q_layer, x), linear(k_layer, x), linear(v_layer, x)


def gated(act: Any, gate: Any, up: Any, x: Any) -> Any:
    """`act(gate(x)) * up(x)`."""
    if not _is_one_token(x):
        return gates.gated(act, _by_torch(gate, x), _by_torch(up, x))
    try:
        first, second, function = operands(gate), operands(up), matvec.GATED_OPS.index(gates.op_for(act).name)
        run(matvec.OP, x, out := _new(x, first[0].shape[0]), *first, *second, None, None, function)
        return out
    except Unfused:
        return gates.gated(act, linear(gate, x), linear(up, x))
