"""Which loaded library a kernel runs from. A library's kernels share its `__device__` and `__constant__` variables."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch

from ...loader import host_runtime, resolve
from ...loader.resolve import Resolved
from ...once import cache_once
from ...specs.interface import Interface
from ...specs.spec import Spec
from ...torch_bridge import gpu
from ..template import for_device, load_cubin


def new_token() -> str:
    """Stands for one declaration and its pickled copies."""
    return os.urandom(12).hex()


@dataclass(frozen=True)
class _Build:
    """Equal to any other with the same payload."""

    sha256: str
    found: Resolved = field(compare=False)


@cache_once
def _loaded(name: str, build: _Build, device: int, _token: str | None) -> int:
    return load_cubin(name, build.found, device)


def _library(name: str, found: Resolved, device: int, token: str | None) -> int:
    return _loaded(name, _Build(found.manifest.sha256, found), device, token)


def place_alone(token: str, spec: Spec, found: Resolved, interface: Interface, device: int) -> tuple[int, str]:
    """Declarations with the same code share a library, unless it has variables."""
    library = _library(spec.markers[0], found, device, token if interface.state else None)
    return library, interface.entries[str(spec.entry)].symbol


def whole_spec(spec: Spec, instances: list[str]) -> Spec:
    """A module's variables, with its plain kernels and these instances of its templates."""
    return replace(spec, entry=None, group=tuple(sorted(set(instances))))


@dataclass
class _Whole:
    library: int
    interface: Interface
    handed_out: set[str] = field(default_factory=set)  # by `symbol`
    outsiders: dict[str, str] = field(default_factory=dict)  # by variable, an entry with a copy of its own


class SharedVariables:
    """Those of a `Module`. On each device they live in one library, which is built when the first of them is needed."""

    def __init__(self, token: str, spec_for: Callable[[str], Spec], instances: Callable[[], list[str]]) -> None:
        self._token, self._spec_for, self._instances = token, spec_for, instances
        self._wishes: dict[int, list[str]] = {}
        self._whole = cache_once(self._load_whole)

    def _load_whole(self, device: int) -> _Whole:
        spec = whole_spec(self._spec_for(gpu.device_arch(device)), self._instances() + self._wishes.get(device, []))
        found = resolve.load(for_device(spec, device), or_compatible=True)
        assert found.manifest.interface
        library = _library(spec.markers[0], found, device, self._token)
        return _Whole(library, Interface.from_json(found.manifest.interface))

    def place(self, spec: Spec, found: Resolved, interface: Interface, device: int) -> tuple[int, str]:
        if not interface.state:
            return place_alone(self._token, spec, found, interface, device)
        [(label, entry)] = interface.entries.items()
        if not entry.is_plain:
            self._wishes.setdefault(device, []).append(label)
        whole = self._whole(device)
        for other, known in whole.interface.entries.items():
            if other == label or known.symbol == entry.symbol:
                return whole.library, known.symbol
        for name, is_written in interface.state.items():
            is_in_use = name in whole.interface.state or whole.outsiders.get(name, label) != label
            if name in whole.handed_out or (is_written and is_in_use):
                raise _cannot_share(name, label)
        whole.outsiders.update(dict.fromkeys(interface.state, label))
        return place_alone(self._token, spec, found, interface, device)

    def tensor(self, name: str, device: int) -> torch.Tensor:
        whole = self._whole(device)
        if not (variable := whole.interface.variables.get(name)):
            known = ", ".join(whole.interface.variables) or "none"
            raise ValueError(f"there is no __device__ or __constant__ variable {name} that can change; it has {known}")
        if outsider := whole.outsiders.get(name):
            raise _cannot_share(name, outsider)
        whole.handed_out.add(name)
        dtype = getattr(torch, variable.dtype)
        if device in gpu.EMULATED:
            return gpu.emulator().variable(whole.library, variable.symbol).view(dtype).view(variable.shape)
        address = host_runtime.load().address_of(whole.library, device, variable.symbol.encode())
        size = torch.Size(variable.shape).numel() * dtype.itemsize
        memory = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        with torch.inference_mode(False):
            raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory), device=torch.device("cuda", device))
            return raw.view(dtype).view(variable.shape)


def _cannot_share(variable: str, label: str) -> ValueError:
    return ValueError(
        f"{label} cannot share {variable}, since the module's variables were loaded without it; name each instance of "
        'a template that uses one, as in module.kernel("k<float>"), before the first launch or call of symbol()'
    )
