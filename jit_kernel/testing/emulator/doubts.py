"""Follows values that nothing wrote, or that raced, to where they are used.

Sound code loads such values and then discards them, often because the compiler moved a load out of an `if`. So a load
only marks its result with a doubt, which passes through registers and through shared and local memory. It becomes a
fault when it reaches global memory, an address, a branch or a vote.

A doubt is a number that names the load and the thread that ran it. 0 means that a value is sound.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .faults import Fault
from .floats import Array
from .threads import ThreadGroup

NONE = np.zeros(1, np.int32)
_THREAD_BITS = 19  # enough for all threads that a GPU holds at once


class Suspects(NamedTuple):
    """Those of a load's threads whose values are in doubt."""

    rows: Array  # their places among the threads
    details: Array  # what `describe` takes, such as an address
    describe: Callable[[int], str]
    others: Array | None = None  # for a race, a row for each with the other thread and its instruction's number


class _DoubtedLoad(NamedTuple):
    number: int
    describe: Callable[[int], str]
    is_race: bool
    latest: Array  # for each thread, the detail, the other thread and its instruction


class Doubts:
    def __init__(self, count: int) -> None:
        self._count = count
        self._sites: list[_DoubtedLoad] = []
        self._indices: dict[tuple[int, bool], int] = {}

    def add(self, ids: Array, number: int, suspects: Suspects) -> Array:
        """Returns a doubt, or 0, for each of these threads."""
        key = number, suspects.others is not None
        if key not in self._indices:
            self._sites.append(_DoubtedLoad(number, suspects.describe, key[1], np.zeros((self._count, 3), np.int64)))
            self._indices[key] = len(self._sites)
        index, doubted, doubts = self._indices[key], ids[suspects.rows], np.zeros(len(ids), np.int32)
        latest = self._sites[index - 1].latest
        latest[doubted, 0], latest[doubted, 1:] = suspects.details, 0 if suspects.others is None else suspects.others
        doubts[suspects.rows] = index << _THREAD_BITS | doubted
        return doubts

    def use(self, ids: Array, doubts: Array) -> None:
        """Raises for the first thread whose value is in doubt."""
        if doubts.any():
            at = int((doubts != 0).argmax())
            index, thread = divmod(int(doubts[at]), 1 << _THREAD_BITS)
            site = self._sites[index - 1]
            detail, other, number = site.latest[thread].tolist()
            origin = thread, site.number
            raise Fault(ids[at], site.describe(detail), (other, number) if site.is_race else None, origin)

    def of_races(self, doubts: Array) -> Array:
        return doubts * np.array([False, *(site.is_race for site in self._sites)])[doubts >> _THREAD_BITS]


def doubts_of(threads: ThreadGroup, slots: Iterable[int]) -> Array:
    """Returns one doubt for each thread that has any in these registers."""
    found: Array = NONE
    held = threads.frame.doubts
    for slot in slots if held else ():
        if slot in held:
            found = np.maximum(found, threads.of(held[slot]))
    return found


def set_doubts(threads: ThreadGroup, slots: Iterable[int], doubts: Array) -> None:
    held, has_any = threads.frame.doubts, doubts is not NONE and doubts.any()
    for slot in slots:
        if has_any and slot not in held:
            held[slot] = np.zeros(threads.machine.count, np.int32)
        if slot in held:
            held[slot][threads.ids] = doubts
            if not (has_any or held[slot].any()):
                del held[slot]
