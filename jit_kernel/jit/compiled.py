"""One variant of a user's kernel, compiled for one architecture."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from ..arch import arch_number
from ..once import cache_once
from ..runtime import gpu, native, torch_internals
from . import arguments, host_runtime
from .build.cubin import Cubin
from .build.spec import Spec
from .resolve import Resolved
from .template import load_cubin


@contextlib.contextmanager
def errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def refuse_tracing(name: str) -> None:
    if torch_internals.is_traced():
        raise RuntimeError(
            f"{name}: a tracer, a dispatch mode or a torch.func transform is on, and would not see this launch; "
            "launch it from a function under @jk.register_custom_op"
        )


@functools.lru_cache(256)
def parameter_names(spec: Spec, count: int) -> list[str]:
    files = [file.read_text(errors="replace") for file in spec.device_files if file.is_file()]
    return arguments.parameter_names(spec.entry or "", [*spec.device_sources, *files], count)


class Launchable:
    """What is launched as `kernel[shape](*args, **variant)`. Launches that are like an earlier one stay native."""

    def __init__(self) -> None:
        self._launch: Callable[..., None] = self._launch_in_python
        self._add: Callable[..., None] | None = None
        self._added: set[tuple[Any, ...]] = set()

    def __getitem__(self, shape: Any) -> Callable[..., None]:
        if is_dynamo_compiling():  # a graph break; `register_custom_op` avoids it
            return torch.compiler.disable(functools.partial(self._launch_in_python, shape))
        return functools.partial(self._launch, shape)

    def _launch_in_python(self, shape: Any, /, *args: Any) -> Any:
        raise NotImplementedError

    def _remember(self, handle: int, variant: dict[str, Any]) -> None:
        """Native code compares keywords in their order, and values only with those of their own type."""
        names, values = tuple(variant), tuple(variant.values())
        if (known := (handle, names, values, *map(type, values))) not in self._added:
            if not self._add:
                self._launch, self._add = host_runtime.load().new_user_variants(self._launch_in_python)
            self._add(handle, names, values)
            self._added.add(known)


class CompiledKernel(Launchable):
    """What `Kernel.load` gives for a kernel with no `cpp_files`. Launch it as `compiled[grid, block](...)`."""

    def __init__(self, spec: Spec, found: Resolved) -> None:
        super().__init__()
        self._spec, self._name, self._binary, self._arch = spec, spec.markers[0], found.binary, str(found.manifest.arch)
        self._parameters = Cubin(found.binary).parameters()
        self._on_device = cache_once(self._load_on)

    def __repr__(self) -> str:
        return f"CompiledKernel({self._spec.title!r})"

    def _load_on(self, device: int) -> tuple[int, Callable[..., None]]:
        """The native kernel's handle, and its function that launches a checked call."""
        settings = {
            "library": load_cubin(self._name, self._binary, device),
            "symbol": Cubin(self._binary).entry_symbol(),
            "device": device,
            "device_type": gpu.DLPACK_DEVICE_TYPE,
            "arch": arch_number(self._arch),
            "launch_type": arguments.Launch,
            "parameters": tuple(parameter._asdict() for parameter in self._parameters),
        }
        return host_runtime.load().new_user_kernel(settings)

    def _check_and_launch(self, shape: Any, args: tuple[Any, ...]) -> int:
        """Returns the native kernel's handle."""
        refuse_tracing(self._name)
        native.refuse_gradients(self._name, args)
        native.refuse_tangents(self._name, args)
        names = parameter_names(self._spec, len(self._parameters))
        with errors_named(self._name):
            shape = arguments.checked_shape(shape, self._arch)
            values = arguments.checked_arguments(names, self._parameters, args)
            device = gpu.device_index(arguments.device_of(names, values))
        handle, accept = self._on_device(device)
        torch_internals.announce_writes(written := arguments.written(self._parameters, values))
        accept(shape, *values)
        increment_version(written)
        return handle

    def _launch_in_python(self, shape: Any, /, *args: Any) -> None:
        self._remember(self._check_and_launch(shape, args), {})
