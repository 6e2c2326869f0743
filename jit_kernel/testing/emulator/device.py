"""The emulated device, as jit_kernel/torch_bridge/gpu.py expects one."""

from collections.abc import Mapping, Sequence

import torch

from ...torch_bridge.gpu import EMULATED, Passed, Shape
from .launch import Launch, blocks_per_sm
from .library import Library

# Kernels keep their handles from one `emulate()` to the next.
_libraries: dict[int, Library] = {}


class Device:
    def __init__(self, *, races: bool = True, index: int = EMULATED[0]) -> None:
        self.index, self._races = index, races

    def load(self, ptx: str, resources: Mapping[str, Mapping[str, int]]) -> int:
        library = Library(ptx, resources)
        _libraries[id(library)] = library
        return id(library)

    def launch(
        self, library: int, name: str, symbol: str, shape: Shape, arguments: int, passed: Sequence[Passed]
    ) -> None:
        Launch(_libraries[library], name, symbol, shape, arguments, passed, self._races).run()

    def variable(self, library: int, symbol: str) -> torch.Tensor:
        region = _libraries[library].region(symbol)
        return torch.from_numpy(region.bytes[: region.end - region.start])

    def occupancy(self, library: int, symbol: str, threads: int, shared_bytes: int) -> int:
        return blocks_per_sm(_libraries[library], symbol, threads, shared_bytes)
