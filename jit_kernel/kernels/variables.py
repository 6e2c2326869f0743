"""Decides which loaded library a kernel runs from. The kernels of one library share its variables."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch

from ..compiler.ptx_variables import FUNCTION_ADDRESSES, PtxSymbols
from ..loader import host_runtime, resolve
from ..loader.lookup import Resolved
from ..once import cache_once
from ..specs.spec import EntryName, KernelSpec, Spec
from ..torch_bridge import gpu
from .template import load_cubin, spec_on_device


@dataclass(frozen=True)
class LoadedLibrary:
    handle: int
    device: int
    found: Resolved = field(compare=False)

    def variable(self, symbol: str, size: int) -> torch.Tensor:
        """Returns a tensor over its bytes."""
        if self.device in gpu.EMULATED:
            return gpu.emulator().variable(self.handle, symbol)
        address = host_runtime.load().address_of(self.handle, self.device, symbol.encode())
        memory = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        with torch.inference_mode(False):
            device = torch.device("cuda", self.device)
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory), device=device)

    def variables_written_by(self, entry_symbol: str) -> list[torch.Tensor]:
        symbols = PtxSymbols(self.found.ptx)
        written = (name for name, may_write in symbols.used_by([entry_symbol]).items() if may_write)
        return [self.variable(name, symbols.variables[name].size) for name in written if name != FUNCTION_ADDRESSES]


@dataclass(frozen=True)
class _Payload:
    """Equals any other with the same bytes."""

    sha256: str
    found: Resolved = field(compare=False)


@cache_once
def _load_once(name: str, payload: _Payload, device: int, _token: str | None) -> LoadedLibrary:
    return LoadedLibrary(load_cubin(name, payload.found, device), device, payload.found)


def _load(spec: Spec, found: Resolved, device: int, token: str | None) -> LoadedLibrary:
    return _load_once(spec.markers[0], _Payload(found.manifest.sha256, found), device, token)


class SharedVariables:
    """The variables of one source, with one set of flags, on one device. They live in a single library, their home.

    For a `Module` that is a build of all its plain kernels and named instances, made when a variable is first needed.
    For a `Kernel` it is the first build that uses one.
    """

    def __init__(self, spec: Spec, device: int, token: str, instances: Callable[[], Iterable[EntryName]]) -> None:
        self._spec, self._device, self._token, self._instances = spec, device, token, instances
        self._pending_instances: list[EntryName] = []
        self._first_builds: list[Resolved] = []
        self._home = cache_once(self._load_home)
        self._handed_out: set[str] = set()  # by `symbol`
        self._copies: dict[str, dict[str, bool]] = {}  # by variable: the entries with a copy, and whether they write it

    def _load_home(self) -> LoadedLibrary:
        if self._first_builds:
            return _load(self._spec, self._first_builds[0], self._device, self._token)
        whole = self._spec.with_variables([*self._instances(), *self._pending_instances])
        found = resolve.load(spec_on_device(replace(whole, lineinfo=False), self._device), or_compatible=True)
        return _load(whole, found, self._device, self._token)

    def place(self, spec: KernelSpec, found: Resolved) -> tuple[LoadedLibrary, str]:
        """Loads a kernel's build, or finds the kernel in the variables' home. Returns that and the kernel's symbol."""
        state, [entry] = found.interface.state, found.interface.entries.values()
        if not state:  # declarations with the same code then share a library
            return _load(spec, found, self._device, None), entry.symbol
        if not spec.of_module:
            self._first_builds.append(found)
        elif not entry.is_plain:
            self._pending_instances.append(spec.entry)
        home, label = self._home(), spec.entry.label
        at_home = home.found.interface
        for other, known in at_home.entries.items():
            if known.symbol == entry.symbol or other == (spec.entry.expression if entry.is_plain else label):
                return home, known.symbol
        # A copy is as good as the variable itself for as long as nothing can write either.
        for name, may_write in state.items():
            others = [writes for user, writes in self._copies.get(name, {}).items() if user != entry.symbol]
            others += [at_home.state[name]] if name in at_home.state else []
            if name in self._handed_out or (others and (may_write or any(others))):
                raise _cannot_share(name, label)
        for name, may_write in state.items():
            self._copies.setdefault(name, {})[entry.symbol] = may_write
        return _load(spec, found, self._device, self._token), entry.symbol

    def tensor(self, name: str) -> torch.Tensor:
        home = self._home()
        variables = home.found.interface.variables
        if name not in variables:
            known = ", ".join(variables) or "none"
            raise ValueError(f"there is no __device__ or __constant__ variable {name} that can change; it has {known}")
        if name in self._copies:
            raise _cannot_share(name, "a kernel that has run")
        self._handed_out.add(name)
        symbol, dtype_name, shape = variables[name]
        dtype = getattr(torch, dtype_name)
        return home.variable(symbol, torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)


def _cannot_share(variable: str, user: str) -> ValueError:
    return ValueError(
        f"{user} cannot share {variable}, since the module's variables were loaded without it; name each instance of "
        'a template that uses one, as in module.kernel("k<float>"), before the first launch or call of symbol()'
    )
