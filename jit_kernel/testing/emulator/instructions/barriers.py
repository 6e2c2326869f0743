"""A block's barriers, barriers in shared memory, and fences."""

import functools
from collections.abc import Callable

import numpy as np

from ..decoder import InstructionDecoder, handles
from ..faults import Fault, Unsupported
from ..floats import Array
from ..machine import Step, Threads
from ..sync import AtBarrier
from .moves import access_at, space_of
from .warp import collective

# A barrier in memory holds the arrivals that this phase still awaits, those of each phase, the bytes of copies that it
# awaits, and the phase's parity.
_COUNT, _EXPECTED_AT, _BYTES_AT, _PHASE_AT = (1 << 20) - 1, 20, 40, 63
_BYTES = (1 << _PHASE_AT) - (1 << _BYTES_AT)


@handles("bar", "barrier")
def barrier(d: InstructionDecoder) -> Step:
    if d.flag("warp") and d.flag("sync"):
        return collective(d, lambda *_: (), d.read(0, "b32"), [], [])
    d.matching("cta|aligned")
    kind, reduction = d.choice("sync", "arrive", "red"), d.choice("popc", "and", "or")
    operands, pc = d.operands[1:-1] if kind == "red" else d.operands, d.pc
    if not (kind and operands):
        raise Unsupported
    read_number, read_expected = d.read(operands[0], "s32"), d.read(operands[1], "s32") if operands[1:] else None
    read_vote = d.read(d.operands[-1], "pred") if reduction else None
    write = d.write(0, d.type()) if reduction else None

    def on_release(threads: Threads, votes: Array, voters: Array) -> None:
        assert write
        write(
            threads,
            votes.astype(np.uint32) if reduction == "popc" else votes == voters if reduction == "and" else votes > 0,
        )

    def step(threads: Threads) -> bool:
        machine = threads.machine
        if threads.index is None and not (read_expected or reduction) and len(read_number(threads)) == 1:
            if machine.races:
                machine.races.sync_blocks(slice(None), np.ones(machine.blocks, bool))
            return False
        numbers = machine.waiting.barrier_numbers(threads, read_number(threads))
        if read_expected and machine.races:
            machine.races.release(threads.ids)
        if kind == "arrive":
            machine.waiting.arrive(threads, numbers)
            return False
        expected, vote = (threads.each(read(threads)).copy() if read else None for read in (read_expected, read_vote))
        machine.waiting.at_barriers.append(
            AtBarrier(threads, pc, numbers, expected, vote, on_release if write else None)
        )
        return True

    return step


@handles("membar", "fence")
def fence(d: InstructionDecoder) -> Step:
    """Every write is seen at once here, so only the check for races cares."""
    d.matching(r"cta|gl|gpu|sys|sc|acq_rel|acquire|release|proxy|async|alias|global|shared::cta")
    if d.flag("mbarrier_init"):
        d.flag("cluster")
    return lambda threads: threads.machine.races.fence(threads.ids) if threads.machine.races else None


def _for_each_barrier(
    d: InstructionDecoder, at: int, change: Callable[[int, int, int], tuple[int, int]], space: str = ""
) -> Callable[[Threads, Array], Array]:
    """`change(thread, state, operand)` gives the new state and the thread's result."""
    access, read_address = access_at(d, at, space or space_of(d), 8, "updates")

    def run(threads: Threads, operands: Array) -> Array:
        results, operands = np.zeros(len(threads.ids), np.uint64), threads.each(operands)
        for piece in threads.machine.memory.locate(threads, access, threads.each(read_address(threads))):
            states, indices = piece.buffer.view(np.uint64), np.arange(len(results))
            for index, place in zip(indices if piece.chosen is None else piece.chosen, piece.offsets // 8, strict=True):
                states[place], results[index] = change(threads.ids[index], int(states[place]), int(operands[index]))
        return results

    return run


def _arrived(thread: int, state: int, count: int, drops: bool = False) -> tuple[int, int]:
    if state == 2**64 - 1 or count > state & _COUNT:
        raise Fault(thread, "it arrives at an mbarrier that is not initialized, or that awaits fewer arrivals")
    return _advanced(state - count - (count << _EXPECTED_AT if drops else 0)), state


def _advanced(state: int) -> int:
    """Starts the next phase if this one awaits nothing more."""
    return state if state & (_COUNT | _BYTES) else state ^ 1 << _PHASE_AT | state >> _EXPECTED_AT & _COUNT


def _awaiting(state: int, more_bytes: int) -> int:
    """A copy may finish before its bytes are announced, so their count wraps around."""
    return state & ~_BYTES | state + (more_bytes << _BYTES_AT) & _BYTES


def _arrived_with_bytes(thread: int, state: int, size: int) -> tuple[int, int]:
    return _arrived(thread, _awaiting(state, size), 1)


def completion_of_copy(d: InstructionDecoder, at: int) -> Callable[[Threads, Array], Array]:
    return _for_each_barrier(d, at, lambda _, state, size: (_advanced(_awaiting(state, -size)), 0), "shared")


def arrival_of_copies(d: InstructionDecoder) -> Step:
    """Without .noinc, it first adds the arrival that it then makes."""
    d.flag("arrive")
    counts, run = np.array([d.flag("noinc")]), _for_each_barrier(d, 0, _arrived)

    def step(threads: Threads) -> None:
        if threads.machine.races:
            threads.machine.races.release(threads.ids)
        run(threads, counts)

    return step


@handles("mbarrier")
def barrier_in_memory(d: InstructionDecoder) -> Step:
    action = d.choice("init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait") or d.choice("expect_tx")
    d.matching("cta|cluster|release|acquire|relaxed|noComplete")
    by_parity, has_result = d.flag("parity"), action not in ("init", "inval", "expect_tx")
    changes: dict[str, Callable[[int, int, int], tuple[int, int]]] = {
        "init": lambda _, state, count: (count << _EXPECTED_AT | count, 0),
        "inval": lambda _, state, count: (2**64 - 1, 0),
        "expect_tx": lambda _, state, size: (_awaiting(state, size), 0),
        "arrive": _arrived_with_bytes if d.flag("expect_tx") else _arrived,
        "arrive_drop": functools.partial(_arrived, drops=True),
    }
    if not action:
        raise Unsupported
    waits = action not in changes
    change = changes.get(
        action, lambda _, state, was: (state, state >> _PHASE_AT != (was if by_parity else was >> _PHASE_AT))
    )
    run, write = (
        _for_each_barrier(d, has_result, change),
        d.write(0, "pred" if waits else "b64") if has_result else None,
    )
    read = d.read(has_result + 1, "b64") if len(d.operands) > has_result + 1 else lambda threads: np.ones(1, np.uint64)

    def step(threads: Threads) -> None:
        machine = threads.machine
        if machine.races and action.startswith("arrive"):
            machine.races.release(threads.ids)
        results = run(threads, read(threads))
        if write:
            write(threads, results.astype(bool) if waits else results)
        machine.has_polled |= waits
        if machine.races and waits:
            machine.races.acquire(threads.ids[results != 0])

    return step
