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
    return fits and x.dtype in HALVES and gpu.index_of(x) is not None and not torch_internals.overrides_linear(x)


def _try(x: Tensor, weight: Tensor, *others: Any) -> Tensor | None:
    if type(weight) is not nn.Parameter or weight.numel() > matvec.MAX_VALUES or not weight.is_contiguous():
        return None
    out = x.new_empty(1, 1, weight.shape[0])
    return out if fused.attempt(matvec.matvec, x, out, weight, *others) else None


def linear(module: Any, x: Any) -> Any:
    """`module(x)`."""
    if not (operands := _operands(module)):
        return module(x)
    out = _try(x, *operands) if _is_one_token(x) else None
    return functional.linear(x, *operands) if out is None else out


def gated(act: Any, gate: Any, up: Any, x: Any) -> Any:
    """`act(gate(x)) * up(x)`."""
    out = None
    if _is_one_token(x) and (first := _operands(gate)) and (second := _operands(up)) and (op := fused.gated_op(act)):
        out = _try(x, *first, *second, matvec.GATED_OPS.index(op))
    return fused.gated(act, linear(gate, x), linear(up, x)) if out is None else out
