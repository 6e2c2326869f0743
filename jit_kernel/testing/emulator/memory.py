"""Global, shared and local memory, and the check that an access stays inside."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .faults import Fault
from .floats import Array
from .operands import Operand, Variable

if TYPE_CHECKING:
    from .threads import Threads

# Generic addresses. Those below are the process's own.
SHARED_WINDOW, LOCAL_WINDOW = 1 << 60, 2 << 60

_WIDEST = 32  # bytes in one access
_GAP = 128  # between shared variables, so that an overrun lands in none


def _round_up(size: int, step: int) -> int:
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
        self.base = start - start % _WIDEST

    @classmethod
    def allocated(cls, name: str, size: int, alignment: int = 256) -> "Region":
        owner = np.zeros(size + 2 * max(alignment, _WIDEST), np.uint8)
        region = cls(name, _round_up(owner.ctypes.data, max(alignment, _WIDEST)), size)
        region.bytes = owner[region.start - owner.ctypes.data :][: _round_up(size, _WIDEST)]
        return region

    @functools.cached_property
    def bytes(self) -> Array:
        """From `base` on. What it has beyond the region is never touched."""
        size = _round_up(self.end - self.base, _WIDEST)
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


class SharedLayout:
    """Of one block's shared memory."""

    def __init__(self, variables: Iterable[Variable], dynamic_bytes: int) -> None:
        self.offsets: dict[Variable, int] = {}
        self.parts: list[tuple[str, int, int]] = []  # a name, a start and an end
        at, self.static_bytes = 1024, 0
        for each in sorted(variables, key=lambda each: not each.size):
            self.offsets[each] = at = _round_up(at, max(each.alignment, 1024 if not each.size else 16))
            if each.size:
                self.parts.append((_source_name(each.name), at, at + each.size))
                at, self.static_bytes = at + each.size + _GAP, self.static_bytes + each.size
        if any(not each.size for each in self.offsets):
            self.parts.append(("dynamic shared memory", at, at + dynamic_bytes))
        self.size = _round_up(at + dynamic_bytes + 1, _WIDEST) if self.parts else _WIDEST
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


class Access(NamedTuple):
    """What an instruction does to memory, whichever threads run it."""

    space: str  # "" for a generic address
    size: int  # to which the address must be aligned
    verb: str
    base: Operand
    used: int  # the bytes from its start that matter; a compiler may round a vector up


class Piece(NamedTuple):
    """Those of the threads whose addresses lie in one buffer."""

    chosen: Array | None  # None for all
    buffer: Array
    offsets: Array  # one for all only in global memory
    space: str


def _plural(size: int) -> str:
    return f"{size} byte{'s' * (size != 1)}"


class Memory:
    def __init__(self, regions: list[Region], layout: SharedLayout, blocks: int, count: int) -> None:
        self.regions, self.layout = regions, layout
        self.shared = np.full(blocks * layout.size, 0xFF, np.uint8)  # NaN, in every float type
        self._local: Array = np.zeros((count, 0), np.uint8)

    def reserve_local(self, size: int) -> None:
        if size > (held := self._local.shape[1]):
            self._local = np.pad(self._local, ((0, 0), (0, _round_up(max(size, 2 * held), _WIDEST) - held)))

    def locate(self, threads: "Threads", access: Access, addresses: Array) -> list[Piece]:
        """`addresses` are int64. Raises `Fault` unless all of them are good."""
        if access.space == "shared":
            return [self._in_shared(threads, access, addresses & 0xFFFFFFFF, None)]
        if access.space == "local":
            return [self._in_local(threads, access, addresses & 0xFFFFFFFF, None)]
        highest = int(addresses.max())
        if access.space or highest < SHARED_WINDOW // 2:
            return self._in_global(threads, access, addresses, highest)
        pieces = []
        addresses = threads.each(addresses)
        for window, part in threads.by_value(windows := (addresses + (SHARED_WINDOW >> 1)) >> 60):
            chosen = None if len(part.ids) == len(threads.ids) else np.flatnonzero(windows == window)
            own = addresses if chosen is None else addresses[chosen]
            if window in (1, 2):
                pieces.append(
                    (self._in_shared if window == 1 else self._in_local)(part, access, own & 0xFFFFFFFF, chosen)
                )
            else:
                for piece in self._in_global(part, access, own, int(own.max())):
                    inner = chosen if piece.chosen is None else piece.chosen if chosen is None else chosen[piece.chosen]
                    pieces.append(piece._replace(chosen=inner))
        return pieces

    def _in_global(self, threads: "Threads", access: Access, addresses: Array, highest: int) -> list[Piece]:
        regions = threads.frame.regions(access.base) or [*self.regions, *threads.frame.code.library.regions()]
        lowest = int(addresses.min())

        def describe(address: int) -> str:
            nearest = min(regions, key=lambda each: max(each.start - address, address - each.end + 1))
            is_far = max(nearest.start - address, address - nearest.end) > 1 << 32
            if is_far and not threads.frame.regions(access.base):
                return f"at address {address % 2**64:#x}, which is in none of the launch's tensors"
            return nearest.describe(address)

        _require_aligned(threads, access, addresses, describe)
        for region in regions:
            if region.holds_all(addresses, lowest, highest, access.used):
                return [Piece(None, region.bytes, addresses - region.base, "global")]
        pieces, is_left = [], np.ones(len(addresses), bool)
        for region in regions:
            if (chosen := np.flatnonzero(is_left & region.holds(addresses, access.used))).size:
                pieces.append(Piece(chosen, region.bytes, addresses[chosen] - region.base, "global"))
                is_left[chosen] = False
        _refuse(threads, access, addresses, is_left, describe)
        return pieces

    def _in_shared(self, threads: "Threads", access: Access, offsets: Array, chosen: Array | None) -> Piece:
        layout = self.layout
        _require_aligned(threads, access, offsets, layout.describe)
        if int(offsets.max()) + access.used > layout.ends[min(int(offsets.min()), layout.size - 1)]:
            is_outside = offsets + access.used > layout.ends[np.minimum(offsets, layout.size - 1)]
            _refuse(threads, access, offsets, is_outside, layout.describe)
        return Piece(chosen, self.shared, offsets + threads.of(threads.machine.shared_start), "shared")

    def _in_local(self, threads: "Threads", access: Access, offsets: Array, chosen: Array | None) -> Piece:
        size = threads.frame.local_end

        def describe(offset: int) -> str:
            return f"at byte offset {offset - (offset >> 31 << 32)} of its local memory, whose size is {size} bytes"

        _require_aligned(threads, access, offsets, describe)
        _refuse(threads, access, offsets, offsets + access.used > size, describe)
        return Piece(chosen, self._local.reshape(-1), offsets + threads.ids * self._local.shape[1], "local")


def _refuse(
    threads: "Threads", access: Access, addresses: Array, is_bad: Array, describe: Callable[[int], str]
) -> None:
    if is_bad.any():
        where = describe(int(addresses[first := int(is_bad.argmax())]))
        raise Fault(threads.ids[first], f"out of bounds: it {access.verb} {_plural(access.used)} {where}")


def _require_aligned(threads: "Threads", access: Access, addresses: Array, describe: Callable[[int], str]) -> None:
    if access.size > 1 and np.bitwise_or.reduce(addresses) & access.size - 1:
        address = int(addresses[first := int((addresses & access.size - 1 != 0).argmax())])
        text = f"misaligned access: it {access.verb} {access.size} bytes {describe(address)}"
        raise Fault(threads.ids[first], f"{text}, and that address is no multiple of {access.size}")
