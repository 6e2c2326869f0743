"""Switches the emulator on."""

import contextlib
from collections.abc import Iterator

from ..loader import host_runtime
from ..packages import installed
from ..torch_bridge import gpu
from .emulator.device import Device


@contextlib.contextmanager
def emulating(device: Device) -> Iterator[None]:
    host_runtime.load()
    installed.emulate_all()
    with gpu.emulated_by(device):
        yield


def emulate(*, races: bool = True) -> contextlib.AbstractContextManager[None]:
    """Runs kernels on CPU tensors inside this block, and in every thread: your own, and the built-in ones.

    A bad access, a failed assertion or a barrier that cannot complete raises `KernelFault`.

    Args:
        races: Also raise it for a race in shared or global memory, and for the use of a value that nothing wrote.

    Example:
        >>> with testing.emulate():
        ...     kernel[1, 4](torch.ones(4))
    """
    if not isinstance(races, bool):
        raise TypeError(f"races must be True or False, got {races!r}")
    return emulating(Device(races=races))
