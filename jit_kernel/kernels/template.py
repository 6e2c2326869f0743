"""What built-in kernels and users' kernels share: a name, axes, and a spec for each variant."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..arch import OLDEST_ARCH, arch_number, specific_arch
from ..errors import ToolchainError
from ..loader import host_runtime
from ..loader.resolve import Resolved
from ..specs.spec import Spec, parse_options
from ..torch_bridge import gpu
from .axes import IDENTIFIER, Axis, AxisValue, Types, checked_axis, macro_flags, refuse_shared_macros, spell

Variant = dict[str, Any]
Need = tuple["Template", Variant]

# Every declared kernel, by name and by who declared it, so that a user's may be named like a built-in one.
KERNELS: dict[tuple[str, str], "Template"] = {}


class Unlisted(ValueError):
    """Only a call can say which variants of this kernel there are."""


class Template:
    def __init__(
        self,
        base: Spec,
        axes: Mapping[str, Axis],
        types: Types,
        *,
        valid: Callable[..., bool] | None = None,
    ) -> None:
        [self.name] = base.markers
        if not (isinstance(self.name, str) and IDENTIFIER.fullmatch(self.name)):
            raise ValueError(f"a kernel's name must be an identifier, got {self.name!r}")
        self.axes = {axis: checked_axis(axis, values, types) for axis, values in axes.items()}
        refuse_shared_macros(self.axes, [*parse_options(base.cflags), *parse_options(base.cuda_cflags)])
        self._base, self._types, self._valid = base, types, valid

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def variants(self) -> list[Variant]:
        """Every valid combination of the axes."""
        return self._variants({})

    def _variants(self, of_open_axes: Mapping[str, Iterable[int]]) -> list[Variant]:
        choices = []
        for axis, values in self.axes.items():
            if not isinstance(values, tuple) and axis not in of_open_axes:
                raise Unlisted(
                    f"{self.name}: {axis} takes any int, so name the values with --where {axis}=N (`where=`), "
                    "or prewarm from a record"
                )
            choices.append(values if isinstance(values, tuple) else of_open_axes[axis])
        combinations = map(self._variant, itertools.product(*choices))
        return [variant for variant in combinations if not self._valid or self._valid(**variant)]

    def _value(self, axis: str, given: Any) -> AxisValue:
        if not isinstance(choices := self.axes[axis], tuple):
            if isinstance(given, bool) or not isinstance(given, Integral):
                raise TypeError(f"{self.name}: {axis} must be an int, got {given!r}")
            if not -(2**63) < int(given) < 2**63:
                raise ValueError(f"{self.name}: {axis} must fit 64 bits, got {given}")
            return int(given)
        if given not in choices:
            raise ValueError(f"{self.name}: {axis} must be one of {', '.join(map(spell, choices))}, got {given!r}")
        return choices[choices.index(given)]

    def _values(self, variant: Mapping[str, Any]) -> tuple[AxisValue, ...]:
        """The variant's values as they were declared, in the order of the axes."""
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

    def _target(self, arch: str) -> str:
        """What to compile for, so that the result serves a GPU of this architecture."""
        number = arch_number(arch)
        if number < OLDEST_ARCH:
            raise ToolchainError(f"{self.name} needs sm_{OLDEST_ARCH} (Ampere) or later, got sm_{arch}")
        if self._base.arch_specific:
            return specific_arch(arch)
        return arch if self._base.cpp_files else str(number)

    def _spec(self, arch: str, variant: Mapping[str, Any]) -> Spec:
        chosen = self._variant(self._values(variant))
        flags = macro_flags(self._macros(chosen), self._types)
        return replace(
            self._base,
            markers=(*self._base.markers, *(f"{axis}={spell(value)}" for axis, value in chosen.items())),
            arch=self._target(arch),
            cflags=flags + self._base.cflags if self._base.cpp_files else (),
            cuda_cflags=flags + self._base.cuda_cflags,
        )

    def _spec_on(self, device: int, variant: Mapping[str, Any]) -> Spec:
        return for_device(self._spec(gpu.device_arch(device), variant), device)

    def _specs(self, arch: str, variant: Mapping[str, Any]) -> list[Spec]:
        """All that this variant's launches need."""
        return [self._spec(arch, variant)]


def driver_refusal(name: str, device: int, error: RuntimeError) -> ToolchainError:
    message = f"the driver cannot load {name} on cuda:{device}: {error}"
    return ToolchainError(message, transient="OUT_OF_MEMORY" in message)


def for_device(spec: Spec, device: int) -> Spec:
    """The emulator runs PTX, and names the source line of a fault."""
    return replace(spec, lineinfo=True, needs_ptx=True, ptx_only=spec.builtin) if device in gpu.EMULATED else spec


def load_cubin(name: str, found: Resolved, device: int) -> int:
    """Hand a build to the driver or the emulator, and return the library's handle."""
    if device in gpu.EMULATED:
        return gpu.emulator().load(found.ptx, found.manifest.resources)
    runtime = host_runtime.load()
    try:
        return runtime.load_cubin(found.binary, device)
    except RuntimeError as error:
        raise driver_refusal(name, device, error) from None
