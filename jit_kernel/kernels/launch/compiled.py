"""One entry point of a user's, compiled for one architecture."""

import functools
import math
import sys
import typing
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch.autograd.graph import increment_version

from ...arch import arch_number
from ...cache import format2
from ...loader import host_runtime, resolve
from ...loader.resolve import Resolved
from ...once import cache_once
from ...specs.interface import DLPACK_TYPES, EntryPoint, Interface, Kind, Parameter
from ...specs.spec import Spec
from ...torch_bridge import gpu, native, torch_internals
from ..autotune.journal import tensors_in
from ..template import for_device
from .arguments import Arguments, device_of, has_union
from .launchable import SYNC_WITHOUT_COOPERATION, Launchable, errors_named, refuse_tracing
from .shape import CooperativeLaunch, Dims, Launch, checked_shape
from .wrappers import Strided, TensorMap

# Loads a build on a device. Gives the library's handle, and the entry point's symbol in it.
Place = Callable[[Spec, Resolved, Interface, int], tuple[int, str]]


class _Native(NamedTuple):
    handle: int
    accept: Callable[..., None]
    occupancy: Callable[[int, int], int]


def _for_native(parameter: Parameter) -> dict[str, Any]:
    (code, bits), (other_code, other_bits), *_ = *map(DLPACK_TYPES.__getitem__, parameter.dtypes), (0, 0), (0, 0)
    return parameter._asdict() | {
        "kind": typing.get_args(Kind).index("opaque" if has_union(parameter) else parameter.kind),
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
    is_checked = len(args) == 1 and isinstance(args[0], Arguments)
    checked = args[0] if is_checked else Arguments(entry.parameters, args, lambda index, fault: None)
    gpu.emulator().launch(library, name, symbol, gpu.Shape(*shape), arguments, checked.tensors + checked.nulls)


@cache_once
def _native(name: str, library: int, entry: EntryPoint, device: int, arch: str) -> _Native:
    parameters, offset = [], 0
    for parameter in entry.parameters:
        parameters.append(_for_native(parameter._replace(offset=offset)))
        offset += -(-parameter.size // 16) * 16
    settings = {
        "library": library,
        "symbol": entry.symbol.encode(),
        "device": device,
        "emulate": functools.partial(_emulate, name, entry),
        "arch": arch_number(arch),
        "launch_type": Launch,
        "cooperative_type": CooperativeLaunch,
        "strided_type": Strided,
        "tensor_map_type": TensorMap,
        "parameters": tuple(parameters),
        "bytes": offset,
        "syncs_grid": entry.syncs_grid,
    }
    kernel = _Native(*host_runtime.load().new_user_kernel(settings))
    if device in gpu.EMULATED:
        return kernel._replace(occupancy=functools.partial(gpu.emulator().occupancy, library, entry.symbol))
    return kernel


def parameter_names(spec: Spec, count: int) -> list[str]:
    """From the source, for a kernel whose build does not have them."""
    from ...cuda_source import sources

    return sources.parameter_names(spec, count)


def _interface(spec: Spec, found: Resolved) -> Interface:
    if found.manifest.interface:
        return Interface.from_json(found.manifest.interface)
    entry = format2.entry_point(found.binary)
    names = parameter_names(spec, len(entry.parameters))
    named = tuple(each._replace(name=name) for each, name in zip(entry.parameters, names, strict=True))
    return Interface({str(spec.entry): entry._replace(parameters=named)}, {}, {"any": True})


class CompiledKernel(Launchable):
    """What `load` gives for a kernel with no `cpp_files`. Launch it as `compiled[grid, block](...)`."""

    def __init__(self, name: str, spec: Spec, found: Resolved, place: Place) -> None:
        super().__init__()
        self.name, self._spec, self._found, self._place = name, spec, found, place
        self._arch, self._interface = str(found.manifest.arch), _interface(spec, found)
        [self._entry] = self._interface.entries.values()
        self._on_device = cache_once(self._load_on)

    def __repr__(self) -> str:
        return f"CompiledKernel({self._spec.title!r})"

    @property
    def cubin(self) -> bytes:
        return self._found.binary

    @functools.cached_property
    def ptx(self) -> str:
        return self._found.ptx or resolve.load(replace(self._spec, needs_ptx=True)).ptx

    @property
    def registers(self) -> int:
        """Of each thread."""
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
        """How many such blocks one SM of the current GPU holds, with that much dynamic shared memory each."""
        with errors_named(self.name):
            shape = checked_shape(Launch(1, block, shared_bytes), self._arch)
        return self._on_device(gpu.device_index()).occupancy(math.prod(shape.block), shape.shared_bytes)  # type: ignore[arg-type]

    def _load_on(self, device: int) -> _Native:
        if (spec := for_device(self._spec, device)) != self._spec:
            return CompiledKernel(self.name, spec, resolve.load(spec), self._place)._on_device(device)
        library, symbol = self._place(self._spec, self._found, self._interface, device)
        return _native(self.name, library, self._entry._replace(symbol=symbol), device, self._arch)

    def _check_and_launch(self, shape: Any, args: tuple[Any, ...], caller: Launchable) -> int:
        """Returns the native kernel's handle. A `Kernel` only warns of what an earlier release let pass."""
        refuse_tracing(self.name)
        native.refuse_gradients(self.name, given := list(tensors_in(args, attributes=True)))
        native.refuse_tangents(self.name, given)
        excuse = None if self._spec.is_module else caller._excuse
        with errors_named(self.name):
            shape = checked_shape(shape, self._arch)
            if self._entry.syncs_grid and not shape.cooperative:
                fault = "it calls grid.sync(), which needs jk.Launch(..., cooperative=True)"
                if not excuse:
                    raise ValueError(fault)
                excuse(SYNC_WITHOUT_COOPERATION, RuntimeError(fault))
            arguments = Arguments(self._entry.parameters, args, excuse)
            kernel = self._on_device(device := gpu.device_index(device_of(arguments.tensors)))
            values = arguments.values(None if device in gpu.EMULATED else host_runtime.load().tensor_map)
            torch_internals.announce_writes(written := [each.tensor for each in arguments.tensors if each.is_written])
            increment_version(written)
            kernel.accept(shape, *values, arguments)
        return kernel.handle

    def _launch_in_python(self, shape: Any, /, *args: Any) -> None:
        self._remember(self._check_and_launch(shape, args, self), {})
