"""The emulated device, as jit_kernel/torch_bridge/gpu.py expects one."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ...torch_bridge.gpu import EMULATED, Passed, Shape
from .launch import EmulatedLaunch, blocks_per_sm
from .library import Library
from .machine import Machine
from .steps import decode

# Kernels keep their handles from one `emulate()` to the next.
_libraries: dict[int, Library] = {}


class Device:
    def __init__(self, *, races: bool = True, index: int = EMULATED[0], arch: str = "90") -> None:
        self.index, self.arch, self._races = index, arch, races

    def load(self, ptx: str, resources: Mapping[str, Mapping[str, int]]) -> int:
        library = Library(ptx, resources)
        _libraries[id(library)] = library
        return id(library)

    def launch(
        self, library: int, name: str, symbol: str, shape: Shape, arguments: int, passed: Sequence[Passed]
    ) -> None:
        launch = EmulatedLaunch(_libraries[library], name, symbol, shape, arguments, passed, self._races)
        with np.errstate(all="ignore"):
            for first, blocks in launch.batches():
                machine = Machine(launch, first, blocks, functools.partial(decode, launch.library))
                try:
                    machine.run(launch.first_frame())
                finally:
                    vars(machine).clear()  # its parts refer to it, and would wait for the garbage collector

    def variable(self, library: int, symbol: str) -> torch.Tensor:
        region = _libraries[library].region(symbol)
        return torch.from_numpy(region.bytes[: region.end - region.start])

    def occupancy(self, library: int, symbol: str, threads: int, shared_bytes: int) -> int:
        return blocks_per_sm(_libraries[library], symbol, threads, shared_bytes)
