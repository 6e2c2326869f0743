"""A `Kernel`'s two jobs: device code that Python launches, and device code with a launcher of its own."""

from collections.abc import Callable
from typing import Any

import torch

from ..ffi import tvm_ffi
from ..loader import host_runtime, resolve
from ..loader.resolve import Resolved
from ..once import cache_once
from ..specs.spec import Spec
from ..torch_bridge import gpu
from ..torch_bridge.gpu import Device, Passed
from .autotune.journal import tensors_in
from .launch.arguments import device_of
from .launch.compiled import CompiledKernel, Place, parameter_names
from .template import driver_refusal, for_device

Values = tuple[Any, ...]  # which tell a kernel's variants apart


class Variants:
    """Builds and loads each variant once."""

    def __init__(self, name: str, spec_for: Callable[[str, Values], Spec]) -> None:
        self._name, self._spec_for = name, spec_for
        self.for_arch, self.for_device = cache_once(self._for_arch), cache_once(self._for_device)

    def _for_arch(self, arch: str, values: Values, or_compatible: bool = False) -> Any:
        spec = self._spec_for(arch, values)
        return self._wrap(spec, resolve.load(spec, or_compatible=or_compatible))

    def _wrap(self, spec: Spec, found: Resolved) -> Any:
        raise NotImplementedError

    def _for_device(self, device: Device, values: Values) -> Any:
        raise NotImplementedError

    def device_for(self, args: tuple[Any, ...], values: Values) -> int:
        """Where a launch goes."""
        raise NotImplementedError


class LaunchedFromPython(Variants):
    def __init__(self, name: str, spec_for: Callable[[str, Values], Spec], place: Place) -> None:
        super().__init__(name, spec_for)
        self._place = place

    def _wrap(self, spec: Spec, found: Resolved) -> CompiledKernel:
        return CompiledKernel(self._name, spec, found, self._place)

    def _for_device(self, device: Device, values: Values) -> CompiledKernel:
        index = gpu.device_index(device)
        host_runtime.load_meanwhile()
        if index in gpu.EMULATED:
            spec = for_device(self._spec_for(gpu.device_arch(index), values), index)
            compiled = self._wrap(spec, resolve.load(spec))
        else:
            compiled = self.for_arch(gpu.device_arch(index), values, True)
        compiled._on_device(index)
        return compiled

    def device_for(self, args: tuple[Any, ...], values: Values) -> int:
        found = [(at, tensor) for at, arg in enumerate(args) for tensor in tensors_in(arg, attributes=True)]
        indices = [index for _, tensor in found if (index := gpu.index_of(tensor)) is not None]
        # A build would name a field better, but there may be no GPU to build for.
        misplaced = [
            (at, each) for at, each in found if gpu.index_of(each) is None and (each is args[at] or not indices)
        ]
        if misplaced:
            names = parameter_names(self._spec_for("90", values), len(args))
            device_of([Passed(names[at], tensor, False) for at, tensor in misplaced])
        return gpu.device_index(indices[0] if indices else None)


class WithOwnLauncher(Variants):
    def _wrap(self, spec: Spec, found: Resolved) -> tvm_ffi.Module | None:
        return found.module

    def _for_device(self, device: Device, values: Values) -> tvm_ffi.Module:
        index = gpu.device_index("cuda" if device in gpu.EMULATED else device)  # its launcher calls the driver itself
        module = self.for_arch(gpu.device_arch(index), values, True)
        if module.implements_function("jit_kernel_prepare"):
            try:
                module.jit_kernel_prepare(index)
            except RuntimeError as error:
                raise driver_refusal(self._name, index, error) from None
        return module

    def device_for(self, args: tuple[torch.Tensor, ...], values: Values) -> int:
        raise TypeError("it has a launcher of its own, so call its functions on `load(...)`")
