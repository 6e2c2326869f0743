"""Sends an op's call to its kernel, its torch version, or its registered form."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .. import reference, settings
from ..checks.expect import has_dense_rows, no_gradient, validate
from ..custom_op import NAMESPACE, define_op
from ..kernel import Kernel, Variant
from ..launchers import Launchers
from ..tracing import dispatch_modes, pin_widths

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
    # Takes, by name, the arguments that decide the variant. Of a tensor it may use the dtype and the last size.
    variant: Callable[..., Variant] = lambda: {}
    export: str | None = None  # the launcher's function, if it is not `name`

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.check).parameters)

    @cached_property
    def deciding(self) -> list[int]:
        return [self.parameters.index(name) for name in inspect.signature(self.variant).parameters]

    def variant_for(self, args: Sequence[Any]) -> Variant:
        return self.variant(*(args[index] for index in self.deciding))


OPS: dict[str, Op] = {}

Routes = dict[bool, Callable[..., None]]  # not a list, which Dynamo in torch 2.11 cannot index with a bool


def _describe(value: object) -> str:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return f"Tensor({list(value.shape)}, strides={list(value.stride())}, {value.dtype}, {value.device})"
    return repr(value)


def _log_call(name: str, arguments: dict[str, Any]) -> None:
    call_log.setLevel(logging.DEBUG)
    if not call_log.hasHandlers():
        call_log.addHandler(logging.StreamHandler())
    call_log.debug("%s(%s)", name, ", ".join(f"{key}={_describe(value)}" for key, value in arguments.items()))


def dispatcher(op: Op) -> Routes:
    """Register `op`, and return the functions that run it: call `routes[is_dynamo_compiling()](*args)`.

    Host time per call is a headline figure, so the eager route turns native once a launcher is loaded.
    Dynamo cannot trace that, and choosing here would cost a Python frame, so the caller chooses.
    """
    name, parameters = op.name, op.parameters
    written = [parameters.index(argument) for argument in op.writes]
    lead = written[0]
    torch_version = getattr(reference, name)

    def run_slowly(args: Sequence[Any]) -> None:
        arguments = dict(zip(parameters, args, strict=True))
        if debug := settings.debug():
            _log_call(name, arguments)
        if not (isinstance(args[lead], Tensor) and args[lead].is_cuda and torch.version.hip is None):
            torch_version(**arguments)
            return
        validate(name, op.check, *args)
        module = op.kernel.load(device=args[lead].device, **op.variant_for(args))
        launcher = module.get_function(op.export or name)
        if not debug:  # so that every call comes this way, and is logged
            launchers.add(module, launcher, args)
            routes[False] = launchers.call
        if op.writes[0] == "out":  # its check allows inputs with gaps in their rows
            args = [arg.contiguous() if isinstance(arg, Tensor) and not has_dense_rows(arg) else arg for arg in args]
        launcher(*args)

    def run(*args: Any) -> None:
        if not launchers.run(*args):  # a launcher refuses before it writes; the slow way says why, or mends it
            run_slowly(args)

    schema = torch.library.infer_schema(op.check, mutates_args=op.writes)
    registered = define_op(f"{NAMESPACE}::{name}", schema, run, lambda *args: pin_widths(args[i] for i in written))
    OPS[name] = op
    tensors = [index for index, argument in enumerate(registered._schema.arguments) if "Tensor" in str(argument.type)]

    def is_traced(args: Sequence[Any]) -> bool:
        """Whether the call must go to the registered op. Raises if it would lose a gradient."""
        if is_dynamo_compiling():
            no_gradient(name, args)
            return True
        if is_grad_enabled():
            for index in tensors:
                if getattr(args[index], "requires_grad", False):
                    no_gradient(name, args)
        return dispatch_modes() > 0 or (type(args[lead]) is not Tensor and isinstance(args[lead], Tensor))

    def call(*args: Any) -> None:
        if is_traced(args):
            registered(*args)
        else:
            run(*args)

    launchers = Launchers(op.deciding, lead, call)
    routes: Routes = {False: call, True: call}
    return routes
