"""Finds races in shared memory, and reads of what nothing wrote.

Each granule of shared memory remembers its last write and two of its reads. A clock ticks at every synchronisation,
and two accesses are ordered if both threads synchronised in between. That is exact for `__syncthreads()`. For
warps, named barriers and atomics it takes any two such events for a matching pair, so it can miss a race but not
invent one.
"""

import numpy as np

from .doubts import Suspects
from .faults import Fault
from .floats import Array
from .memory import Memory
from .regions import RESERVED_BYTES
from .threads import Batch, ThreadGroup

PLAIN, ATOMIC, SWAP = 0, 1, 3  # a compare-and-swap may race with a plain read, which only guesses the old value

# A record of an access has, from its lowest bit up: the thread's rank, the kind, a flag, the instruction, the time.
_RANK, KIND_AT, BY_SEVERAL, _INSTRUCTION_AT, TIME_AT = 1023, 10, 1 << 12, 13, 35
_MOST_LOGGED = 1 << 21


def instruction_of(records: Array) -> Array:
    return records >> _INSTRUCTION_AT & (1 << TIME_AT - _INSTRUCTION_AT) - 1


def _raise_for(threads: ThreadGroup, suspects: Suspects | None) -> None:
    if suspects:
        other = None if suspects.others is None else tuple(suspects.others[0].tolist())
        raise Fault(threads.ids[suspects.rows[0]], suspects.describe(int(suspects.details[0])), other)


class Clock:
    """A launch's time, which runs on from one batch of blocks to the next."""

    now = 1
    last_release = 0


class Races:
    def __init__(self, machine: Batch, memory: Memory, granule: int, clock: Clock) -> None:
        self._machine, self._memory, self._granule, self._clock = machine, memory, granule, clock
        size = len(self._memory.shared) // granule
        self._write, self._read, self._other_read = (np.zeros(size, np.int64) for _ in range(3))
        if memory.layout.has_reserved:  # it counts as written long ago, since code resets only its own bits there
            self._write.reshape(machine.blocks, -1)[:, : RESERVED_BYTES // granule] = 1
        self._log: list[tuple[Array, Array]] = []  # reads, which are filed only if a write follows before a barrier
        self._logged = 0
        self._settled = 1 << TIME_AT  # every record below this is ordered before all that follows
        self._block_synced = np.ones(machine.blocks, np.int64)
        self._warp_synced, self._released, self._acquired, self._wrote = np.zeros((4, machine.count), np.int64)
        self._block_acquired = np.zeros(machine.blocks, np.int64)
        self._has_fenced = np.zeros(machine.count, bool)

    def _tick(self) -> int:
        self._clock.now += 1
        return self._clock.now

    def sync_blocks(self, blocks: Array | slice, is_live: Array) -> None:
        self._block_synced[blocks] = self._tick()
        self._settled = int(self._block_synced[is_live].min(initial=self._clock.now)) << TIME_AT
        if self._settled == self._clock.now << TIME_AT:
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
            self._released[ids] = self._clock.last_release = self._tick()

    def acquire(self, ids: Array) -> None:
        self._acquired[ids] = self._block_acquired[self._machine.block[ids]] = self._tick()

    def stamp(self, number: int, kind: int) -> int:
        return self._clock.now << TIME_AT | number << _INSTRUCTION_AT | kind << KIND_AT

    def are_ordered(self, mine: Array, others: Array, times: Array, are_atomic: Array) -> Array:
        """Says whether the others' accesses to global memory precede ours. Threads of earlier batches are below 0."""
        machine, block = self._machine, self._machine.block[mine]
        is_ordered = (self._block_acquired[block] > times) & (are_atomic | (self._clock.last_release > times))
        is_near = others // machine.block_size == block
        near = np.where(is_near, others, mine)
        in_warp = (machine.warp[near] == machine.warp[mine]) & (self._warp_synced[[near, mine]].min(axis=0) > times)
        return is_ordered | is_near & (in_warp | (self._block_synced[block] > times))

    def _granules(self, offsets: Array, size: int) -> Array:
        """A row for each thread."""
        first = (offsets >> self._granule.bit_length() - 1)[:, None]
        return first if size <= self._granule else first + np.arange(size // self._granule)

    def _records(self, threads: ThreadGroup, number: int, kind: int) -> Array:
        return (threads.each(threads.of(self._machine.rank)) + self.stamp(number, kind))[:, None]

    def _where(self, offset: int) -> str:
        return self._memory.layout.describe(offset % self._memory.layout.size)

    def _racing(
        self, threads: ThreadGroup, offsets: Array, records: Array, text: str, excused: Array | None
    ) -> Suspects | None:
        """Finds records that another thread left, with no synchronisation since."""
        if records.max() < self._settled:
            return None
        machine, ids = self._machine, threads.ids[:, None]
        is_others = (records & _RANK != machine.rank[ids]) & (
            records >> TIME_AT >= self._block_synced[machine.block[ids]]
        )
        rows, columns = np.nonzero(is_others if excused is None else is_others & ~excused)
        if not rows.size:
            return None
        found, mine = records[rows, columns], threads.ids[rows]
        time, other = found >> TIME_AT, mine - machine.rank[mine] + (found & _RANK)
        in_warp = (machine.warp[other] == machine.warp[mine]) & (self._warp_synced[other] > time)
        is_ordered = in_warp & (self._warp_synced[mine] > time) | (self._released[other] > time) & (
            self._acquired[mine] > time
        )
        is_ordered |= (found & BY_SEVERAL != 0) & (self._wrote[mine] >= time)  # it wrote that same value itself
        if is_ordered.all():
            return None
        rows, others = rows[~is_ordered], np.stack([other, instruction_of(found)], axis=1)[~is_ordered]
        return Suspects(
            rows,
            offsets[rows],
            lambda offset: f"race in shared memory, {self._where(offset)}: {text}, with no barrier between",
            others,
        )

    def _check(self, threads: ThreadGroup, offsets: Array, records: Array, text: str, excused: Array | None) -> None:
        _raise_for(threads, self._racing(threads, offsets, records, text, excused))

    def _unwritten(self, offsets: Array, records: Array) -> Suspects | None:
        # Part of an access may stay unwritten, as a struct's padding does.
        if records.min() or not (rows := np.flatnonzero(~records.any(axis=1))).size:
            return None
        text = "uninitialized shared memory: it reads what nothing wrote"
        return Suspects(rows, offsets[rows], lambda offset: f"{text}, {self._where(offset)}")

    def require_written(self, threads: ThreadGroup, offsets: Array, size: int) -> None:
        _raise_for(threads, self._unwritten(offsets, self._write.take(self._granules(offsets, size))))

    def read(
        self, threads: ThreadGroup, offsets: Array, size: int, number: int, kind: int, is_used: bool
    ) -> list[Suspects]:
        """A read that `is_used` surely matters, so a later write can race with it."""
        granules = self._granules(offsets, size)
        records = self._write.take(granules)
        found = [self._unwritten(offsets, records)]
        if records.max() >= self._settled:
            kinds = records >> KIND_AT & 3
            excused = kinds != PLAIN if kind else kinds == SWAP
            found.append(self._racing(threads, offsets, records, "it reads what another thread wrote", excused))
        if is_used:
            self._log_read(threads, granules, number, kind)
        return [each for each in found if each]

    def _log_read(self, threads: ThreadGroup, granules: Array, number: int, kind: int) -> None:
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
            excused = records >> KIND_AT & 3 != PLAIN if kind else None
            self._check(threads, offsets, records, "it overwrites what another thread read", excused)
        text, by_several = "it writes where another thread wrote", np.zeros(granules.shape, bool)
        if (records := self._write.take(granules)).max() >= self._settled:
            excused = records >> KIND_AT & 3 != PLAIN if kind else by_several
            if data is not None:  # the same value twice is harmless
                is_same = (self._memory.shared.reshape(-1, size)[offsets // size] == data).all(axis=1)[:, None]
                by_several = is_same & (records >= self._settled) & (records & _RANK != mine & _RANK)
                excused = excused | is_same
            self._check(threads, offsets, records, text, excused)
        self._write[granules] = mine | by_several * BY_SEVERAL
        self._wrote[threads.ids] = self._clock.now
        winners = self._write.take(granules[:, 0]) & _RANK
        if data is not None and (losers := np.flatnonzero(winners != mine[:, 0] & _RANK)).size:
            others = threads.ids[losers] - (mine[losers, 0] & _RANK) + winners[losers]
            differs = (data[losers] != data[np.searchsorted(threads.ids, others)]).any(axis=1)
            if differs.any() and not kind:
                at = int(differs.argmax())
                where = self._where(int(offsets[losers[at]]))
                text = f"race in shared memory, {where}: two threads write different values there at once"
                raise Fault(threads.ids[losers[at]], text, (int(others[at]), number))
            self._write[granules[losers]] |= BY_SEVERAL
