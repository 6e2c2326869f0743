"""For testing and timing kernels: `emulate()`, the pytest fixture `kernel_device`, `KernelFault` and `bench`."""

from typing import TYPE_CHECKING, Any

from ..once import no_fork
from .emulation import emulate
from .emulator.faults import KernelFault
from .timing import bench

__all__ = ["KernelFault", "bench", "emulate", "kernel_device"]

if TYPE_CHECKING:
    from .fixture import kernel_device
else:

    def __getattr__(name: str) -> Any:
        if name != "kernel_device":  # which alone needs pytest
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with no_fork:
            from .fixture import kernel_device

        return kernel_device
