"""Finds races in shared memory, and reads of what nothing wrote.

Each granule of shared memory remembers its last write and two of its reads. A clock ticks at every synchronisation,
and two accesses are ordered if both threads synchronised in between. That is exact for `__syncthreads()`. For
warps, named barriers and atomics it takes any two such events for a matching pair, so it can miss a race but not
invent one.
"""

import numpy as np

from .faults import Fault
from .floats import Array
from .memory import Memory
from .threads import Batch, ThreadGroup

PLAIN, ATOMIC, SWAP = 0, 1, 3  # a compare-and-swap may race with a plain read, which only guesses the old value

# A record of an access has, from its lowest bit up: the thread's rank, the kind, a flag, the instruction, the time.
_RANK, _KIND_AT, _BY_SEVERAL, _INSTRUCTION_AT, _TIME_AT = 1023, 10, 1 << 12, 13, 35
_MOST_LOGGED = 1 << 21


class Races:
    def __init__(self, machine: Batch, memory: Memory, granule: int) -> None:
        self._machine, self._memory, self._granule = machine, memory, granule
        size = len(self._memory.shared) // granule
        self._write, self._read, self._other_read = (np.zeros(size, np.int64) for _ in range(3))
        self._log: list[tuple[Array, Array]] = []  # reads, which are filed only if a write follows before a barrier
        self._logged, self._now = 0, 1
        self._settled = 1 << _TIME_AT  # every record below this is ordered before all that follows
        self._block_synced = np.ones(machine.blocks, np.int64)
        self._warp_synced, self._released, self._acquired, self._wrote = np.zeros((4, machine.count), np.int64)
        self._has_fenced = np.zeros(machine.count, bool)

    def _tick(self) -> int:
        self._now += 1
        return self._now

    def sync_blocks(self, blocks: Array | slice, is_live: Array) -> None:
        self._block_synced[blocks] = self._tick()
        self._settled = int(self._block_synced[is_live].min(initial=self._now)) << _TIME_AT
        if self._settled == self._now << _TIME_AT:
            self._log, self._logged = [], 0

    def sync_warps(self, ids: Array) -> None:
        self._warp_synced[ids] = self._tick()
        if self._acquired.any():  # what one lane has waited for, the others now see too
            warps, latest = self._machine.warp[ids], np.zeros(self._machine.warps, np.int64)
            np.maximum.at(latest, warps, self._acquired[ids])
            self._acquired[ids] = latest[warps]

    def fence(self, ids: Array) -> None:
        self._has_fenced[ids] = True

    def release(self, ids: Array, *, if_fenced: bool = False) -> None:
        """It also covers what the other lanes did before they last synchronised."""
        if (ids := ids[self._has_fenced[ids]] if if_fenced else ids).size:
            lanes = np.isin(self._machine.warp, self._machine.warp[ids])
            self._released[lanes] = np.maximum(self._released[lanes], self._warp_synced[lanes])
            self._released[ids] = self._tick()

    def acquire(self, ids: Array) -> None:
        self._acquired[ids] = self._tick()

    def _granules(self, offsets: Array, size: int) -> Array:
        """A row for each thread."""
        first = (offsets >> self._granule.bit_length() - 1)[:, None]
        return first if size <= self._granule else first + np.arange(size // self._granule)

    def _records(self, threads: ThreadGroup, number: int, kind: int) -> Array:
        stamp = self._now << _TIME_AT | number << _INSTRUCTION_AT | kind << _KIND_AT
        return (threads.each(threads.of(self._machine.rank)) + stamp)[:, None]

    def _check(self, threads: ThreadGroup, offsets: Array, records: Array, text: str, excused: Array | None) -> None:
        """Raises for a record that another thread left, with no synchronisation since."""
        if records.max() < self._settled:
            return
        machine, ids = self._machine, threads.ids[:, None]
        is_others = (records & _RANK != machine.rank[ids]) & (
            records >> _TIME_AT >= self._block_synced[machine.block[ids]]
        )
        rows, columns = np.nonzero(is_others if excused is None else is_others & ~excused)
        if not rows.size:
            return
        found, mine = records[rows, columns], threads.ids[rows]
        time, other = found >> _TIME_AT, mine - machine.rank[mine] + (found & _RANK)
        in_warp = (machine.warp[other] == machine.warp[mine]) & (self._warp_synced[other] > time)
        is_ordered = in_warp & (self._warp_synced[mine] > time) | (self._released[other] > time) & (
            self._acquired[mine] > time
        )
        is_ordered |= (found & _BY_SEVERAL != 0) & (self._wrote[mine] >= time)  # it wrote that same value itself
        if not is_ordered.all():
            at = int(is_ordered.argmin())
            where = self._memory.layout.describe(int(offsets[rows[at]]) % self._memory.layout.size)
            number = int(found[at]) >> _INSTRUCTION_AT & (1 << _TIME_AT - _INSTRUCTION_AT) - 1
            raise Fault(
                mine[at], f"race in shared memory, {where}: {text}, with no barrier between", (int(other[at]), number)
            )

    def require_written(self, threads: ThreadGroup, offsets: Array, size: int) -> tuple[Array, Array]:
        """Returns the granules, and the records of their writes."""
        granules = self._granules(offsets, size)
        records = self._write.take(granules)
        if not records.min() and (is_blank := ~records.any(axis=1)).any():  # a struct's padding may stay unwritten
            at, layout = int(is_blank.argmax()), self._memory.layout
            where = layout.describe(int(offsets[at]) % layout.size)
            raise Fault(threads.ids[at], f"uninitialized shared memory: it reads what nothing wrote, {where}")
        return granules, records

    def read(self, threads: ThreadGroup, offsets: Array, size: int, number: int, kind: int) -> None:
        granules, records = self.require_written(threads, offsets, size)
        if records.max() >= self._settled:
            kinds = records >> _KIND_AT & 3
            excused = kinds != PLAIN if kind else kinds == SWAP
            self._check(threads, offsets, records, "it reads what another thread wrote", excused)
        self._log.append((granules, self._records(threads, number, kind)))
        self._logged += granules.size
        if self._logged > _MOST_LOGGED:
            self._file_reads()

    def _file_reads(self) -> None:
        """Where several threads read one granule, the first and the last are kept."""
        for granules, records in self._log:
            records = np.broadcast_to(records, granules.shape).ravel()
            granules = granules.ravel()
            earlier = self._read[granules]
            self._read[granules] = records
            last = self._read[granules] & _RANK
            for others in (earlier, records):
                kept = np.flatnonzero((others & _RANK != last) & (others >= self._settled))[::-1]
                self._other_read[granules[kept]] = others[kept]
        self._log, self._logged = [], 0

    def write(
        self, threads: ThreadGroup, offsets: Array, data: Array | None, size: int, number: int, kind: int
    ) -> None:
        """Call it before the write. `data` has a row of bytes for each thread, unless the write is atomic."""
        granules, mine = self._granules(offsets, size), self._records(threads, number, kind)
        self._file_reads()
        for reads in (self._read, self._other_read) if kind != SWAP else ():
            records = reads.take(granules)
            excused = records >> _KIND_AT & 3 != PLAIN if kind else None
            self._check(threads, offsets, records, "it overwrites what another thread read", excused)
        text, by_several = "it writes where another thread wrote", np.zeros(granules.shape, bool)
        if (records := self._write.take(granules)).max() >= self._settled:
            excused = records >> _KIND_AT & 3 != PLAIN if kind else by_several
            if data is not None:  # the same value twice is harmless
                is_same = (self._memory.shared.reshape(-1, size)[offsets // size] == data).all(axis=1)[:, None]
                by_several = is_same & (records >= self._settled) & (records & _RANK != mine & _RANK)
                excused = excused | is_same
            self._check(threads, offsets, records, text, excused)
        self._write[granules] = mine | by_several * _BY_SEVERAL
        self._wrote[threads.ids] = self._now
        winners = self._write.take(granules[:, 0]) & _RANK
        if data is not None and (losers := np.flatnonzero(winners != mine[:, 0] & _RANK)).size:
            others = threads.ids[losers] - (mine[losers, 0] & _RANK) + winners[losers]
            differs = (data[losers] != data[np.searchsorted(threads.ids, others)]).any(axis=1)
            if differs.any() and not kind:
                at, layout = int(differs.argmax()), self._memory.layout
                where = layout.describe(int(offsets[losers[at]]) % layout.size)
                text = f"race in shared memory, {where}: two threads write different values there at once"
                raise Fault(threads.ids[losers[at]], text, (int(others[at]), number))
            self._write[granules[losers]] |= _BY_SEVERAL
