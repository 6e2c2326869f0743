"""Norms, alone and with the residual add and the modulation around them."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.machinery.op import OPS
from ...torch_bridge import torch_internals
from .. import explain
from ..recognition import recognize
from ..recognition.recognize import Norm
from ..subclass import stock_class
from .gates import gated_add
from .launch import Unfused, recording, require_dtype, require_unwatched, run

_RMS, _GEMMA, _LAYER, _GATED = (OPS[name] for name in ("rmsnorm", "gemma_rmsnorm", "layernorm", "gated_rmsnorm"))
_ADD_RMS, _ADD_GEMMA, _ADD_LAYER = (
    OPS[name] for name in ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "fused_add_layernorm")
)
Operands = tuple[Norm, Tensor | None, Tensor | None]  # with the weight and the bias


# torch's own norms are one kernel, which it issues sooner than we can. Ours gain only once the host has time to spare.
TORCHS_NORMS = (nn.LayerNorm, nn.RMSNorm)
SOONER_BY_TORCH = "torch issues its own norm sooner"
LEAST_FOR_TORCHS_NORM = 2**24  # elements


def is_best_left_to_torch(module: Any, x: Any) -> bool:
    is_small = type(x) is Tensor and x.is_cuda and x.numel() < LEAST_FOR_TORCHS_NORM
    if not is_small or stock_class(module) not in TORCHS_NORMS or recording():
        return False
    explain.fell_back(SOONER_BY_TORCH)
    return True


def operands(module: Any, gated: bool = False) -> Operands:
    if found := recognize.norm(module, gated):
        return found
    under_autocast = " under autocast" if torch_internals.is_any_autocast_enabled() else ""
    raise Unfused(f"{type(module).__name__} is an unsupported norm{under_autocast}")


def operands_for(module: Any, x: Any, gated: bool = False) -> Operands:
    found = operands(module, gated)
    if type(x) is not Tensor or x.dim() not in recognize.RANKS:
        raise Unfused("a norm's input is no plain tensor of 2 to 4 dimensions")
    if found[1] is None and (shape := vars(module).get("normalized_shape")) and x.shape[-1:] != shape:
        raise Unfused("a norm's input has the wrong width")
    return found


def _like(x: Tensor, kind: Norm) -> Tensor:
    return torch.empty_like(x) if kind.keeps_strides or x.is_contiguous() else x.new_empty(x.shape)


def _with_dense_rows(x: Tensor, kind: Norm) -> Tensor:
    """An op would copy or refuse such an input too, but only after Python has checked the whole call, each time."""
    if x.stride(-1) == 1:
        return x
    if kind.keeps_strides:
        raise Unfused("a norm's result would have gaps in its last dimension")
    return x.contiguous()


def into(out: Tensor, found: Operands, x: Tensor, scale: Any = None, shift: Any = None) -> Tensor:
    kind, weight, bias = found
    if kind.op == "rmsnorm":
        run(_RMS, x, weight, kind.eps, out, None, scale, shift)
    elif kind.op == "layernorm":
        run(_LAYER, x, weight, bias, kind.eps, scale, shift, out, None)
    elif scale is None and shift is None:
        run(_GEMMA, x, weight, kind.eps, out, None)
    else:
        raise Unfused("Gemma's norm has no modulation")
    return out


def alone(module: Any, x: Any, gate: Any = None) -> Tensor:
    """The module's own forward. Raises `Unfused`."""
    kind, weight, bias = found = operands_for(module, x, gate is not None)
    require_dtype(x.dtype, weight, bias, gate)
    x = _with_dense_rows(x, kind)
    if gate is None:
        return into(_like(x, kind), found, x)
    run(_GATED, x, gate, weight, kind.eps, kind.gate == "sigmoid", out := _like(x, kind), None)
    return out


def _skipped(module: Any, x: Any, in_float32: bool, *vectors: Any) -> Operands:
    require_unwatched(module)
    found = operands_for(module, x)
    if not in_float32:
        require_dtype(x.dtype, found[1], found[2], *vectors)
    return found


def _stock_modulated(module: Any, x: Any, scale: Any, shift: Any, in_float32: bool) -> Any:
    y = module(x.float() if in_float32 else x)
    y = y if scale is None else y * (1 + scale) + shift
    return y.type_as(x) if in_float32 else y


def modulated(module: Any, x: Any, scale: Any, shift: Any, in_float32: bool = False) -> Any:
    """`module(x) * (1 + scale) + shift`. With `in_float32` that is worked out in float32 and rounded to `x`'s dtype."""
    try:
        found = _skipped(module, x, in_float32, scale, shift)
        return into(_like(x, found[0]), found, _with_dense_rows(x, found[0]), scale, shift)
    except Unfused as why:
        explain.fell_back(why)
    return _stock_modulated(module, x, scale, shift, in_float32)


def _after_add(found: Operands, residual: Any, x: Tensor, gate: Any, scale: Any, shift: Any) -> tuple[Tensor, Tensor]:
    kind, weight, bias = found
    if type(residual) is not Tensor:
        raise Unfused("a residual is no plain tensor")
    require_dtype(x.dtype, residual)
    if residual.stride(-1) != 1:  # as a convolution leaves it
        if gate is None:
            raise Unfused("a residual is transposed, and its sum must stay so")
        residual = residual.contiguous()
    out, total = _like(residual, kind), torch.empty_like(residual)
    if kind.op == "rmsnorm":
        run(_ADD_RMS, x, residual, weight, kind.eps, None, gate, scale, shift, out, total)
    elif kind.op == "layernorm":
        run(_ADD_LAYER, x, residual, weight, bias, kind.eps, gate, scale, shift, out, total, None)
    elif gate is None and scale is None and shift is None:
        run(_ADD_GEMMA, x, residual, weight, kind.eps, None, out, total)
    else:
        raise Unfused("Gemma's norm has no modulation")
    return out, total


def add_norm(
    module: Any, residual: Any, x: Any, gate: Any = None, scale: Any = None, shift: Any = None, in_float32: bool = False
) -> tuple[Any, Any]:
    """`modulated` of the sum `residual + gate * x`, and that sum."""
    try:
        if gate is not None or scale is not None or in_float32 or not is_best_left_to_torch(module, x):
            return _after_add(_skipped(module, x, in_float32, gate, scale, shift), residual, x, gate, scale, shift)
    except Unfused as why:
        explain.fell_back(why)
    total = residual + x if gate is None else gated_add(residual, gate, x, in_float32)
    return _stock_modulated(module, total, scale, shift, in_float32), total


def _less_one(factor: Any) -> Tensor:
    """In float32, where our op's `1 + scale` gives the factor back."""
    if type(factor) is not Tensor or factor.dim() < 2 or factor.shape[-2] != 1:
        raise Unfused("each token has a modulation of its own")
    return factor.float() - 1


def scaled(module: Any, x: Any, factor: Any) -> Any:
    """`module(x) * factor`."""
    try:
        found = _skipped(module, x, False, factor)
        return into(_like(x, found[0]), found, x, _less_one(factor))
    except Unfused as why:
        explain.fell_back(why)
    return module(x) * factor


def add_scaled(module: Any, residual: Any, x: Any, gate: Any, factor: Any) -> tuple[Any, Any]:
    """`scaled` of the sum `residual + gate * x`, and that sum."""
    try:
        return _after_add(_skipped(module, x, False, gate, factor), residual, x, gate, _less_one(factor), None)
    except Unfused as why:
        explain.fell_back(why)
    total = gated_add(residual, gate, x)
    return module(total) * factor, total
