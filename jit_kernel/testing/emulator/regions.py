"""The pieces of memory that a launch may touch: tensors, variables, and the layout of shared memory."""

import bisect
import ctypes
import functools
import gc
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ...torch_bridge import torch_internals
from .floats import Array
from .operands import Variable

# Generic addresses. Those below are the process's own.
SHARED_WINDOW, LOCAL_WINDOW = 1 << 60, 2 << 60

WIDEST = 32  # bytes in one access
# Cooperative groups keep the state of tiles of several warps in the first KiB of shared memory, which CUDA reserves.
RESERVED_SYMBOL, RESERVED_OFFSET, RESERVED_BYTES = "%reserved_smem_offset_1", 64, 1024
_GAP = 128  # between shared variables, so that an overrun lands in none


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Region:
    """A tensor or a variable in the process's memory."""

    def __init__(
        self,
        name: str,
        start: int,
        size: int,
        itemsize: int = 1,
        layout: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> None:
        """`layout` has the shape and strides of a tensor with gaps between its elements."""
        self.name, self.start, self.end, self.itemsize, self._layout = name, start, start + size, itemsize, layout
        self.base = start - start % WIDEST
        self.owner: object = None  # keeps the memory alive, where the launch's arguments do not

    @classmethod
    def allocated(cls, name: str, size: int, alignment: int = 256) -> "Region":
        owner = np.zeros(size + 2 * max(alignment, WIDEST), np.uint8)
        region = cls(name, round_up(owner.ctypes.data, max(alignment, WIDEST)), size)
        region.bytes = owner[region.start - owner.ctypes.data :][: round_up(size, WIDEST)]
        return region

    @functools.cached_property
    def bytes(self) -> Array:
        """From `base` on. What it has beyond the region is never touched."""
        size = round_up(self.end - self.base, WIDEST)
        return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(self.base)), np.uint8)

    @functools.cached_property
    def _is_element(self) -> Array:
        assert self._layout
        marks = np.zeros((self.end - self.start) // self.itemsize, bool)
        shape, strides = zip(
            *((size, stride) for size, stride in zip(*self._layout, strict=True) if stride), strict=True
        )
        np.lib.stride_tricks.as_strided(marks, shape, strides)[...] = True
        return marks

    def holds(self, addresses: Array, size: int) -> Array:
        inside = (addresses >= self.start) & (addresses <= self.end - size)
        if self._layout:
            offsets = np.where(inside, addresses - self.start, 0)
            for byte in {*range(0, size, self.itemsize), size - 1} if inside.any() else ():
                inside &= self._is_element[(offsets + byte) // self.itemsize]
        return inside

    def holds_part(self, addresses: Array, size: int) -> Array:
        """Says for each access whether it covers one of the elements, if those are smaller than it."""
        step = min(self.itemsize, size)
        return np.any([self.holds(addresses + offset, step) for offset in range(0, size, step)], axis=0)

    def overlaps(self, other: "Region") -> bool:
        return self.start < other.end and other.start < self.end

    def holds_all(self, addresses: Array, lowest: int, highest: int, size: int) -> bool:
        is_within = self.start <= lowest and highest + size <= self.end
        return is_within and (not self._layout or bool(self.holds(addresses, size).all()))

    def describe(self, address: int) -> str:
        if not self.start:
            return f"at offset {address} of {self.name}, which is null: None, or an empty tensor"
        offset, size = address - self.start, self.end - self.start
        where = f"at byte offset {offset} of {self.name}, whose size is {size} bytes"
        if self._layout and 0 <= offset < size:
            return f"{where}; that is between its elements, which have strides {tuple(self._layout[1])}"
        return where + (f" (element {offset // self.itemsize} of {size // self.itemsize})" if self.itemsize > 1 else "")


def live_tensors_at(addresses: Array) -> list[Region]:
    """Finds the memory of tensors that a kernel was not given, but reaches through a table of pointers."""
    wanted, found = np.unique(addresses).tolist(), dict[int, Region]()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor or type(each) is torch.nn.Parameter]
    for each in filter(torch_internals.has_host_memory, tensors):
        start, size = each.untyped_storage().data_ptr(), each.untyped_storage().nbytes()
        if bisect.bisect_left(wanted, start) != bisect.bisect_left(wanted, start + size):
            found[start] = Region("a tensor that it reaches through a pointer", start, size, each.itemsize)
            found[start].owner = each
    return list(found.values())


class SharedLayout:
    """Of one block's shared memory."""

    def __init__(self, variables: Iterable[Variable], dynamic_bytes: int, has_reserved: bool) -> None:
        self.offsets: dict[Variable, int] = {}
        self.parts: list[tuple[str, int, int]] = []  # a name, a start and an end
        at, self.static_bytes, self.has_reserved = RESERVED_BYTES, 0, has_reserved
        if has_reserved:
            self.parts.append(("the shared memory that CUDA reserves", RESERVED_OFFSET, at - _GAP))
        for each in sorted(variables, key=lambda each: not each.size):
            self.offsets[each] = at = round_up(at, max(each.alignment, 1024 if not each.size else 16))
            if each.size:
                self.parts.append((_source_name(each.name), at, at + each.size))
                at, self.static_bytes = at + each.size + _GAP, self.static_bytes + each.size
        if any(not each.size for each in self.offsets):
            self.parts.append(("dynamic shared memory", at, at + dynamic_bytes))
        self.size = round_up(at + dynamic_bytes + 1, WIDEST) if self.parts else WIDEST
        self.ends = np.zeros(self.size, np.int32)  # of the part that each byte is in
        for _, start, end in self.parts:
            self.ends[start:end] = end

    def describe(self, offset: int) -> str:
        if not self.parts:
            return "in shared memory, of which this kernel has none"
        offset -= (offset >> 31) << 32
        name, start, end = min(self.parts, key=lambda part: max(part[1] - offset, offset - part[2] + 1))
        return f"at byte offset {offset - start} of {name}, whose size is {end - start} bytes"


def _source_name(symbol: str) -> str:
    """A function's variable has a mangled name that ends in its length and its own name."""
    ends = (symbol[at:] for at in range(2, len(symbol)) if symbol[:at].endswith(f"E{len(symbol) - at}"))
    return f"the shared variable {next(ends, symbol)}"
