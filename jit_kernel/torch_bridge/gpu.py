"""The GPUs that torch sees, and the emulated one that `jit_kernel.testing` can add."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from ..arch import arch_number
from ..errors import ToolchainError
from ..once import no_fork
from . import native
from .torch_internals import constant_when_traced

Device = torch.device | str | int | None
Dims = tuple[int, int, int]

# As in include/jit_kernel/host/entry.h. Launchers take the first for an H100, and the second for an H200.
EMULATED = (126, 127)


class Shape(NamedTuple):
    grid: Dims
    block: Dims
    shared_bytes: int
    cluster: Dims
    pdl: bool
    is_cooperative: bool


class Passed(NamedTuple):
    """A tensor among a launch's arguments."""

    name: str
    tensor: torch.Tensor
    is_written: bool = False
    place: tuple[int, int] | None = None  # the parameter and the byte that hold its address, if known


class Emulator(Protocol):
    """An emulator stands in for the driver. CPU tensors are on it."""

    index: int
    arch: str

    def load(self, ptx: str, resources: Mapping[str, Mapping[str, int]]) -> int: ...

    def launch(
        self, library: int, name: str, symbol: str, shape: Shape, arguments: int, passed: Sequence[Passed]
    ) -> None: ...

    def variable(self, library: int, symbol: str) -> torch.Tensor: ...

    def occupancy(self, library: int, symbol: str, threads: int, shared_bytes: int) -> int: ...


_emulators: list[Emulator] = []  # one for each `emulate()` that has not ended
_current: Emulator | None = None
_latest: Emulator | None = None


def _choose_emulator() -> None:
    global _current, _latest
    _latest = _emulators[-1] if _emulators else _latest
    _current = _latest if _emulators else None
    native.set_emulated_device(_current.index if _current else -1)


@contextlib.contextmanager
def emulated_by(device: Emulator) -> Iterator[None]:
    with no_fork:
        _emulators.append(device)
        _choose_emulator()
    try:
        yield
    finally:
        with no_fork:
            _emulators.remove(device)
            _choose_emulator()


def is_emulating() -> bool:
    return _current is not None


def emulator() -> Emulator:
    """A call that began under emulation finishes under it, even if another thread has left `emulate()` since."""
    assert _latest
    return _latest


def available() -> bool:
    """Whether there is a real GPU."""
    return torch.version.hip is None and torch.cuda.is_available()


def index_of(tensor: torch.Tensor) -> int | None:
    """Returns the NVIDIA GPU that a tensor is on, or the emulated one, or None."""
    emulated = _current
    if emulated and tensor.is_cpu:
        return emulated.index
    return tensor.get_device() if tensor.is_cuda and torch.version.hip is None else None


def device_index(device: Device = None) -> int:
    """Returns the index of an NVIDIA device: by default the emulated one if there is one, and else the current one."""
    emulated = _current
    if emulated and (device is None or str(device) == "cpu"):
        return emulated.index
    if _latest and isinstance(device, int) and device in EMULATED:
        return device
    if not available():
        raise ToolchainError(
            f"torch {torch.__version__} sees no NVIDIA GPU; to build without one, name an architecture (arch=90)"
        )
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of the {torch.cuda.device_count()} visible NVIDIA GPUs, got {chosen}")
    return torch.cuda.current_device() if chosen.index is None else chosen.index


def device_arch(device: Device = None) -> str:
    index = device_index(device)
    if _latest and index in EMULATED:
        return _latest.arch
    major, minor = torch.cuda.get_device_capability(index)
    return f"{major}{minor}"


def visible_archs() -> list[str]:
    device_index("cuda")
    return sorted({device_arch(index) for index in range(torch.cuda.device_count())})


@constant_when_traced
def is_arch_support_pdl() -> bool:
    """Says whether the current device has programmatic dependent launch (PDL), as sm_90 and later do.

    Example:
        >>> kernel[jk.Launch(grid, block, pdl=jk.is_arch_support_pdl())](x)
    """
    return available() and arch_number(device_arch("cuda")) >= 90
