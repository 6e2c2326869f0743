"""What rewritten methods call. Each function gives the stock result: by one of our ops, or else by the stock steps.

None of them writes to a tensor that it is given, since a hook or a cache may hold that.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import JitKernelError
from ..jit.probes import RETRY_AFTER_S
from ..ops import activation, gated_norm, layernorm, norm
from ..ops.expect import HALVES
from ..ops.heads import HEAD_DIMS
from ..ops.model_rope import model_rope
from ..runtime import gpu, native, torch_internals
from . import recognize

log = logging.getLogger("jit_kernel")

_OPS: dict[str, Callable[..., Any]] = {
    "rmsnorm": norm.rmsnorm,
    "gemma_rmsnorm": norm.gemma_rmsnorm,
    "layernorm": layernorm.layernorm,
    **{name: getattr(activation, name) for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")},
}
_AFTER_ADD: dict[str, Callable[..., Any]] = {
    "rmsnorm": norm.fused_add_rmsnorm,
    "gemma_rmsnorm": norm.gemma_fused_add_rmsnorm,
    "layernorm": layernorm.fused_add_layernorm,
}
_missing_until: dict[tuple[Any, ...], float] = {}


def _is_ordinary(x: Tensor, values: tuple[Any, ...]) -> bool:
    on_our_devices = x.is_cpu or gpu.index_of(x) is not None
    return on_our_devices and not (torch_internals.needs_dispatcher(values) or torch_internals.has_tangent(values))


def attempt(op: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Call an op. False, with nothing written, if it refuses these arguments or its kernel cannot be had."""
    values = (x, *args, *kwargs.values())
    if not (native.is_plain(*values) or _is_ordinary(x, values)):
        return False
    if _missing_until and time.monotonic() < _missing_until.get((op, x.device, x.dtype, x.shape[-1:]), 0):
        return False
    try:
        op(x, *args, **kwargs)
    except (TypeError, ValueError):
        return False
    except JitKernelError as error:
        if (key := (op, x.device, x.dtype, x.shape[-1:])) not in _missing_until:
            log.warning("the stock code runs instead of %s: %s", op.__name__, error)
        _missing_until[key] = time.monotonic() + RETRY_AFTER_S if getattr(error, "transient", False) else math.inf
        return False
    return True


def _have(dtype: torch.dtype, *tensors: Any) -> bool:
    """Whether each is None or a tensor of this dtype. Mixed dtypes would promote in the stock code."""
    for each in tensors:  # noqa: SIM110  (a generator takes twice as long, and decode is bound by the host)
        if each is not None and not (isinstance(each, Tensor) and each.dtype is dtype):
            return False
    return True


def _new(x: Tensor, keeps_strides: bool = True) -> Tensor:
    return torch.empty_like(x) if keeps_strides else torch.empty_like(x, memory_format=torch.contiguous_format)


def can_skip(module: Any) -> bool:
    """Whether nothing would notice if it were not called."""
    return not isinstance(module, nn.Module) or not torch_internals.is_watched(module)


def _norm_of(module: Any, x: Any, gated: bool = False) -> tuple[recognize.Norm, Tensor | None, Tensor | None] | None:
    """What the module does to `x`, with its weight and bias."""
    if type(x) is not Tensor or x.dim() not in recognize.RANKS or not (kind := recognize.norm(module, gated)):
        return None
    weight = module._parameters.get("weight")
    if weight is None and (shape := vars(module).get("normalized_shape")) and x.shape[-1:] != shape:
        return None
    return kind, weight, module._parameters.get("bias")


def try_norm(module: nn.Module, x: Any, gate: Any = None) -> Tensor | None:
    """The norm's own forward, or None."""
    if not (found := _norm_of(module, x, gate is not None)):
        return None
    kind, weight, bias = found
    if not _have(x.dtype, weight, bias, gate):
        return None
    out = _new(x, kind.keeps_strides)
    if kind.gate:
        done = attempt(gated_norm.gated_rmsnorm, x, gate, weight, kind.eps, activation=kind.gate, out=out)
    elif kind.op == "layernorm":
        done = attempt(layernorm.layernorm, x, weight, bias, kind.eps, out=out)
    else:
        done = attempt(_OPS[kind.op], x, weight, kind.eps, out)
    return out if done else None


def gated_op(act: Any) -> str | None:
    """The op that can stand for this activation as a gate."""
    return recognize.activation(act) if can_skip(act) else None


def _op_for(act: Any, a: Any, b: Any) -> Callable[..., Any] | None:
    return _OPS[name] if type(a) is type(b) is Tensor and (name := gated_op(act)) else None


def gated(act: Any, gate: Any, up: Any) -> Any:
    """`act(gate) * up`."""
    op = _op_for(act, gate, up)
    return out if op and attempt(op, gate, out := _new(gate), up=up) else act(gate) * up


def _copy_in_words(target: Tensor, source: Tensor) -> None:
    """torch copies strided tensors one element at a time, so wider elements are faster."""
    with contextlib.suppress(RuntimeError):  # rows that are not whole, aligned words
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)


def joined(left: Any, act: Any, x: Any) -> Any:
    """`torch.cat([left, act(x)], dim=2)`, with the activation written straight into its place."""
    op = _op_for(act, left, x)
    if op and x.dim() == 3 and (left.shape[:-1], left.dtype, left.device) == (x.shape[:-1], x.dtype, x.device):
        widths = [left.shape[2], x.shape[2]]
        front, back = (joint := x.new_empty((*x.shape[:2], sum(widths)))).split(widths, 2)
        if _is_ordinary(x, (left,)) and attempt(op, x, back, up=x.new_ones(widths[1]).expand_as(x)):
            _copy_in_words(front, left)
            return joint
    return torch.cat([left, act(x)], dim=2)


def _try_modulated(
    module: Any, x: Any, residual: Any, gate: Any, scale: Any, shift: Any, in_float32: bool
) -> tuple[Tensor, Tensor | None] | None:
    if not (can_skip(module) and (found := _norm_of(module, x))):
        return None
    kind, weight, bias = found
    if not _have(x.dtype, residual) or not (in_float32 or _have(x.dtype, weight, bias, gate, scale, shift)):
        return None
    options = {} if gate is None else {"gate": gate}
    if scale is not None or shift is not None:
        options.update(scale=scale, shift=shift)
    vectors = (weight, bias) if kind.op == "layernorm" else (weight,)
    if options and kind.op == "gemma_rmsnorm":
        return None
    if residual is None:
        out = _new(x, kind.keeps_strides)
        return (out, None) if attempt(_OPS[kind.op], x, *vectors, kind.eps, out=out, **options) else None
    out, total = _new(residual, kind.keeps_strides), _new(residual)
    done = attempt(_AFTER_ADD[kind.op], x, residual, *vectors, kind.eps, out=out, residual_out=total, **options)
    return (out, total) if done else None


def modulated(module: Any, x: Any, scale: Any = None, shift: Any = None, in_float32: bool = False) -> Any:
    """`module(x) * (1 + scale) + shift`. With `in_float32` that is worked out in float32 and rounded to `x`'s dtype."""
    if scale is not None and (found := _try_modulated(module, x, None, None, scale, shift, in_float32)):
        return found[0]
    y = module(x.float() if in_float32 else x)
    y = y if scale is None else y * (1 + scale) + shift
    return y.type_as(x) if in_float32 else y


def gated_add(residual: Any, gate: Any, x: Any, in_float32: bool = False) -> Any:
    """`residual + gate * x`, in one of torch's own kernels."""
    if type(residual) is type(gate) is type(x) is Tensor and residual.shape == x.shape and gate.dim():
        if _have(x.dtype, residual, gate) and x.is_floating_point():
            return torch.addcmul(residual, gate, x)
        if in_float32 and gate.dtype == torch.float32 and _is_ordinary(x, (residual, gate, x)):
            return torch.addcmul(residual, gate, x, out=_new(residual))
    return (residual.float() + x * gate).type_as(residual) if in_float32 else residual + gate * x


def add_norm(
    module: Any, residual: Any, x: Any, gate: Any = None, scale: Any = None, shift: Any = None, in_float32: bool = False
) -> tuple[Any, Any]:
    """`modulated` of the sum `residual + gate * x`, and that sum."""
    if type(residual) is Tensor and (found := _try_modulated(module, x, residual, gate, scale, shift, in_float32)):
        return found
    total = residual + x if gate is None else gated_add(residual, gate, x, in_float32)
    return modulated(module, total, scale, shift, in_float32), total


def takes_heads(q: Any, k: Any) -> bool:
    """A quick look, which spares common models the cost of a refusal at every call."""
    return type(q) is type(k) is Tensor and q.dim() == 4 and q.dtype in HALVES and q.shape[-1] in HEAD_DIMS


def try_rope(
    norms: tuple[Any, Any] | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor,
    is_neox: bool, by_value: bool, across_heads: bool = False,
) -> bool:  # fmt: skip
    """The norms, if any, and then RoPE. The other arguments are those of `model_rope`."""
    if norms is None:
        return attempt(model_rope, q, k, cos, sin, q_out, k_out, is_neox, by_value)
    of_q, of_k = can_skip(norms[0]) and _norm_of(norms[0], q), can_skip(norms[1]) and _norm_of(norms[1], k)
    if not (of_q and of_k and (kind := of_q[0]) == of_k[0] and _have(q.dtype, of_q[1], of_k[1])):
        return False
    return kind.op != "layernorm" and attempt(
        model_rope, q, k, cos, sin, q_out, k_out, is_neox, by_value, True, across_heads, kind.eps, of_q[1], of_k[1],
        float(kind.op == "gemma_rmsnorm"),
    )  # fmt: skip
