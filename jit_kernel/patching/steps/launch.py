"""Runs an op for a step, or says why the stock code must run."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from ...errors import JitKernelError
from ...kernels.axes import spell
from ...kernels.probes import RETRY_AFTER_S
from ...ops.machinery.op import Op
from ...torch_bridge import gpu, native, torch_internals
from .. import explain

log = logging.getLogger("jit_kernel")

NEEDS_GRADIENTS = "gradients are needed; for inference, call it under torch.no_grad()"

_missing_until: dict[tuple[Any, ...], float] = {}


class Recording(Protocol):
    """Takes our ops and attention in place of a launch while a decode step is recorded. No call is known then."""

    def run_op(self, op: Op, args: Sequence[Any]) -> None: ...
    def attend(self, function: Any, *args: Any, **kwargs: Any) -> Any: ...


_RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)
recording = _RECORDING.get


@contextlib.contextmanager
def recorded_by(taker: Recording) -> Iterator[None]:
    token = _RECORDING.set(taker)
    try:
        yield
    finally:
        _RECORDING.reset(token)


class Unfused(Exception):
    """Why a step is left to the stock code. Nothing that the caller holds has been written."""


def require_ordinary(*values: Any) -> None:
    """The first value is a tensor."""
    if native.is_plain(*values) and (values[0].is_cuda or values[0].is_cpu):
        return
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in values):
        raise Unfused(explain.warn_once(NEEDS_GRADIENTS))
    if torch_internals.needs_dispatcher(values) or torch_internals.has_tangent(values):
        raise Unfused(explain.warn_once("a tracer, a torch.func transform or a tensor subclass must see its steps"))
    if not values[0].is_cpu and gpu.index_of(values[0]) is None:
        raise Unfused(explain.warn_once(f"we have no kernels for {values[0].device.type} tensors"))


def require_dtype(dtype: torch.dtype, *tensors: Any) -> None:
    """Each must be None or a tensor of this dtype. The stock code would promote mixed dtypes."""
    for each in tensors:
        if each is not None and not (isinstance(each, Tensor) and each.dtype is dtype):
            raise Unfused(f"a step mixes {spell(dtype)} with {spell(getattr(each, 'dtype', type(each).__name__))}")


def require_unwatched(module: Any) -> None:
    """For a module that a step skips."""
    if isinstance(module, torch.nn.Module) and torch_internals.is_watched(module):
        raise Unfused(f"{type(module).__name__} has a hook or a replaced forward")


def _run_new(op: Op, args: Sequence[Any]) -> None:
    require_ordinary(*args)
    key = (op, args[0].device, args[0].dtype, args[0].shape[-1:])
    if time.monotonic() < _missing_until.get(key, 0):
        raise Unfused(f"the kernel of {op.name} is unavailable")
    try:
        op.routes[False](*args)
    except (TypeError, ValueError) as error:
        raise Unfused(
            explain.warn_once("it is in float64") if key[2] == torch.float64 else str(error).lstrip("_")
        ) from None
    except JitKernelError as error:
        if key not in _missing_until:
            log.warning("the stock code runs instead of %s: %s", op.name, error)
        _missing_until[key] = time.monotonic() + RETRY_AFTER_S if getattr(error, "transient", False) else math.inf
        raise Unfused(f"the kernel of {op.name} is unavailable") from None


def run(op: Op, *args: Any) -> None:
    """`args` are all those of the op's schema."""
    try:
        is_known = op.launch_if_known(*args)
    except ValueError as error:  # a launcher's word on addresses, which the rules cannot see
        raise Unfused(error) from None
    if not is_known:
        if taker := recording():
            return taker.run_op(op, args)
        _run_new(op, args)
    if explain.watching:
        explain.ran(op.name)
