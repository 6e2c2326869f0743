"""What built-in kernels and users' kernels share: a name, axes, and a spec for each variant."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

from ..arch import OLDEST_ARCH, arch_number, specific_arch
from ..errors import ToolchainError
from ..loader import host_runtime
from ..loader.lookup import Resolved
from ..specs.spec import BuiltinSpec, LibrarySpec, Spec
from ..torch_bridge import gpu
from .axes import IDENTIFIER, Axis, AxisValue, Usual, checked_axis, macro_options, refuse_shared_macros, spell

AnySpec = TypeVar("AnySpec", bound=Spec)
Variant = dict[str, Any]
Need = tuple["Template", Variant]

# Every declared kernel, by name and by who declared it, so that a user's may be named like a built-in one.
KERNELS: dict[tuple[str, str], "Template"] = {}


class Unlisted(ValueError):
    """Only a call can say which variants of this kernel there are."""


class Template:
    def __init__(self, base: Spec, axes: Mapping[str, Axis], *, valid: Callable[..., bool] | None = None) -> None:
        [self.name] = base.markers
        if not (isinstance(self.name, str) and IDENTIFIER.fullmatch(self.name)):
            raise ValueError(f"a kernel's name must be an identifier, got {self.name!r}")
        self._base, self._valid = base, valid
        self._as_storage = isinstance(base, (BuiltinSpec, LibrarySpec))
        self.axes = {axis: checked_axis(axis, values, as_storage=self._as_storage) for axis, values in axes.items()}
        refuse_shared_macros(self.axes, base.cuda_flags + (base.cxx_flags if isinstance(base, LibrarySpec) else ()))

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def variants(self) -> list[Variant]:
        """Lists every valid combination of the axes."""
        return self._variants({})

    def _variants(self, of_open_axes: Mapping[str, Iterable[int]]) -> list[Variant]:
        choices = []
        for axis, values in self.axes.items():
            if not isinstance(values, tuple) and axis not in of_open_axes:
                raise Unlisted(
                    f"{self.name}: {axis} takes any int, so name the values with --where {axis}=N (`where=`), "
                    "or prewarm from a record"
                )
            is_named = axis in of_open_axes and type(values) is not tuple
            choices.append(of_open_axes[axis] if is_named or not isinstance(values, tuple) else values)
        combinations = map(self._variant, itertools.product(*choices))
        return [variant for variant in combinations if not self._valid or self._valid(**variant)]

    def _value(self, axis: str, given: Any) -> AxisValue:
        choices = self.axes[axis]
        if not isinstance(choices, tuple) or isinstance(choices, Usual):
            if isinstance(given, bool) or not isinstance(given, Integral):
                raise TypeError(f"{self.name}: {axis} must be an int, got {given!r}")
            if not -(2**63) < int(given) < 2**63:
                raise ValueError(f"{self.name}: {axis} must fit 64 bits, got {given}")
            return int(given)
        if given not in choices:
            raise ValueError(f"{self.name}: {axis} must be one of {', '.join(map(spell, choices))}, got {given!r}")
        return choices[choices.index(given)]

    def _values(self, variant: Mapping[str, Any]) -> tuple[AxisValue, ...]:
        """Returns the variant's values as they were declared, in the order of the axes."""
        if variant.keys() != self.axes.keys():
            raise TypeError(f"{self.name} has the axes {list(self.axes)}, got {list(variant)}")
        values = tuple(self._value(axis, variant[axis]) for axis in self.axes)
        if self._valid and not self._valid(**self._variant(values)):
            raise ValueError(f"{self.name}: its `valid` function rules out {dict(variant)}")
        return values

    def _variant(self, values: tuple[AxisValue, ...]) -> Variant:
        return dict(zip(self.axes, values, strict=True))

    def _macros(self, variant: Variant) -> dict[str, AxisValue]:
        return variant

    def _spec(self, arch: str, variant: Mapping[str, Any]) -> Spec:
        base, chosen = self._base, self._variant(self._values(variant))
        macros = macro_options(self._macros(chosen), as_storage=self._as_storage)
        markers = (*base.markers, *(f"{axis}={spell(value)}" for axis, value in chosen.items()))
        spec = replace(base, markers=markers, arch=target_for(base, arch), cuda_flags=macros + base.cuda_flags)
        return replace(spec, cxx_flags=macros + spec.cxx_flags) if isinstance(spec, LibrarySpec) else spec

    def _spec_on(self, device: int, variant: Mapping[str, Any]) -> Spec:
        return spec_on_device(self._spec(gpu.device_arch(device), variant), device)

    def _specs(self, arch: str, variant: Mapping[str, Any]) -> list[Spec]:
        """Lists all that this variant's launches need."""
        return [self._spec(arch, variant)]


def driver_refusal(name: str, device: int, error: RuntimeError) -> ToolchainError:
    message = f"the driver cannot load {name} on cuda:{device}: {error}"
    return ToolchainError(message, transient="OUT_OF_MEMORY" in message)


def target_for(spec: Spec, arch: str) -> str:
    """Returns what to compile for, so that the result serves a GPU of this architecture."""
    number = arch_number(arch)
    if number < OLDEST_ARCH and isinstance(spec, BuiltinSpec):
        raise ToolchainError(f"{spec.markers[0]} needs sm_{OLDEST_ARCH} (Turing) or later, got sm_{arch}")
    if spec.arch_specific:
        return specific_arch(arch)
    return arch if isinstance(spec, LibrarySpec) else str(number)


def spec_on_device(spec: AnySpec, device: int) -> AnySpec:
    """The emulator runs PTX, and names the source line of a fault."""
    if device not in gpu.EMULATED:
        return spec
    changes: dict[str, Any] = {"ptx_only": True} if isinstance(spec, BuiltinSpec) else {}
    return replace(spec, lineinfo=True, **changes)


def load_cubin(name: str, found: Resolved, device: int) -> int:
    """Hand a build to the driver or the emulator, and return the library's handle."""
    if device in gpu.EMULATED:
        return gpu.emulator().load(found.ptx, found.manifest.resources)
    runtime = host_runtime.load()
    try:
        return runtime.load_cubin(found.binary, device)
    except RuntimeError as error:
        raise driver_refusal(name, device, error) from None
