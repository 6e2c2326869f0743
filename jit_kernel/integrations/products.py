"""The linear layers in a rewritten method. For one token on a GPU the host is the limit, and our call is quicker."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import has_torch_function_variadic

from ..ops import matvec
from ..ops.expect import HALVES
from ..runtime import gpu, torch_internals
from . import fused


def _is_one_token(x: Any) -> bool:
    fits = type(x) is Tensor and x.dim() == 3 and x.numel() == x.size(2) and x.dtype in HALVES
    return fits and gpu.index_of(x) is not None and torch_internals.has_stock_linear()


def _operands(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """Its weight and bias, if nothing would notice that it is not called."""
    if type(module) is not nn.Linear or torch_internals.is_watched(module):
        return None
    weight, bias = module.weight, module.bias
    fits = type(weight) is nn.Parameter and weight.numel() <= matvec.MAX_VALUES and weight.is_contiguous()
    return (weight, bias) if fits and not has_torch_function_variadic(bias) else None  # which also sees function modes


def _try(x: Tensor, weight: Tensor, *others: Any) -> Tensor | None:
    out = x.new_empty(1, 1, weight.size(0))
    return out if fused.attempt(matvec.matvec, x, out, weight, *others) else None


def linear(module: Any, x: Any) -> Any:
    """`module(x)`."""
    out = _try(x, *operands) if _is_one_token(x) and (operands := _operands(module)) else None
    return module(x) if out is None else out


def gated(act: Any, gate: Any, up: Any, x: Any) -> Any:
    """`act(gate(x)) * up(x)`."""
    out = None
    if _is_one_token(x) and (first := _operands(gate)) and (second := _operands(up)) and (op := fused.gated_op(act)):
        out = _try(x, *first, *second, matvec.GATED_OPS.index(op))
    return fused.gated(act, gate(x), up(x)) if out is None else out
