"""`Kernel`: the one declaration from which flags, handles, probes and the prewarm list derive."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from . import gpu
from .build.spec import Spec
from .errors import ToolchainError
from .ffi import tvm_ffi
from .loader import Flags, Paths, as_files, as_flags, as_paths, load_spec
from .once import cache_once

AxisValue = bool | int | str | torch.dtype
Variant = dict[str, Any]
Device = torch.device | str | int | None

_CPP_TYPES = {
    torch.bfloat16: "jk::bf16",
    torch.float16: "jk::f16",
    torch.float32: "float",
    torch.float8_e4m3fn: "jk::e4m3",
}
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)

KERNELS: dict[str, "Kernel"] = {}


def spell(value: object) -> str:
    """An axis value as the command line and the cache write it."""
    return str(int(value)) if isinstance(value, bool) else str(value).removeprefix("torch.")


def _axis(name: str, values: Iterable[AxisValue]) -> tuple[AxisValue, ...]:
    if not _IDENTIFIER.fullmatch(name) or name in ("device", "arch"):
        raise ValueError(f"an axis name must be an identifier other than device and arch, got {name!r}")
    choices = () if isinstance(values, str) else tuple(values)
    if not choices or not all(isinstance(value, (int, str)) or value in _CPP_TYPES for value in choices):
        dtypes = ", ".join(map(spell, _CPP_TYPES))
        raise ValueError(f"axis {name} must list ints, bools, strings or dtypes ({dtypes}), got {values!r}")
    return choices


class Kernel:
    """Device code and its launcher, specialised along finite axes. Declaring it makes it known to `prewarm`.

    Axis `head_dim` reaches both compilers as `-DJIT_HEAD_DIM=128`. Bools become 0 and 1, dtypes become
    C++ types such as `jk::bf16`, and strings stay as they are. Paths and flags are as in `load_jit`.
    """

    def __init__(
        self,
        name: str,
        *,
        device_files: Paths,
        cpp_files: Paths,
        axes: Mapping[str, Iterable[AxisValue]] | None = None,
        extra_cflags: Flags = None,
        extra_cuda_cflags: Flags = None,
        extra_include_paths: Paths = None,
    ) -> None:
        if not _IDENTIFIER.fullmatch(name):
            raise ValueError(f"a kernel's name must be an identifier, got {name!r}")
        self.name = name
        self.axes = {axis: _axis(axis, values) for axis, values in (axes or {}).items()}
        self._template = Spec(
            markers=(name,),
            device_files=as_files("device_files", device_files),
            cpp_files=as_files("cpp_files", cpp_files),
            cflags=as_flags("extra_cflags", extra_cflags),
            cuda_cflags=as_flags("extra_cuda_cflags", extra_cuda_cflags),
            include_paths=as_paths("extra_include_paths", extra_include_paths),
            header_only=False,
        )
        if not (self._template.device_files and self._template.cpp_files):
            raise ValueError(f"the kernel {name} needs both device_files and cpp_files")
        if name in KERNELS and KERNELS[name]._template.files != self._template.files:
            raise ValueError(f"a kernel named {name} is declared already, with other files")
        self._for_arch = cache_once(self._load_for_arch)
        self._for_device = cache_once(self._load_for_device)
        KERNELS[name] = self

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def variants(self) -> list[Variant]:
        """Every combination of the axes."""
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    def load(self, *, device: Device = None, arch: int | str | None = None, **variant: AxisValue) -> tvm_ffi.Module:
        """The module of one variant, ready on `device` (by default the current one).

        With `arch` instead, it is built and loaded for that architecture and no GPU is needed.
        """
        values = self._values(variant)
        if arch is None:
            numbered = isinstance(device, torch.device) and device.index is not None
            return self._for_device(device if numbered else gpu.device_index(device), values)
        if device is not None:
            raise ValueError(f"{self.name}: give device or arch, not both")
        return self._for_arch(gpu.parse_arch(arch), values)

    def _values(self, variant: Mapping[str, Any]) -> tuple[AxisValue, ...]:
        if variant.keys() != self.axes.keys():
            raise TypeError(f"{self.name} has the axes {list(self.axes)}, got {list(variant)}")
        for axis, choices in self.axes.items():
            if variant[axis] not in choices:
                expected = ", ".join(map(spell, choices))
                raise ValueError(f"{self.name}: {axis} must be one of {expected}, got {variant[axis]!r}")
        return tuple(choices[choices.index(variant[axis])] for axis, choices in self.axes.items())

    def _spec(self, arch: str, variant: Mapping[str, Any]) -> Spec:
        if gpu.arch_number(arch) < gpu.OLDEST_ARCH:
            raise ToolchainError(f"{self.name} needs sm_{gpu.OLDEST_ARCH} (Ampere) or later, got sm_{arch}")
        chosen = list(zip(self.axes, self._values(variant), strict=True))
        macros = tuple(
            f"-DJIT_{axis.upper()}={_CPP_TYPES[value] if isinstance(value, torch.dtype) else spell(value)}"
            for axis, value in chosen
        )
        return replace(
            self._template,
            markers=(self.name, *(f"{axis}={spell(value)}" for axis, value in chosen)),
            arch=arch,
            cflags=macros + self._template.cflags,
            cuda_cflags=macros + self._template.cuda_cflags,
        )

    def _load_for_arch(self, arch: str, values: tuple[AxisValue, ...]) -> tvm_ffi.Module:
        return load_spec(self._spec(arch, dict(zip(self.axes, values, strict=True))))

    def _load_for_device(self, device: Device, values: tuple[AxisValue, ...]) -> tvm_ffi.Module:
        index = gpu.device_index(device)
        module = self._for_arch(gpu.device_arch(index), values)
        if module.implements_function("jit_kernel_prepare"):
            try:
                module.jit_kernel_prepare(index)
            except RuntimeError as error:
                message = f"the driver cannot load {self.name} on cuda:{index}: {error}"
                raise ToolchainError(message, transient="OUT_OF_MEMORY" in message) from None
        return module
