"""`Kernel`: a user's device code, specialised along axes, from which launches, probes and the prewarm list derive."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, overload

import torch

from ..arch import parse_arch
from ..ffi import tvm_ffi
from ..loader.load_jit import Flags, Paths, as_files, as_flags, as_folder, as_paths, as_sources
from ..specs import flags
from ..specs.spec import Spec
from ..torch_bridge import gpu
from ..torch_bridge.gpu import Device
from .axes import CUDA_TYPES, STORAGE_TYPES, Axis, AxisValue
from .launch.compiled import CompiledKernel
from .launch.launchable import Launchable, errors_named, refuse_tracing
from .launch.variables import new_token, place_alone
from .template import KERNELS, Template
from .variants import LaunchedFromPython, Values, Variants, WithOwnLauncher

Loaded = TypeVar("Loaded")


def device_options(extra_cuda_cflags: Flags, compiler: str | None, arch_specific: bool) -> dict[str, Any]:
    """The fields of a spec that `Kernel` and `Module` take alike."""
    if compiler not in (None, "auto", "nvrtc", "nvcc"):
        raise ValueError(f"compiler must be nvrtc, nvcc or None, got {compiler!r}")
    words = flags.words(as_flags("extra_cuda_cflags", extra_cuda_cflags))
    arch_specific = bool(arch_specific) or flags.asks_for_specific_arch(words)
    return {"cuda_cflags": words, "compiler": compiler, "arch_specific": arch_specific, "header_only": False}


class Kernel(Template, Launchable, Generic[Loaded]):
    """Device code, compiled once for each variant. Declaring it makes it known to `prewarm`.

    Launch it as `kernel[grid, block](*arguments, **variant)`. The arguments are checked against its C++ signature.

    Args:
        source, device_files: CUDA C++ with a `__global__` function named like the kernel, or as `entry` says.
        axes: The choices of each, or `int` for any. Axis `head_dim` becomes the macro `JIT_HEAD_DIM`; bools become
            0 and 1, dtypes become C++ types, and strings stay as they are.
        valid: Takes a variant as keywords, and says whether it makes sense.
        entry: A C++ expression, such as `"scale<JIT_DTYPE, 4>"`.
        compiler: "nvrtc" or "nvcc", in place of JIT_KERNEL_COMPILER.
        arch_specific: Target sm_90a and the like, whose instructions later GPUs lack.
        cpp_files: A launcher of your own. `load` then gives the tvm-ffi module, and launching is up to that.
        source_dir: For relative paths. These and the flags are as in `load_jit`.
    """

    # These two only say what `load` gives.
    @overload
    def __init__(
        self: "Kernel[CompiledKernel]", name: str, *, source: str | None = ..., device_files: Paths = ...,
        cpp_files: None = ..., axes: Mapping[str, Axis] | None = ..., valid: Callable[..., bool] | None = ...,
        entry: str | None = ..., compiler: str | None = ..., arch_specific: bool = ...,
        source_dir: str | os.PathLike[str] | None = ..., extra_cuda_cflags: Flags = ...,
        extra_include_paths: Paths = ...,
    ) -> None: ...  # fmt: skip

    @overload
    def __init__(self: "Kernel[tvm_ffi.Module]", name: str, *, cpp_files: Paths, **options: Any) -> None: ...

    def __init__(  # type: ignore[misc]
        self,
        name: str,
        *,
        source: str | None = None,
        device_files: Paths = None,
        cpp_files: Paths = None,
        axes: Mapping[str, Axis] | None = None,
        valid: Callable[..., bool] | None = None,
        entry: str | None = None,
        compiler: str | None = None,
        arch_specific: bool = False,
        source_dir: str | os.PathLike[str] | None = None,
        extra_cflags: Flags = None,
        extra_cuda_cflags: Flags = None,
        extra_include_paths: Paths = None,
    ) -> None:
        folder = as_folder(source_dir)
        launchers = as_files("cpp_files", cpp_files, folder)
        if launchers and entry is not None:
            raise ValueError(
                f"the kernel {name} has cpp_files, which name their own entry points, so it takes no entry"
            )
        if extra_cflags and not launchers:
            raise ValueError(f"extra_cflags is for cpp_files; give the flags of {name} as extra_cuda_cflags")
        base = Spec(
            markers=(name,),
            device_files=as_files("device_files", device_files, folder),
            device_sources=as_sources("source", None if source is None else [source]),
            cpp_files=launchers,
            cflags=as_flags("extra_cflags", extra_cflags),
            include_paths=as_paths("extra_include_paths", extra_include_paths, folder) + ((folder,) if folder else ()),
            entry=None if launchers else as_flags("entry", [name if entry is None else entry])[0],
            **device_options(extra_cuda_cflags, compiler, arch_specific),
        )
        if not base.has_device_code:
            raise ValueError(f"the kernel {name} needs source or device_files")
        # A string kernel may be declared again with other code, as when a notebook cell is edited.
        owner = "" if launchers else sys._getframe(1).f_globals.get("__name__", "")
        self.__setstate__((owner, base, dict(axes or {}), valid, new_token()))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._owner, self._base, self.axes, self._valid, self._token

    def __setstate__(self, declaration: tuple[Any, ...]) -> None:
        self._owner, base, axes, valid, self._token = declaration
        Launchable.__init__(self)
        Template.__init__(self, base, axes, STORAGE_TYPES if base.cpp_files else CUDA_TYPES, valid=valid)
        self._loader: Variants
        if not base.cpp_files:
            self._loader = LaunchedFromPython(self.name, self._spec_for, functools.partial(place_alone, self._token))
        elif KERNELS.get((self.name, self._owner), self)._base.files == base.files:
            self._loader = WithOwnLauncher(self.name, self._spec_for)
        else:
            raise ValueError(f"a kernel named {self.name} is declared already, with other files")
        KERNELS[self.name, self._owner] = self

    def _spec_for(self, arch: str, values: Values) -> Spec:
        return self._spec(arch, self._variant(values))

    def load(self, *, device: Device = None, arch: int | str | None = None, **variant: AxisValue) -> Loaded:
        """Build one variant, and have it ready on `device` (by default the current one).

        With `arch` instead, it is built for that architecture and no GPU is needed. The result is launched
        as `loaded[grid, block](*arguments)`, or is the tvm-ffi module if the kernel has `cpp_files`.
        """
        values = self._values(variant)
        if arch is None:
            numbered = isinstance(device, torch.device) and device.index is not None
            return self._loader.for_device(device if numbered else gpu.device_index(device), values)
        if device is not None:
            raise ValueError(f"{self.name}: give device or arch, not both")
        return self._loader.for_arch(parse_arch(arch), values)

    def _deduced(self, device: int, args: tuple[Any, ...]) -> tuple[Values, tuple[object, ...] | None]:
        """What the arguments add to the variant, and the types that a later call must have to share it."""
        return (), None

    def _launch_in_python(self, shape: Any, /, *args: Any, **variant: AxisValue) -> None:
        refuse_tracing(self.name)
        values = self._values(variant)
        with errors_named(self.name):
            device = self._loader.device_for(args, values)
        deduced, types = self._deduced(device, args)
        compiled = self._loader.for_device(device, values + deduced)
        self._remember(compiled._check_and_launch(shape, args, self), variant, types)
