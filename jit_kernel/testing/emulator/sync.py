"""ThreadGroup that wait: at a block's barriers, and for the other lanes of an instruction that spans a warp."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .floats import Array
from .races import Races
from .threads import Batch, ThreadGroup, popcount

_BARRIERS = 16  # of a block


class Collective(NamedTuple):
    """An instruction for the lanes of a mask. ThreadGroup at two such instructions with one opcode also meet."""

    opcode: str
    pc: int
    compute: Callable[..., Sequence[Array]]  # (machine, ids, mask, *inputs), with an element for each thread
    writers: Sequence[Callable[[Any, Array], None]]


class AtCollective(NamedTuple):
    threads: ThreadGroup
    pc: int
    collective: Collective
    values: list[Array]  # the mask, then the inputs


class AtBarrier(NamedTuple):
    threads: ThreadGroup
    pc: int
    barrier: Array  # its number among those of the batch
    expected: Array | None  # threads; None for the whole block
    vote: Array | None
    on_release: Callable[[ThreadGroup, Array, Array], None] | None  # takes how many voted yes, and how many voted


class Waiting:
    def __init__(self, machine: Batch, races: Races | None) -> None:
        self._machine, self._races = machine, races
        self.at_collectives: list[AtCollective] = []
        self.at_barriers: list[AtBarrier] = []
        self._arrived = np.zeros(machine.blocks * _BARRIERS)  # who did not wait

    def _has_all_lanes(self, ids: Array, mask: Array) -> Array:
        machine = self._machine
        missing = machine.live_lanes & ~machine.lanes_of(ids)
        return missing[machine.warp[ids]] & mask == 0

    def collective(self, threads: ThreadGroup, collective: Collective, values: list[Array]) -> bool:
        """Runs it now if all its lanes are here. Returns whether the threads wait."""
        values = [threads.each(each) for each in values]
        if threads.index is not None and not self._has_all_lanes(threads.ids, values[0]).all():
            self.at_collectives.append(
                AtCollective(threads, collective.pc, collective, [each.copy() for each in values])
            )
            return True
        for write, result in zip(collective.writers, self._compute(collective, threads.ids, values), strict=False):
            write(threads, result)
        return False

    def _compute(self, collective: Collective, ids: Array, values: Sequence[Array]) -> Sequence[Array]:
        if self._races:
            self._races.sync_warps(ids)
        return collective.compute(self._machine, ids, *values)

    def _release_collectives(self) -> None:
        by_opcode = defaultdict(list)
        for each in self.at_collectives:
            by_opcode[each.collective.opcode].append(each)
        self.at_collectives = []
        for parts in by_opcode.values():
            ids = np.concatenate([each.threads.ids for each in parts])
            values = [np.concatenate(column) for column in zip(*(each.values for each in parts), strict=True)]
            is_ready = self._has_all_lanes(ids, values[0])
            order = np.flatnonzero(is_ready)[np.argsort(ids[is_ready])]
            results = (
                self._compute(parts[0].collective, ids[order], [each[order] for each in values]) if order.size else ()
            )
            stops = np.cumsum([len(each.threads.ids) for each in parts])
            for part, goes in zip(parts, np.split(is_ready, stops[:-1]), strict=True):
                if goes.any():
                    places = np.searchsorted(ids[order], (going := part.threads.where(goes)).ids)
                    for write, result in zip(part.collective.writers, results, strict=False):
                        write(going, result[places])
                    self._machine.resume(going, part.pc + 1)
                if not goes.all():
                    staying = part._replace(
                        threads=part.threads.where(~goes), values=[each[~goes] for each in part.values]
                    )
                    self.at_collectives.append(staying)

    def barrier_numbers(self, threads: ThreadGroup, number: Array) -> Array:
        return threads.each(threads.of(self._machine.block) * _BARRIERS + (number & _BARRIERS - 1))

    def _weights(self, ids: Array) -> Array:
        """A barrier counts a whole warp as 32, however many of its lanes have exited."""
        machine = self._machine
        return 32 / popcount(machine.live_lanes)[machine.warp[ids]]

    def arrive(self, threads: ThreadGroup, barrier: Array) -> None:
        self._arrived += np.bincount(barrier, self._weights(threads.ids), len(self._arrived))

    def _release_barriers(self) -> None:
        machine, size, parts = self._machine, len(self._arrived), self.at_barriers
        arrived, voters, votes = self._arrived.copy(), np.zeros(size), np.zeros(size)
        live_warps = np.count_nonzero(machine.live_lanes.reshape(machine.blocks, -1), axis=1)
        expected = np.repeat(32.0 * live_warps, _BARRIERS)
        for each in parts:
            arrived += np.bincount(each.barrier, self._weights(each.threads.ids), size)
            voters += np.bincount(each.barrier, minlength=size)
            votes += 0 if each.vote is None else np.bincount(each.barrier, each.vote, size)
            if each.expected is not None:
                expected[each.barrier] = each.expected
        is_open = (voters > 0) & (arrived > expected - 0.01)
        self._arrived[is_open] = 0
        if self._races:
            live = machine.live_threads()
            is_whole = (is_open & (voters == np.repeat(live, _BARRIERS))).reshape(-1, _BARRIERS).any(axis=1)
            self._races.sync_blocks(is_whole, live > 0)
        self.at_barriers = []
        for each in parts:
            if (goes := is_open[each.barrier]).any():
                going, barrier = each.threads.where(goes), each.barrier[goes]
                if self._races and each.expected is not None:
                    self._races.acquire(going.ids)
                if each.on_release:
                    each.on_release(going, votes[barrier], voters[barrier])
                machine.resume(going, each.pc + 1)
            if not goes.all():
                counts, vote = (None if value is None else value[~goes] for value in (each.expected, each.vote))
                staying = each.threads.where(~goes), each.pc, each.barrier[~goes], counts, vote, each.on_release
                self.at_barriers.append(AtBarrier(*staying))

    def places(self) -> list[tuple[Array, int]]:
        """Who waits, and the number of their instruction."""
        both = [(each.threads, each.pc) for each in self.at_collectives] + [each[:2] for each in self.at_barriers]
        return [(threads.ids, threads.frame.code.first_number + pc) for threads, pc in both]

    def release(self) -> None:
        """Resumes those who have waited enough."""
        if self.at_collectives:
            self._release_collectives()
        if self.at_barriers:
            self._release_barriers()
