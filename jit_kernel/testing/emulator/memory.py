"""Global, shared and local memory, and the check that an access stays inside."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .faults import Fault
from .floats import Array
from .operands import Operand
from .regions import SHARED_WINDOW, WIDEST, Region, SharedLayout, round_up
from .threads import ThreadGroup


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
            self._local = np.pad(self._local, ((0, 0), (0, round_up(max(size, 2 * held), WIDEST) - held)))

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
                    pieces.append(piece._replace(chosen=inner))
        return pieces

    def _in_global(self, threads: ThreadGroup, access: Access, addresses: Array, highest: int) -> list[Piece]:
        regions = threads.frame.regions(access.base) or [*self.regions, *threads.frame.library.regions()]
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
