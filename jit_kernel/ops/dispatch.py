"""Sends an op's call to its kernel, its torch version, or its registered form."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .. import reference, settings
from ..checks.expect import has_dense_rows, no_gradient, validate
from ..custom_op import NAMESPACE, define_op, dispatch_modes
from ..kernel import Kernel, Variant
from ..tracing import pin_widths

call_log = logging.getLogger("jit_kernel.calls")


@dataclass(frozen=True)
class Op:
    """An op that returns nothing and writes its results into arguments.

    Its check, its launcher and its schema take the same arguments in the same order, and
    `reference.<name>` takes them by name.
    """

    name: str
    kernel: Kernel
    check: Callable[..., None]
    writes: tuple[str, ...]
    # Cheap facts about the arguments: first the device's index, then what decides the variant.
    key: Callable[[Sequence[Any]], tuple[Any, ...]]
    variant: Callable[..., Variant] = dict  # from the key without the device
    export: str | None = None  # the launcher's function, if it is not `name`

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.check).parameters)


OPS: dict[str, Op] = {}


def _describe(value: object) -> str:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return f"Tensor({list(value.shape)}, strides={list(value.stride())}, {value.dtype}, {value.device})"
    return repr(value)


def _log_call(name: str, arguments: dict[str, Any]) -> None:
    call_log.setLevel(logging.DEBUG)
    if not call_log.hasHandlers():
        call_log.addHandler(logging.StreamHandler())
    call_log.debug("%s(%s)", name, ", ".join(f"{key}={_describe(value)}" for key, value in arguments.items()))


def dispatcher(op: Op) -> Callable[..., None]:
    """Register `op`, and return the function that runs it.

    Host time per call is a headline figure, so the common case is one dictionary lookup and the launcher.
    """
    name, key, parameters = op.name, op.key, op.parameters
    written = [parameters.index(argument) for argument in op.writes]
    lead = written[0]
    torch_version = getattr(reference, name)
    launchers: dict[tuple[Any, ...], Callable[..., None]] = {}

    def run_slowly(args: Sequence[Any]) -> None:
        arguments = dict(zip(parameters, args, strict=True))
        if debug := settings.debug():
            _log_call(name, arguments)
        if not (isinstance(args[lead], Tensor) and args[lead].is_cuda and torch.version.hip is None):
            torch_version(**arguments)
            return
        validate(name, op.check, *args)
        facts = key(args)
        launcher = op.kernel.load(device=facts[0], **op.variant(*facts[1:])).get_function(op.export or name)
        launcher.release_gil = False  # a launch does not wait, and handing the GIL over costs a tenth of one
        if not debug:  # so that every call comes this way, and is logged
            launchers[facts] = launcher
        if op.writes[0] == "out":  # its check allows inputs with gaps in their rows
            args = [arg.contiguous() if isinstance(arg, Tensor) and not has_dense_rows(arg) else arg for arg in args]
        launcher(*args)

    def run(*args: Any) -> None:
        try:
            launcher = launchers.get(key(args))
            if launcher is not None:
                launcher(*args)
                return
        except Exception:  # a launcher refuses before it writes; the slow way says why, or mends it
            pass
        run_slowly(args)

    schema = torch.library.infer_schema(op.check, mutates_args=op.writes)
    registered = define_op(f"{NAMESPACE}::{name}", schema, run, lambda *args: pin_widths(args[i] for i in written))
    OPS[name] = op
    tensors = [index for index, argument in enumerate(registered._schema.arguments) if "Tensor" in str(argument.type)]

    def route(args: Sequence[Any]) -> None:
        if is_dynamo_compiling():
            no_gradient(name, args)
            registered(*args)
            return
        if is_grad_enabled():
            for index in tensors:
                if getattr(args[index], "requires_grad", False):
                    no_gradient(name, args)
        if dispatch_modes() or (type(args[lead]) is not Tensor and isinstance(args[lead], Tensor)):
            registered(*args)
        else:
            run(*args)

    def call(*args: Any) -> None:
        # What `route` comes to in a server, with no further Python call.
        if not (is_dynamo_compiling() or is_grad_enabled() or dispatch_modes()) and type(args[lead]) is Tensor:
            try:
                return launchers[key(args)](*args)
            except Exception:
                pass
        route(args)

    return call
