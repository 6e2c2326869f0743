"""The linear layers in a rewritten method. In eager decode the host is the limit, so calls count, not arithmetic."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..ops import matvec
from ..ops.expect import HALVES
from ..runtime import gpu, torch_internals
from . import fused

Operands = tuple[Tensor, Tensor | None]


def _operands(module: Any) -> Operands | None:
    """Its weight and bias, if nothing would notice that it is not called."""
    if type(module) is not nn.Linear or torch_internals.is_watched(module) or not torch_internals.has_stock_linear():
        return None
    state = module.__dict__
    parameters = state["_parameters"]
    are_parameters = "weight" in parameters and "bias" in parameters and "weight" not in state and "bias" not in state
    return (parameters["weight"], parameters["bias"]) if are_parameters else None


def _is_one_token(x: Any) -> bool:
    fits = type(x) is Tensor and not x.is_nested and len(shape := x.shape) == 3 and shape[0] == shape[1] == 1
    return fits and x.dtype in HALVES and gpu.index_of(x) is not None and not torch_internals.overrides_linear()


def _rows(weight: Tensor) -> int:
    """0 if our kernel does not take it."""
    fits = type(weight) is nn.Parameter and weight.numel() <= matvec.MAX_VALUES and weight.is_contiguous()
    return weight.shape[0] if fits else 0


def _try(x: Tensor, outputs: int, *arguments: Any) -> Tensor | None:
    return out if outputs and fused.attempt(matvec.matvec, x, out := x.new_empty(1, 1, outputs), *arguments) else None


def linear(module: Any, x: Any) -> Any:
    """`module(x)`."""
    if not (operands := _operands(module)):
        return module(x)
    out = _try(x, _rows(operands[0]), *operands) if _is_one_token(x) else None
    return functional.linear(x, *operands) if out is None else out


def qkv(q_layer: Any, k_layer: Any, v_layer: Any, x: Any) -> Any:
    """`q_layer(x), k_layer(x), v_layer(x)`."""
    if _is_one_token(x) and (q := _operands(q_layer)) and (k := _operands(k_layer)) and (v := _operands(v_layer)):
        sizes = _rows(q[0]), _rows(k[0]), _rows(v[0])
        if all(sizes) and (out := _try(x, sum(sizes), *q, *k, *v)) is not None:
            return out.split_with_sizes(sizes, 2)
    return linear(q_layer, x), linear(k_layer, x), linear(v_layer, x)


def gated(act: Any, gate: Any, up: Any, x: Any) -> Any:
    """`act(gate(x)) * up(x)`."""
    out = None
    if _is_one_token(x) and (first := _operands(gate)) and (second := _operands(up)) and (op := fused.gated_op(act)):
        out = _try(x, _rows(first[0]), *first, *second, None, None, matvec.GATED_OPS.index(op))
    return fused.gated(act, linear(gate, x), linear(up, x)) if out is None else out
