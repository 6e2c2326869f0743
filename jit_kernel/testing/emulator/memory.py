"""Global, shared and local memory, and the check that an access stays inside."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .faults import Fault
from .floats import Array
from .operands import Operand, Register
from .origins import FROM_MEMORY
from .regions import SHARED_WINDOW, WIDEST, Region, SharedLayout, live_tensors_at, round_up
from .threads import ThreadGroup


class Access(NamedTuple):
    """What an instruction does to memory, whichever threads run it."""

    space: str  # "" for a generic address
    size: int  # to which the address must be aligned
    verb: str
    base: Operand
    used: int  # the bytes from its start that matter; a compiler may round a vector up
    is_around_bytes: bool = False  # it may be of the word around the bytes that an atomic is for


@dataclass(slots=True)
class Piece:
    """Those of the threads whose addresses lie in one buffer."""

    chosen: Array | None  # None for all
    buffer: Array
    offsets: Array  # one for all only in global memory
    space: str


@dataclass(slots=True)
class GlobalPiece(Piece):
    region: Region
    addresses: Array
    extent: tuple[int, int]  # no address is outside these two


def _plural(size: int) -> str:
    return f"{size} byte{'s' * (size != 1)}"


class Memory:
    def __init__(self, regions: list[Region], layout: SharedLayout, blocks: int, count: int) -> None:
        self.regions, self.layout = regions, layout
        self.shared = np.full(blocks * layout.size, 0xFF, np.uint8)  # NaN, in every float type
        self._local: Array = np.zeros((count, 0), np.uint8)
        self._doubts: dict[str, Array] = {}

    def reserve_local(self, size: int) -> None:
        if size > (held := self._local.shape[1]):
            more = (0, 0), (0, round_up(max(size, 2 * held), WIDEST) - held)
            self._local = np.pad(self._local, more)
            if "local" in self._doubts:
                self._doubts["local"] = np.pad(self._doubts["local"], more)

    def locate(self, threads: ThreadGroup, access: Access, addresses: Array) -> list[Piece]:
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
                    pieces.append(replace(piece, chosen=inner))
        return pieces

    def _in_global(self, threads: ThreadGroup, access: Access, addresses: Array, highest: int) -> list[Piece]:
        frame, extent = threads.frame, (int(addresses.min()), highest)
        certain = frame.regions(access.base)
        followed = frame.pointers.get(access.base.slot) if isinstance(access.base, Register) else None
        regions = certain or [*self.regions, *frame.library.regions()]

        def describe(address: int) -> str:
            nearest = min(regions, key=lambda each: max(each.start - address, address - each.end + 1))
            is_far = max(nearest.start - address, address - nearest.end) > 1 << 32
            if is_far and not certain:
                return f"at address {address % 2**64:#x}, which is in none of the launch's tensors, nor in any other"
            return nearest.describe(address) + ("" if certain else "; the emulator could not follow its pointer")

        _require_aligned(threads, access, addresses, describe)
        pieces, is_left = _among(regions, access, addresses, extent)
        if is_left is not None and is_left.any() and not certain:
            wanted = addresses[is_left] if followed is None else np.append(addresses[is_left], followed & ~FROM_MEMORY)
            more = [new for new in live_tensors_at(wanted) if not any(map(new.overlaps, regions))]
            self.regions += more
            pieces, is_left = _among(regions := regions + more, access, addresses, extent)
        if followed is not None:
            _require_in_own_region(threads, access, threads.each(addresses), threads.of(followed), regions)
        if is_left is not None:
            _refuse(threads, access, addresses, is_left, describe)
        return pieces

    def doubts_in(self, space: str, *, create: bool = False) -> Array | None:
        """Returns the doubt (doubts.py) of each byte of shared or local memory, unless none has had one."""
        if create and space not in self._doubts:
            self._doubts[space] = np.zeros((self.shared if space == "shared" else self._local).shape, np.int32)
        return self._doubts[space].reshape(-1) if space in self._doubts else None

    def _in_shared(self, threads: ThreadGroup, access: Access, offsets: Array, chosen: Array | None) -> Piece:
        layout = self.layout
        _require_aligned(threads, access, offsets, layout.describe)
        if int(offsets.max()) + access.used > layout.ends[min(int(offsets.min()), layout.size - 1)]:
            is_outside = offsets + access.used > layout.ends[np.minimum(offsets, layout.size - 1)]
            _refuse(threads, access, offsets, is_outside, layout.describe)
        return Piece(chosen, self.shared, offsets + threads.of(threads.machine.shared_start), "shared")

    def _in_local(self, threads: ThreadGroup, access: Access, offsets: Array, chosen: Array | None) -> Piece:
        size = threads.frame.local_end

        def describe(offset: int) -> str:
            return f"at byte offset {offset - (offset >> 31 << 32)} of its local memory, whose size is {size} bytes"

        _require_aligned(threads, access, offsets, describe)
        _refuse(threads, access, offsets, offsets + access.used > size, describe)
        return Piece(chosen, self._local.reshape(-1), offsets + threads.ids * self._local.shape[1], "local")


def _holds(region: Region, access: Access, addresses: Array) -> Array:
    return (region.holds_part if access.is_around_bytes else region.holds)(addresses, access.used)


def _among(
    regions: list[Region], access: Access, addresses: Array, extent: tuple[int, int]
) -> tuple[list[Piece], Array | None]:
    """Also returns which addresses lie in none of the regions, or None if one holds all."""
    for region in regions:
        if region.holds_all(addresses, *extent, access.used):
            return [GlobalPiece(None, region.bytes, addresses - region.base, "global", region, addresses, extent)], None
    pieces, is_left = list[Piece](), np.ones(len(addresses), bool)
    for region in regions:
        if (chosen := np.flatnonzero(is_left & _holds(region, access, addresses))).size:
            own, some = addresses[chosen], None if len(chosen) == len(addresses) else chosen
            pieces.append(GlobalPiece(some, region.bytes, own - region.base, "global", region, own, extent))
            is_left[chosen] = False
    return pieces, is_left


def _require_in_own_region(
    threads: ThreadGroup, access: Access, addresses: Array, pointers: Array, regions: list[Region]
) -> None:
    """An address that was computed from the start of a tensor must lie in that tensor."""
    starts, is_astray, is_home = pointers & ~FROM_MEMORY, *np.zeros((2, len(addresses)), bool)
    for region in regions:
        is_own = starts == region.start
        if region.start and (may_be_own := is_own | (pointers == region.end | FROM_MEMORY)).any():
            is_astray |= is_own
            is_home |= may_be_own & _holds(region, access, addresses)
    if (is_astray := is_astray & ~is_home).any():
        own = next(each for each in regions if each.start == starts[is_astray.argmax()])
        _refuse(threads, access, addresses, is_astray, own.describe)


def _refuse(
    threads: ThreadGroup, access: Access, addresses: Array, is_bad: Array, describe: Callable[[int], str]
) -> None:
    if is_bad.any():
        where = describe(int(addresses[first := int(is_bad.argmax())]))
        raise Fault(threads.ids[first], f"out of bounds: it {access.verb} {_plural(access.used)} {where}")


def _require_aligned(threads: ThreadGroup, access: Access, addresses: Array, describe: Callable[[int], str]) -> None:
    if access.size > 1 and np.bitwise_or.reduce(addresses) & access.size - 1:
        address = int(addresses[first := int((addresses & access.size - 1 != 0).argmax())])
        text = f"misaligned access: it {access.verb} {access.size} bytes {describe(address)}"
        raise Fault(threads.ids[first], f"{text}, and that address is no multiple of {access.size}")
