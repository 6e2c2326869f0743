"""`Kernel`: a user's device code, specialised along axes, from which launches, probes and the prewarm list derive."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from ..ffi import tvm_ffi
from ..loader import resolve
from ..loader.load_jit import Flags, Paths, as_files, as_flags, as_folder, as_include_paths, as_sources
from ..specs import flags
from ..specs.spec import CubinSpec, LibrarySpec, SourceCode, Spec
from ..torch_bridge import gpu
from ..torch_bridge.gpu import Device
from .axes import Axis, AxisValue
from .entry_kernel import EntryKernel, Types, Values
from .launch.compiled import CompiledKernel
from .source import DeviceSource, device_options
from .template import KERNELS, driver_refusal

Loaded = TypeVar("Loaded")


class Kernel(EntryKernel, Generic[Loaded]):
    """One entry point of some CUDA source, compiled once for each variant. Declaring it makes it known to `prewarm`.

    Launch it as `kernel[grid, block](*arguments, **variant)`. It takes a source and an argument as a `Module` does.

    Args:
        name: An identifier, by which `prewarm` and the cache know it.
        source, device_files: CUDA C++ with a `__global__` function named like the kernel, or as `entry` says.
        axes: The choices of each, or `int` for any. Axis `head_dim` becomes the macro `JIT_HEAD_DIM`; bools become
            0 and 1, dtypes become C++ types, and strings stay as they are.
        valid: Takes a variant as keywords, and says whether it makes sense.
        entry: A C++ expression, such as `"scale<JIT_DTYPE, 4>"`.
        compiler: "nvrtc" or "nvcc", in place of JIT_KERNEL_COMPILER.
        arch_specific: Target sm_90a and the like, whose instructions later GPUs lack.
        cpp_files: A launcher of your own. `load` then gives that library, and launching is up to that.
        source_dir, extra_cflags, extra_cuda_cflags, extra_include_paths: As for `load_jit`.

    Example:
        >>> source = "__global__ void fill(JIT_DTYPE* x) { x[threadIdx.x] = 1; }"
        >>> fill = jk.Kernel("fill", source=source, axes={"dtype": [torch.float32, torch.int32]})
        >>> fill[1, 32](x, dtype=x.dtype)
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
        device = SourceCode(
            as_files("device_files", device_files, folder), as_sources("source", None if source is None else [source])
        )
        if not device:
            raise ValueError(f"the kernel {name} needs source or device_files")
        fields = device_options(extra_cuda_cflags, compiler, arch_specific)
        fields |= {"markers": (name,), "device": device, "include_paths": as_include_paths(extra_include_paths, folder)}
        if launchers:
            cxx_flags = flags.parse(as_flags("extra_cflags", extra_cflags))
            spec: Spec = LibrarySpec(**fields, cpp=SourceCode(launchers), cxx_flags=cxx_flags, header_only=False)
        else:
            spec = CubinSpec(**fields)
        # A string kernel may be declared again with other code, as when a notebook cell is edited.
        owner = "" if launchers else sys._getframe(1).f_globals.get("__name__", "")
        [expression] = as_flags("entry", [name if entry is None else entry])
        super().__init__(DeviceSource(spec, owner, is_module=False), expression, name, axes or {}, valid)

    if TYPE_CHECKING:

        def load(self, *, device: Device = None, arch: int | str | None = None, **variant: AxisValue) -> Loaded: ...

    # The rest is for a kernel with `cpp_files`, whose build is a library that launches by itself.

    @property
    def _has_launcher(self) -> bool:
        return isinstance(self._base, LibrarySpec)

    def _register(self) -> None:
        if self._has_launcher and KERNELS.get((self.name, ""), self)._base.files != self._base.files:
            raise ValueError(f"a kernel named {self.name} is declared already, with other files")
        super()._register()

    def _specs(self, arch: str, variant: Mapping[str, Any]) -> list[Spec]:
        return [self._spec(arch, variant)] if self._has_launcher else super()._specs(arch, variant)

    def _load_for_arch(self, arch: str, values: Values) -> Any:
        if not self._has_launcher:
            return super()._load_for_arch(arch, values)
        return resolve.load(self._spec(arch, self._variant(values))).module

    def _load_for_device(self, device: Device, values: Values, types: Types) -> Any:
        if not self._has_launcher:
            return super()._load_for_device(device, values, types)
        index = gpu.device_index("cuda" if device in gpu.EMULATED else device)  # its launcher calls the driver itself
        module = resolve.load(self._spec(gpu.device_arch(index), self._variant(values)), or_compatible=True).module
        if module and module.implements_function("jit_kernel_prepare"):
            try:
                module.jit_kernel_prepare(index)
            except RuntimeError as error:
                raise driver_refusal(self.name, index, error) from None
        return module

    def _device_for(self, args: tuple[Any, ...], values: Values) -> int:
        if self._has_launcher:
            raise TypeError("it has a launcher of its own, so call its functions on `load(...)`")
        return super()._device_for(args, values)
