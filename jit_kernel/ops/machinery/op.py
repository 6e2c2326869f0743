"""Declares a built-in op, and sends each call to its kernel, its reference implementation or its custom op."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ... import settings
from ...kernels.launch.launchable import errors_named
from ...kernels.template import Variant
from ...loader import host_runtime
from ...torch_bridge import gpu, native, torch_internals
from ...torch_bridge.custom_op import NAMESPACE, define_op
from . import expect
from .builtin_kernel import BuiltinKernel
from .token_dims import TOKEN_RANGE, token_dims

# Call `routes[is_dynamo_compiling()](*args)`. The eager route turns native after a first launch. Dynamo cannot
# trace that, and choosing in here would cost a Python frame. Dynamo in torch 2.11 cannot index a list with a bool.
Routes = dict[bool, Callable[..., None]]
NamePairs = tuple[tuple[str, str], ...]


class Arguments:
    """A call's arguments. A subclass is a dataclass, whose fields are its launcher's parameters, in order.

    Ops that differ in a few arguments share a subclass, and leave the other fields at their defaults.
    """

    kernel: ClassVar[BuiltinKernel]
    launcher: ClassVar[str]  # as JK_LAUNCHER names it
    any_stride: ClassVar[tuple[str, ...]] = ()  # every other tensor needs stride 1 in its last dimension
    may_be_same: ClassVar[NamePairs] = ()  # (written, read); no other overlap is allowed
    stand_ins: ClassVar[NamePairs] = ()  # (in place, output): given the output, the first is only read
    on_cpu: ClassVar[tuple[str, ...]] = ()

    def check(self) -> None:
        """Raise for dtypes, shapes and values that the op does not take. It must not depend on anything else."""
        raise NotImplementedError

    def check_values(self) -> None:
        """Raise for values in tensors that cannot be meant. It waits for the GPU, so only a call in Python runs it."""

    def variant(self) -> Variant:
        return {}

    def compute(self) -> None:
        """The op in plain torch."""
        raise NotImplementedError


def _describe(value: object) -> str:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return f"Tensor({list(value.shape)}, strides={list(value.stride())}, {value.dtype}, {value.device})"
    return repr(value)


class Op:
    """An op that returns nothing, and writes its results into arguments.

    Args:
        schema: Of its custom op. The types in it are checked, and its written tensors count as written.
        copies_inputs: Copy an input whose last dimension has gaps, rather than refuse it.
        aliases: Other public functions that call it.
        fixed: Values of fields that are not in the schema.
    """

    def __init__(
        self,
        schema: str,
        arguments: type[Arguments],
        *,
        copies_inputs: bool = False,
        aliases: Sequence[str] = (),
        **fixed: Any,
    ) -> None:
        self.name, _, declared = schema.removesuffix(")").partition("(")
        self._parameters = torch_internals.schema_parameters(f"{schema} -> ()")
        self.parameters = [parameter.name for parameter in self._parameters]
        self.writes = [parameter.name for parameter in self._parameters if parameter.written]
        self.kernel, self.module, self.copies_inputs = arguments.kernel, arguments.__module__, copies_inputs
        self.aliases = aliases
        self._arguments, self._fixed = arguments, fixed
        self._lead = self.parameters.index(self.writes[0])
        stand_ins = {name: self.parameters.index(other) for name, other in arguments.stand_ins if other in self.writes}
        self._stand_ins = tuple(stand_ins.get(name, -1) for name in self.parameters)
        self._run: Callable[..., None] = self._run_in_python
        self._accept: Callable[..., None] | None = None
        self.launch_if_known: Callable[..., bool] = lambda *args: False  # and says whether it did
        registered = define_op(f"{NAMESPACE}::{self.name}", f"({declared}) -> ()", self._dispatched, self._fake)
        self._registered, name = registered, self.name

        def traced(*args: Any) -> None:
            native.refuse_gradients(name, args)
            registered(*args)

        self.routes: Routes = {False: self._call_in_python, True: traced}
        (PRIVATE_OPS if name.startswith("_") else OPS)[name] = self

    def arguments_from(self, **named: Any) -> list[Any]:
        """Lists all the arguments in order, with the defaults filled in."""
        if unknown := named.keys() - set(self.parameters):
            raise TypeError(f"{self.name} has no parameter {min(unknown)}")
        return [named.get(parameter.name, parameter.default) for parameter in self._parameters]

    def is_written(self, args: Sequence[Any]) -> list[bool]:
        """Says of each argument of a call whether it is written."""
        return [
            parameter.written and (stand_in < 0 or args[stand_in] is None)
            for parameter, stand_in in zip(self._parameters, self._stand_ins, strict=True)
        ]

    def checked(self, args: Sequence[Any]) -> Any:
        """The one statement of what the op accepts. Native code only recognises calls that have passed it."""
        kind = self._arguments
        written: dict[str, Tensor] = {}
        read: dict[str, Tensor] = {}
        try:
            for parameter, value, is_written in zip(self._parameters, args, self.is_written(args), strict=True):
                if value is not None or not parameter.optional:
                    expect.of_type(parameter.name, value, parameter.type)
                    if parameter.type == "Tensor" and parameter.name not in kind.on_cpu:
                        (written if is_written else read)[parameter.name] = value
            arguments = self._as_arguments(args)
            arguments.check()
            for name, value in (written if self.copies_inputs else {**written, **read}).items():
                if name not in kind.any_stride:
                    expect.dense_rows(name, value)
            expect.memory(written, read, kind.may_be_same)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        return arguments

    def run_reference(self, *args: Any) -> None:
        arguments = self.checked([native.as_python(arg) for arg in args])
        native.refuse_gradients(self.name, args)
        arguments.compute()

    def _call_in_python(self, *args: Any) -> None:
        native.refuse_tangents(self.name, args)
        if not torch_internals.needs_dispatcher(args):
            return self._run_in_python(*args)
        native.refuse_gradients(self.name, args)
        self._registered(*map(native.as_python, args))

    def _with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that have their default values."""
        return args + tuple(parameter.default for parameter in self._parameters[len(args) :])

    def _dispatched(self, *args: Any) -> None:
        self._run(*(args if len(args) == len(self.parameters) else self._with_defaults(args)))

    def _fake(self, *args: Any) -> None:
        args = self._with_defaults(args)
        torch_internals.keep_view_offsets(args[self.parameters.index(name)] for name in self.writes)
        with contextlib.suppress(torch_internals.undecidable_when_traced()):  # the real call is checked too
            self.checked(args)

    def _run_in_python(self, *args: Any) -> None:
        if debug := settings.debug():
            self._log(args)
        values = [native.as_python(arg) for arg in args]
        arguments = self.checked(values)
        native.refuse_gradients(self.name, values)
        with errors_named(self.name):
            arguments.check_values()
        device = gpu.index_of(values[self._lead])
        if device is None:
            return arguments.compute()
        written, is_written = [], self.is_written(values)
        for index, (name, value) in enumerate(zip(self.parameters, values, strict=True)):
            if isinstance(value, Tensor):
                value = native.with_own_values(f"{self.name}: {name}", value, written=is_written[index])
                keeps = is_written[index] or name in arguments.any_stride or expect.has_dense_rows(value)
                values[index] = value if keeps else value.contiguous()
                if is_written[index]:
                    written.append(value)
        launcher = self.kernel.launcher(arguments.launcher, len(vars(arguments)), device, arguments.variant())
        # While debugging nothing is remembered, so that every call comes here and is logged.
        any_stride = [name in arguments.any_stride for name in self.parameters]
        dims = None if debug else token_dims(values, is_written, any_stride, self._checked_variant)
        for watcher in torch_internals.write_watchers():
            watcher.will_write(written)
        (self._accept or self._bind())(launcher, dims, *values)
        increment_version(written)

    def _as_arguments(self, args: Sequence[Any]) -> Arguments:
        return self._arguments(**self._fixed, **dict(zip(self.parameters, args, strict=True)))

    def variant_of(self, args: Sequence[Any]) -> Variant:
        return self._as_arguments(args).variant()

    def _checked_variant(self, args: Sequence[Any]) -> Variant:
        (arguments := self._as_arguments(args)).check()
        return arguments.variant()

    def _bind(self) -> Callable[..., None]:
        fields = dataclasses.fields(self._arguments)  # type: ignore[arg-type]
        places = tuple(self.parameters.index(field.name) if field.name in self.parameters else -1 for field in fields)
        fixed = (
            self._fixed.get(f.name, f.default) if place < 0 else None for f, place in zip(fields, places, strict=True)
        )
        self.routes[False], self.launch_if_known, self._run, accept = host_runtime.load().new_op(
            {
                "count": len(self.parameters),
                "written": sum(1 << self.parameters.index(name) for name in self.writes),
                "fewest_tokens": TOKEN_RANGE[0],
                "most_tokens": TOKEN_RANGE[1],
                "stand_ins": self._stand_ins,
                "places": places,
                "fixed": tuple(fixed),
                "call": self._call_in_python,
                "run": self._run_in_python,
                "emulate": self._emulate,
            }
        )
        self._accept = accept
        return accept

    def _emulate(self, library: int, symbol: str, shape: Any, arguments: int, args: Sequence[Any]) -> None:
        passed = [gpu.Passed(*each) for each in zip(self.parameters, args, strict=True) if isinstance(each[1], Tensor)]
        gpu.emulator().launch(library, self.name, symbol, gpu.Shape(*shape), arguments, passed)

    def _log(self, args: Sequence[Any]) -> None:
        shown = (f"{name}={_describe(value)}" for name, value in zip(self.parameters, args, strict=True))
        settings.debug_log().debug("%s(%s)", self.name, ", ".join(shown))


OPS: dict[str, Op] = {}
PRIVATE_OPS: dict[str, Op] = {}  # for this package's own use


def declare(schema: str, arguments: type[Arguments], **options: Any) -> Routes:
    return Op(schema, arguments, **options).routes
