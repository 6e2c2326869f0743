"""One launch: its parameters, the memory that it may touch, and its batches of blocks."""

import ctypes
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ...torch_bridge import native
from ...torch_bridge.gpu import Passed, Shape
from .code import Code
from .faults import NotEmulated
from .frames import Frame
from .global_races import GlobalRaces
from .library import Library
from .origins import Source, key_of
from .races import Clock
from .regions import RESERVED_SYMBOL, Region, SharedLayout

SM_COUNT = 132  # an H100's

_MOST_THREADS, _MOST_BYTES = 1 << 15, 128 << 20  # of a batch
# An H100's limits.
_SHARED_PER_BLOCK, _SHARED_PER_SM, _REGISTERS_PER_SM = 227 << 10, 228 << 10, 65536


def blocks_per_sm(library: Library, symbol: str, threads: int, dynamic_bytes: int) -> int:
    used, warps = library.resources.get(symbol, {}), -(-threads // 32)
    shared = -(-(used.get("shared_bytes", 0) + dynamic_bytes) // 128) * 128
    warps_that_fit = _REGISTERS_PER_SM // 4 // (-(-used.get("registers", 1) // 8) * 256) * 4
    return min(32, 64 // warps, warps_that_fit // warps, _SHARED_PER_SM // (shared + 1024))


def _region(passed: Passed) -> Region:
    if (tensor := passed.tensor) is None:
        return Region(passed.name, 0, 0)
    span, expected, has_gaps = native.byte_span(tensor) if tensor.numel() else 0, 1, False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        has_gaps |= size > 1 and stride > expected
        expected += (size - 1) * stride
    layout = (tensor.shape, tensor.stride()) if has_gaps and span else None
    return Region(passed.name, tensor.data_ptr(), span, tensor.itemsize, layout)


def _granule(codes: Sequence[Code]) -> int:
    """The smallest access that may be to shared memory."""
    opcodes = {
        each.opcode for code in codes for each in code.instructions if each.base in ("ld", "st", "atom", "red", "wmma")
    }
    narrow = (
        re.search(r"\.[bsuf]f?(8|16)$", each)
        for each in opcodes
        if not re.search(r"\.(global|param|local|const)", each)
    )
    return min((int(found[1]) // 8 for found in narrow if found), default=4)


class EmulatedLaunch:
    shared_bytes: int
    workspace: int  # the address of a cooperative launch's barrier, or 0

    def __init__(
        self,
        library: Library,
        name: str,
        symbol: str,
        shape: Shape,
        arguments: int,
        passed: Sequence[Passed],
        races: bool,
    ) -> None:
        """`arguments` is the address of an array with the address of each parameter's bytes."""
        self.name, self.grid, self.block, self.shared_bytes = name, shape.grid, shape.block, shape.shared_bytes
        self.library = library
        self.code, self.checks_races, self._is_cooperative = library.code(symbol), races, shape.is_cooperative
        self._codes, shared = library.reached_from(symbol)
        self._check(shape, sum(each.size for each in shared))
        has_reserved = any(RESERVED_SYMBOL in code.symbols for code in self._codes)
        self.shared_layout = SharedLayout(shared, shape.shared_bytes, has_reserved)
        self.clock, self.global_races = Clock(), GlobalRaces()
        self.granule = _granule(self._codes) if self.shared_layout.parts else 4
        self.regions = tensors = list(map(_region, passed))
        self._addresses, self._pointers = {}, dict[Source, list[Region]]()
        self.parameter_bytes: dict[str, bytes] = {}
        for index, parameter in enumerate(self.code.function.parameters):
            data = ctypes.string_at(ctypes.c_void_p.from_address(arguments + 8 * index).value or 0, parameter.size)
            region = Region.allocated(f"parameter {index + 1}", parameter.size)
            region.bytes[: parameter.size] = np.frombuffer(data, np.uint8)
            self.regions, self._addresses[parameter] = [*self.regions, region], region.start
            self.parameter_bytes[key := key_of(parameter)] = data
            for offset, word in enumerate(np.frombuffer(data, np.uint64, parameter.size // 8).tolist()):
                if found := _pointed_to(word, (index, 8 * offset), passed, tensors):
                    self._pointers[key, 8 * offset] = found
        self.workspace = 0
        if shape.is_cooperative:
            self.regions.append(Region.allocated("the grid's barrier", 256))
            self.workspace = self.regions[-1].start

    def _check(self, shape: Shape, static_bytes: int) -> None:
        """Refuses what a driver would."""
        function, threads = self.code.function, math.prod(shape.block)
        if math.prod(shape.cluster) > 1 or "cluster" in function.directives.replace(".maxclusterrank", ""):
            raise NotEmulated(f"{self.name}: thread block clusters are not implemented by the emulator")
        for kind, sizes in re.findall(r"\.(maxntid|reqntid)\s+([\d,\s]+)", function.directives):
            limit = math.prod(map(int, sizes.split(",")))
            if threads > limit or (kind == "reqntid" and threads != limit):
                raise RuntimeError(
                    f"launching {self.name} failed: its launch bounds allow {limit} threads, got {threads}"
                )
        if static_bytes + shape.shared_bytes > _SHARED_PER_BLOCK:
            raise RuntimeError(
                f"launching {self.name} with {shape.shared_bytes} bytes of dynamic shared memory failed: "
                f"a block may have {_SHARED_PER_BLOCK} in all"
            )
        if not (per_sm := blocks_per_sm(self.library, function.name, threads, shape.shared_bytes)):
            raise RuntimeError(f"launching {self.name} failed: {threads} threads need more registers than an SM has")
        self._resident_blocks = per_sm * SM_COUNT
        if shape.is_cooperative and (blocks := math.prod(shape.grid)) > per_sm * SM_COUNT:
            raise ValueError(
                f"a cooperative launch of this kernel takes at most {per_sm * SM_COUNT} blocks "
                f"({per_sm} on each of {SM_COUNT} SMs), got {blocks}"
            )

    def batches(self) -> Iterator[tuple[int, int]]:
        """Gives the first block and the number of blocks of each."""
        blocks, threads = math.prod(self.grid), math.prod(self.block)
        of_thread = sum(code.register_bytes + code.local_bytes for code in self._codes) + 128
        of_block = threads * of_thread + self.shared_layout.size * (1 + 24 // self.granule * self.checks_races)
        batch = max(1, min(_MOST_THREADS // threads, _MOST_BYTES // of_block))
        if self._is_cooperative or any(code.may_wait_for_blocks for code in self._codes):
            batch = max(batch, self._resident_blocks)
        return ((first, min(batch, blocks - first)) for first in range(0, blocks, batch))

    def first_frame(self) -> Frame:
        return Frame(self.library, self.shared_layout, self.code, self._addresses, self._pointers)


def _pointed_to(word: int, place: tuple[int, int], passed: Sequence[Passed], regions: Sequence[Region]) -> list[Region]:
    """A built-in launcher does not say where it puts its pointers, so those are known by their values."""
    if any(each.place for each in passed):
        return [region for each, region in zip(passed, regions, strict=True) if each.place == place]
    starting = [each for each in regions if word and each.start == word]
    return starting or [each for each in regions if each.start < word < each.end]
