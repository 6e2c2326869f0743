"""Wraps an instruction's step so that what is known about its inputs passes on to its results.

Two things are followed: doubts (doubts.py), and the pointer that an address was computed from (origins.py).
"""

from collections.abc import Callable

import numpy as np

from .decoder import InstructionDecoder, bits_of
from .doubts import NONE, doubts_of, set_doubts
from .floats import Array
from .flow import flow_of, slots_of
from .machine import Reader, Step, Threads
from .operands import Operand, Register, Symbol
from .origins import FROM_MEMORY, LOST, inputs_of

_MOVE_DOUBTS = frozenset({"st", "shfl", "mma", "wmma", "ldmatrix", "stmatrix"})  # their handlers do it
_USE_VALUES = frozenset({"atom", "red", "vote", "match", "redux", "bar", "barrier", "brx", "call", "cp", "mbarrier"})
_NO_POINTER = np.zeros(1, np.int64)
_LOWEST_ADDRESS, _ADDRESS_LIMIT = 1 << 20, 1 << 48


def _result_doubts(d: InstructionDecoder, values: tuple[int, ...]) -> Reader:
    def of(threads: Threads, at: int) -> Array:
        return doubts_of(threads, slots_of(d.operands[at]))

    if d.base == "selp":
        is_first = d.read(3, "pred")
        return lambda threads: np.maximum(of(threads, 3), np.where(is_first(threads), of(threads, 1), of(threads, 2)))
    if d.base not in ("and", "or"):
        return lambda threads: doubts_of(threads, values)
    name = d.type() if d.type() == "pred" else bits_of(d.type())
    readers = d.read(1, name), d.read(2, name)

    def unless_settled(threads: Threads) -> Array:
        """One sound operand can settle the result: all zeros in an `and`, and all ones in an `or`."""
        doubts = doubts_of(threads, values)
        for at, read in enumerate(readers, 1):
            is_open = (read(threads) if d.base == "and" else ~read(threads)) != 0
            doubts = doubts * (is_open | (of(threads, at) != 0))
        return doubts

    return unless_settled


def with_doubts(step: Step, d: InstructionDecoder) -> Step:
    results, values, addresses = flow_of(d.instruction)
    if d.base in _MOVE_DOUBTS:
        results = values = ()
    elif d.base in _USE_VALUES:
        values, addresses = (), addresses + values
    slots, find = frozenset(results + values + addresses), _result_doubts(d, values)

    def followed(threads: Threads) -> bool | None:
        held = threads.frame.doubts
        if held and not held.keys().isdisjoint(slots):
            threads.machine.doubts.use(threads.ids, doubts_of(threads, addresses))
            set_doubts(threads, results, find(threads) if values else NONE)
        return step(threads)

    return followed if slots else step


def _pointer_in(threads: Threads, operand: Operand) -> Array:
    held = threads.frame.pointers.get(operand.slot) if isinstance(operand, Register) else None
    return _NO_POINTER if held is None else threads.of(held)


def _combined(first: Array, second: Array) -> Array:
    """An address that two pointers went into may lie anywhere."""
    return np.where((first != 0) & (second != 0), LOST, first | second)


def _result_pointer(d: InstructionDecoder) -> Callable[[Threads, int], Array]:
    """Returns a function to call after the step, for each result."""
    inputs = inputs_of(d.instruction)
    if d.base == "ld" or (d.base in ("mov", "cvta") and isinstance(inputs[0], Symbol)):
        mark = FROM_MEMORY if d.base == "ld" and ".param" not in d.instruction.opcode else 0

        def itself(threads: Threads, slot: int) -> Array:
            value = threads.get(slot).view(np.int64)
            return np.where((value >= _LOWEST_ADDRESS) & (value < _ADDRESS_LIMIT), value | mark, 0)

        return itself
    is_first = d.read(3, "pred") if d.base == "selp" else None

    def computed(threads: Threads, slot: int) -> Array:
        found = [_pointer_in(threads, each) for each in inputs]
        if is_first:
            return np.where(is_first(threads), found[0], found[1])
        if d.base == "sub":
            return np.where(_pointer_in(threads, d.operands[2]), LOST, found[0])
        pointer = _NO_POINTER
        for each in found:
            pointer = each if pointer is _NO_POINTER else _combined(pointer, each)
        return pointer

    return computed


def with_pointers(step: Step, d: InstructionDecoder) -> Step:
    slots = [slot for slot in flow_of(d.instruction).results if d.code.origins.is_wide(slot)]
    if not slots:
        return step
    find = _result_pointer(d)

    def followed(threads: Threads) -> bool | None:
        has_moved, frame = step(threads), threads.frame
        for slot in slots if frame.followed else ():
            if slot in frame.followed and (
                (pointer := find(threads, slot)) is not _NO_POINTER or slot in frame.pointers
            ):
                if slot not in frame.pointers:
                    frame.pointers[slot] = np.zeros(threads.machine.count, np.int64)
                frame.pointers[slot][threads.ids] = pointer
        return has_moved

    return followed
