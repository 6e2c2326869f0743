"""Finds races in global memory, across all blocks of a launch.

Most kernels never touch an address twice, so an access that lies beyond all earlier ones is only put on a list. Once
two may meet, the list moves into a table of the last write and the last read of each address. Lists and tables have a
fixed size, and an access counts by its first byte. So it can miss a race, but does not invent one.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from .doubts import Suspects
from .faults import Fault
from .floats import Array
from .memory import GlobalPiece
from .races import BY_SEVERAL, KIND_AT, PLAIN, TIME_AT, Races, instruction_of
from .regions import Region
from .threads import ThreadGroup

_TABLE_SIZE = 1 << 18  # addresses of one tensor, and accesses on each of its lists


class _Accesses(NamedTuple):
    """One instruction's, with an address for each thread."""

    addresses: Array
    ids: Array
    first_thread: int  # of the batch, among those of the launch
    stamp: int


class _History:
    """Either the reads or the writes of one tensor."""

    def __init__(self, region: Region) -> None:
        self._shift = region.itemsize.bit_length() - 1
        self._size = min(_TABLE_SIZE, 1 << ((region.end - region.start) >> self._shift).bit_length())
        self._lowest, self._highest = math.inf, -math.inf
        self._listed: deque[_Accesses] = deque()
        self._count = 0
        self._table: Array | None = None  # rows of an address, a thread and a stamp

    def may_have(self, lowest: int, highest: int) -> bool:
        return lowest <= self._highest and highest >= self._lowest

    def add(self, accesses: _Accesses, lowest: int, highest: int) -> None:
        self._lowest, self._highest = min(self._lowest, lowest), max(self._highest, highest)
        self._listed.append(accesses._replace(addresses=accesses.addresses.copy()))  # a register changes in place
        self._count += len(accesses.ids) + 32
        while self._count > _TABLE_SIZE and len(self._listed) > 1:
            self._count -= len(self._listed.popleft().ids) + 32

    def _places(self, addresses: Array) -> Array:
        return addresses >> self._shift & self._size - 1

    def _filed(self) -> Array:
        if self._table is None:
            self._table = np.zeros((3, self._size), np.int64)
        for addresses, ids, first_thread, stamp in self._listed:
            places = self._places(addresses)
            self._table[0, places], self._table[1, places], self._table[2, places] = (
                addresses,
                ids + first_thread,
                stamp,
            )
        self._listed.clear()
        self._count = 0
        return self._table

    def latest(self, addresses: Array) -> tuple[Array, Array, Array]:
        """Returns which of the addresses it has, and the thread and the stamp of each."""
        table, places = self._filed(), self._places(addresses)
        rows = np.flatnonzero(table[0].take(places) == addresses)
        return rows, table[1].take(places[rows]), table[2].take(places[rows])

    def mark_by_several(self, addresses: Array) -> None:
        self._filed()[2, self._places(addresses)] |= BY_SEVERAL


class GlobalRaces:
    def __init__(self) -> None:
        self._histories: dict[Region, tuple[_History, _History]] = {}

    def _of(self, region: Region) -> tuple[_History, _History]:
        """Returns the reads and the writes. Tensors that overlap share theirs."""
        if region not in self._histories:
            shared = (pair for other, pair in self._histories.items() if region.overlaps(other))
            self._histories[region] = next(shared, None) or (_History(region), _History(region))
        return self._histories[region]

    @staticmethod
    def _unordered(
        races: Races, threads: ThreadGroup, history: _History, addresses: Array, excused: int
    ) -> tuple[Array, Array]:
        """Returns the rows that race, and the other thread and instruction of each. `excused` are bits of a stamp."""
        rows, others, stamps = history.latest(addresses)
        others -= threads.machine.first_thread
        if (kept := np.flatnonzero((others != threads.ids[rows]) & (stamps & excused == 0))).size:
            is_atomic = stamps[kept] >> KIND_AT & 3 != PLAIN
            kept = kept[~races.are_ordered(threads.ids[rows[kept]], others[kept], stamps[kept] >> TIME_AT, is_atomic)]
        return rows[kept], np.stack([others[kept], instruction_of(stamps[kept])], axis=1)

    def read(
        self, races: Races, threads: ThreadGroup, piece: GlobalPiece, number: int, is_used: bool
    ) -> Suspects | None:
        """For a plain read. One that `is_used` surely matters, so a later write can race with it."""
        region = piece.region
        reads, writes = self._of(region)
        addresses = threads.each(piece.addresses)
        if is_used:
            stamp = races.stamp(number, PLAIN)
            reads.add(_Accesses(addresses, threads.ids, threads.machine.first_thread, stamp), *piece.extent)
        if not writes.may_have(*piece.extent):
            return None
        # Code that reads beside atomics, as before an atomicMax, expects an old value.
        rows, others = self._unordered(races, threads, writes, addresses, BY_SEVERAL | 3 << KIND_AT)
        if not rows.size:
            return None
        return Suspects(
            rows, addresses[rows], lambda at: _text(region, at, "it reads what another thread wrote"), others
        )

    def write(
        self, races: Races, threads: ThreadGroup, piece: GlobalPiece, values: Array | None, number: int, kind: int
    ) -> None:
        """Call it before the write. `values` has what each thread writes, unless the write is atomic."""
        region = piece.region
        reads, writes = self._of(region)
        addresses, repeated = threads.each(piece.addresses), None
        checks = [(writes, "it writes where another thread wrote", 3 << KIND_AT if kind else 0)]
        checks += [] if kind else [(reads, "it overwrites what another thread read", 0)]
        for history, text, excused in (each for each in checks if each[0].may_have(*piece.extent)):
            rows, others = self._unordered(races, threads, history, addresses, excused)
            if rows.size and values is not None:  # the value that is there already harms nobody
                is_same = (
                    piece.buffer.view(values.dtype)[(addresses[rows] - region.base) // values.itemsize] == values[rows]
                )
                repeated = rows[is_same] if history is writes else repeated
                rows, others = rows[~is_same], others[~is_same]
            if rows.size:
                raise Fault(threads.ids[rows[0]], _text(region, addresses[rows[0]], text), tuple(others[0].tolist()))
        stamp = races.stamp(number, kind)
        writes.add(_Accesses(addresses, threads.ids, threads.machine.first_thread, stamp), *piece.extent)
        if repeated is not None:
            writes.mark_by_several(addresses[repeated])
        if values is not None and not kind and not (addresses[1:] > addresses[:-1]).all():
            order = np.argsort(addresses, kind="stable")
            meet = np.flatnonzero(np.diff(addresses[order]) == 0)
            first, second = order[meet], order[meet + 1]
            for at in np.flatnonzero(values[first] != values[second])[:1]:
                text = _text(region, addresses[first[at]], "two threads write different values there at once")
                raise Fault(threads.ids[first[at]], text, (int(threads.ids[second[at]]), number))
            if meet.size:
                writes.mark_by_several(addresses[first])


def _text(region: Region, address: int, what: str) -> str:
    return f"race in global memory, {region.describe(int(address))}: {what}, with no barrier or atomic between"
