"""For testing and timing kernels: `emulate()`, the pytest fixture `kernel_device`, `KernelFault` and `bench`."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..loader import host_runtime
from ..once import no_fork
from ..torch_bridge import gpu
from .emulator.device import Device
from .emulator.faults import KernelFault
from .timing import bench

__all__ = ["KernelFault", "bench", "emulate", "kernel_device"]


@contextlib.contextmanager
def emulating(device: Device) -> Iterator[None]:
    host_runtime.load()
    with gpu.emulated_by(device):
        yield


def emulate(*, races: bool = True) -> contextlib.AbstractContextManager[None]:
    """Inside this block, and in every thread, kernels run on CPU tensors: your own, and the built-in ones.

    A bad access, a failed assertion or a barrier that cannot complete raises `KernelFault`. With `races`, so does a
    race in shared memory, or a read of shared memory that nothing wrote.
    """
    if not isinstance(races, bool):
        raise TypeError(f"races must be True or False, got {races!r}")
    return emulating(Device(races=races))


if TYPE_CHECKING:
    from .fixture import kernel_device
else:

    def __getattr__(name: str) -> Any:
        if name != "kernel_device":  # which alone needs pytest
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with no_fork:
            from .fixture import kernel_device

        return kernel_device
