"""One entry point of a user's, compiled for one architecture."""

import functools
import math
import sys
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.autograd.graph import increment_version

from ...arch import arch_number
from ...cache.key import fingerprint
from ...errors import CacheError
from ...loader import host_runtime, resolve
from ...loader.lookup import Resolved
from ...once import cache_once
from ...specs.dtypes import DTYPES
from ...specs.interface import EntryPoint, Parameter, ParameterKind
from ...specs.spec import KernelSpec
from ...torch_bridge import gpu, native, torch_internals
from ...torch_bridge.walk import items_and_attributes_of, tensors_in
from ..source import DeviceSource, parameter_names
from ..template import spec_on_device
from ..variables import LoadedLibrary
from .arguments import LaunchArguments, device_of, has_union
from .launchable import Launchable, errors_named, refuse_tracing
from .shape import Dims, Launch, checked_shape
from .wrappers import Strided, TensorMap


class _NativeKernel(NamedTuple):
    handle: int
    accept: Callable[..., None]
    occupancy: Callable[[int, int], int]
    library: LoadedLibrary
    symbol: str


def _for_native(parameter: Parameter) -> dict[str, Any]:
    numbers = [(DTYPES[name].code, DTYPES[name].bits) for name in parameter.dtypes]
    (code, bits), (other_code, other_bits) = [*numbers, (0, 0), (0, 0)][:2]
    return parameter._asdict() | {
        "kind": typing.get_args(ParameterKind).index("opaque" if has_union(parameter) else parameter.kind),
        "code": code,
        "bits": bits,
        "other_code": other_code,
        "other_bits": other_bits,
        "is_dim3": parameter.spelling == "dim3",
        "name": sys.intern(parameter.name),
        "fields": tuple(map(_for_native, parameter.fields)),
    }


def _emulate(name: str, entry: EntryPoint, library: int, symbol: str, shape: Any, arguments: int, args: Any) -> None:
    """`args` are the launch's own, or what Python has made of them already."""
    is_checked = len(args) == 1 and isinstance(args[0], LaunchArguments)
    checked = args[0] if is_checked else LaunchArguments(entry.parameters, args)
    gpu.emulator().launch(library, name, symbol, gpu.Shape(*shape), arguments, checked.tensors + checked.nulls)


@cache_once
def _native(name: str, library: LoadedLibrary, entry: EntryPoint, arch: str) -> _NativeKernel:
    parameters, packed = [], b""  # each parameter has its default, or else zeros
    for parameter in entry.parameters:
        parameters.append(_for_native(parameter._replace(offset=len(packed))))
        packed += bytes.fromhex(parameter.default or "").ljust(-(-parameter.size // 16) * 16, b"\0")
    settings = {
        "library": library.handle,
        "symbol": entry.symbol.encode(),
        "device": library.device,
        "emulate": functools.partial(_emulate, name, entry),
        "arch": arch_number(arch),
        "launch_type": Launch,
        "strided_type": Strided,
        "tensor_map_type": TensorMap,
        "parameters": tuple(parameters),
        "given": sum(parameter.default is None for parameter in entry.parameters),
        "bytes": len(packed),
        "defaults": packed,
        "syncs_grid": entry.syncs_grid,
    }
    handle, accept, occupancy = host_runtime.load().new_user_kernel(settings)
    if library.device in gpu.EMULATED:
        occupancy = functools.partial(gpu.emulator().occupancy, library.handle, entry.symbol)
    return _NativeKernel(handle, accept, occupancy, library, entry.symbol)


class CompiledKernel(Launchable):
    """One build of a kernel, as `load` gives it. Launch it as `compiled[grid, block](...)`."""

    def __init__(self, name: str, source: DeviceSource, spec: KernelSpec, found: Resolved) -> None:
        super().__init__(name)
        self._source, self._spec, self._found, self._arch = source, spec, found, str(found.manifest.arch)
        [self._entry] = found.interface.entries.values()
        if not found.manifest.interface:  # cache format 2 lacks the parameters' names
            names = parameter_names(spec, len(self._entry.parameters))
            named = (each._replace(name=name) for each, name in zip(self._entry.parameters, names, strict=True))
            self._entry = self._entry._replace(parameters=tuple(named))
        self._on_device = cache_once(self._load_on)

    def __repr__(self) -> str:
        return f"CompiledKernel({self._spec.title!r})"

    @property
    def cubin(self) -> bytes:
        return self._found.binary

    @property
    def ptx(self) -> str:
        if not self._found.manifest.ptx_bytes:
            raise CacheError(f"an earlier release built {self._spec.title} with no PTX, and it cannot be built here")
        return self._found.ptx

    @property
    def registers(self) -> int:
        """The registers of each thread."""
        return self._resource("registers")

    @property
    def spills(self) -> int:
        """The bytes that each thread stores to local memory for lack of registers."""
        return self._resource("spill_store_bytes")

    @property
    def shared_bytes(self) -> int:
        """The static shared memory of each block."""
        return self._resource("shared_bytes")

    def _resource(self, name: str) -> int:
        return self._found.manifest.resources[self._entry.symbol][name]

    def occupancy(self, block: Dims, shared_bytes: int = 0) -> int:
        """Counts how many such blocks one SM of the current GPU holds, with that much dynamic shared memory each."""
        with errors_named(self.name):
            shape = checked_shape(Launch(1, block, shared_bytes), self._arch)
        return self._on_device(gpu.device_index()).occupancy(math.prod(shape.block), shape.shared_bytes)  # type: ignore[arg-type]

    def _load_on(self, device: int) -> _NativeKernel:
        spec = spec_on_device(self._spec, device)
        found = self._found if spec == self._spec else resolve.load(spec)
        library, symbol = self._source.variables(spec, device).place(spec, found)
        return _native(self.name, library, self._entry._replace(symbol=symbol), self._arch)

    def _check_and_launch(self, shape: Any, args: tuple[Any, ...]) -> int:
        """Returns the native kernel's handle."""
        refuse_tracing(self.name)
        given = tensors_in(args, items_and_attributes_of)
        native.refuse_gradients(self.name, given)
        native.refuse_tangents(self.name, given)
        with errors_named(self.name):
            shape = checked_shape(shape, self._arch)
            if self._entry.syncs_grid and not shape.cooperative:
                raise ValueError("it calls grid.sync(), which needs jk.Launch(..., cooperative=True)")
            arguments = LaunchArguments(self._entry.parameters, args)
            device = gpu.device_index(device_of(arguments.tensors))
            kernel = self._on_device(device)
            values = arguments.values(None if device in gpu.EMULATED else host_runtime.load().tensor_map)
            written = [each.tensor for each in arguments.tensors if each.is_written]
            for watcher in torch_internals.write_watchers():
                watcher.will_launch(f"{self._spec.markers[0]} {self._spec.entry.expression}", self._digest)
                watcher.will_write([*written, *kernel.library.variables_written_by(kernel.symbol)])
            increment_version(written)
            kernel.accept(shape, *values, arguments)
        return kernel.handle

    @functools.cached_property
    def _digest(self) -> str:
        """It changes with the source and the flags, and is the same for all variants."""
        return fingerprint(self._source.spec).key[:32]

    def _launch_in_python(self, shape: Any, /, *args: Any) -> None:
        self._remember(self._check_and_launch(shape, args), {})
