"""One entry point of some device code, with axes. `Module.kernel` gives one, and a `Kernel` is one."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..arch import parse_arch
from ..errors import CompileError
from ..loader import host_runtime, resolve
from ..loader.lookup import Resolved
from ..once import cache_once
from ..specs.spec import EntryName, KernelSpec, Spec
from ..torch_bridge import gpu, native
from ..torch_bridge.gpu import Device, Passed
from ..torch_bridge.walk import items_and_attributes_of, tensors_in
from .axes import Axis, AxisValue, spell
from .launch.arguments import device_of
from .launch.compiled import CompiledKernel
from .launch.launchable import Launchable, errors_named, refuse_tracing
from .launch.wrappers import Strided
from .source import DeviceSource, parameter_names, read_program
from .template import KERNELS, Template, Unlisted, spec_on_device

Values = tuple[AxisValue, ...]  # of a variant's axes
Types = tuple[str, ...] | None  # as `EntryName` has them


def _type_of(arg: object) -> object:
    tensor = arg.tensor if isinstance(arg, Strided) else arg
    return tensor.dtype if isinstance(tensor, Tensor) else type(arg)


def _spelled_type(arg: object) -> str:
    kind = _type_of(native.as_python(arg))
    if isinstance(kind, type):
        return kind.__name__ if kind in (int, float, bool) else "other"
    return f"{spell(kind)}*"


class EntryKernel(Template, Launchable):
    """Launch it as `kernel[grid, block](*arguments, **variant)`."""

    def __init__(
        self,
        source: DeviceSource,
        expression: str,
        name: str,
        axes: Mapping[str, Axis],
        valid: Callable[..., bool] | None = None,
    ) -> None:
        Template.__init__(self, source.spec, axes, valid=valid)
        Launchable.__init__(self, name)
        self._source, self._expression = source, expression
        self._builds: dict[KernelSpec, CompiledKernel] = {}
        self._for_arch, self._for_device = cache_once(self._load_for_arch), cache_once(self._load_for_device)
        self._deduces: dict[tuple[Values, int], bool] = {}  # also by the number of arguments
        self._register()

    def _register(self) -> None:
        owner = self._source.owner
        KERNELS[self.name, f"{owner} {self._expression}" if self._source.is_module else owner] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self._source, self._expression, self.name, self.axes, self._valid)

    def load(self, *, device: Device = None, arch: int | str | None = None, **variant: AxisValue) -> Any:
        """Builds one variant, and returns an object that is launched as `loaded[grid, block](*arguments)`.

        Args:
            device: Where to have it ready; by default the current GPU.
            arch: An architecture to build it for instead, such as 90. No GPU is needed then.
            variant: A value for each axis.

        Example:
            >>> kernel.load(arch=90, dtype=torch.float16).registers
            12
        """
        values = self._values(variant)
        if arch is None:
            is_numbered = isinstance(device, torch.device) and device.index is not None
            return self._for_device(device if is_numbered else gpu.device_index(device), values, None)
        if device is not None:
            raise ValueError(f"{self.name}: give device or arch, not both")
        return self._for_arch(parse_arch(arch), values)

    def _entry_spec(self, arch: str, values: Values, types: Types = None) -> KernelSpec:
        variant = self._spec(arch, self._variant(values))
        return variant.for_entry(EntryName(self._expression, types), of_module=self._source.is_module)

    def _spec_for_launch(self, device: int, values: Values, types: Types) -> KernelSpec:
        return spec_on_device(self._entry_spec(gpu.device_arch(device), values, types), device)

    def _remember_build(self, spec: KernelSpec, found: Resolved) -> CompiledKernel:
        return self._builds.setdefault(spec, CompiledKernel(self.name, self._source, spec, found))

    def _load_for_arch(self, arch: str, values: Values) -> Any:
        spec = self._entry_spec(arch, values)
        return self._builds.get(spec) or self._remember_build(spec, resolve.load(spec))

    def _load_for_device(self, device: Device, values: Values, types: Types) -> Any:
        index = gpu.device_index(device)
        host_runtime.load_meanwhile()
        spec = self._spec_for_launch(index, values, types)
        compiled = self._builds.get(spec) or self._remember_build(spec, resolve.load(spec, or_compatible=True))
        compiled._on_device(index)
        return compiled

    def _needs_types(self, device: int, values: Values, types: tuple[str, ...]) -> bool:
        """Whether a call must choose the function or its default arguments. A cached build tells without a scan."""
        host_runtime.load_meanwhile()
        plain = self._spec_for_launch(device, values, None)
        if plain not in self._builds and (found := resolve.load_if_cached(plain)):
            self._remember_build(plain, found)
        if plain in self._builds and len(self._builds[plain]._entry.parameters) <= len(types):
            return False
        if resolve.is_cached(self._spec_for_launch(device, values, types)):
            return True
        resolve.expect_build(plain)
        with contextlib.suppress(CompileError):  # another way of compiling may yet take it
            candidates = read_program(plain).candidates(self._expression)
            return candidates.is_open or candidates.has_defaults_after(len(types))
        return False

    def _device_for(self, args: tuple[Any, ...], values: Values) -> int:
        found = [(at, tensor) for at, arg in enumerate(args) for tensor in tensors_in(arg, items_and_attributes_of)]
        elsewhere = [(at, tensor) for at, tensor in found if gpu.index_of(tensor) is None]
        indices = [gpu.index_of(tensor) for _, tensor in found if gpu.index_of(tensor) is not None]
        # A build would name a field better, but there may be no GPU to build for.
        misplaced = [(at, tensor) for at, tensor in elsewhere if tensor is args[at] or not indices]
        if misplaced:
            names = parameter_names(self._entry_spec("90", values), len(args))
            device_of([Passed(names[at], tensor, False) for at, tensor in misplaced])
        return gpu.device_index(indices[0] if indices else None)

    def _launch_in_python(self, shape: Any, /, *args: Any, **variant: AxisValue) -> None:
        refuse_tracing(self.name)
        values, types = self._values(variant), tuple(map(_spelled_type, args))
        with errors_named(self.name):
            device = self._device_for(args, values)
        if (values, len(args)) not in self._deduces:
            self._deduces[values, len(args)] = self._needs_types(device, values, types)
        deduces = self._deduces[values, len(args)]
        compiled = self._for_device(device, values, types if deduces else None)
        self._remember(
            compiled._check_and_launch(shape, args), variant, tuple(map(_type_of, args)) if deduces else None
        )

    def _specs(self, arch: str, variant: Mapping[str, Any]) -> list[Spec]:
        spec = self._entry_spec(arch, self._values(variant))
        if not self._source.is_module:
            return [spec]
        with contextlib.suppress(CompileError):
            if read_program(spec).candidates(self._expression).lacks_arguments:
                raise Unlisted(
                    f"{self._expression} deduces its template arguments, so name an instance, as in "
                    f'kernel("{self.name}<float>"), or prewarm from a record'
                )
        return [replace(spec, shared=spec.with_variables(self._source.instances))]


def _unpickle(kind: type[EntryKernel], *declaration: Any) -> EntryKernel:
    kernel = kind.__new__(kind)
    EntryKernel.__init__(kernel, *declaration)
    return kernel
