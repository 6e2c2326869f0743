"""Atomic operations. Threads that meet at one address take their turns in the order of their numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import floats
from ..decoder import HALVES, InstructionDecoder, dtype_of, handles
from ..faults import Unsupported
from ..floats import Array
from ..flow import slots_of
from ..machine import Step, Threads
from ..memory import GlobalPiece
from ..races import ATOMIC, SWAP
from .bits import LOGIC
from .floating import in_doubles
from .moves import HINTS, access_at, space_of

_OPERATIONS: dict[str, Any] = {
    **LOGIC,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "cas": None,
}


def _in_turns(memory: Array, places: Array, operation: Any, operand: Array) -> Array:
    """Returns what each thread found. The work goes address by address, or turn by turn, whichever are fewer."""
    order, found = np.argsort(places, kind="stable"), np.empty(len(places), memory.dtype)
    starts = np.flatnonzero(np.diff(places[order], prepend=-1))
    counts = np.diff(starts, append=len(places))
    if isinstance(operation, np.ufunc) and len(starts) < counts.max():
        for turns in np.split(order, starts[1:]):
            place = places[turns[:1]]
            running = operation.accumulate(np.concatenate([memory[place], operand[turns]]), dtype=memory.dtype)
            found[turns], memory[place] = running[:-1], running[-1]
        return found
    for turn in range(counts.max()):
        starts, counts = starts[counts > turn], counts[counts > turn]
        now = order[starts + turn]
        found[now] = memory[places[now]]
        memory[places[now]] = operation(found[now], operand[now])
    return found


def _swap(memory: Array, places: Array, expected: Array, new: Array) -> Array:
    """Each round lets the first thread at each address succeed that can, and those before it fail."""
    found, waiting = np.empty(len(places), memory.dtype), np.arange(len(places))
    while waiting.size:
        found[waiting] = memory[places[waiting]]
        able = waiting[found[waiting] == expected[waiting]]
        changed, firsts = np.unique(places[able], return_index=True)
        if not changed.size:
            break
        memory[changed] = new[winners := able[firsts]]
        at = np.minimum(np.searchsorted(changed, places[waiting]), len(changed) - 1)
        waiting = waiting[(changed[at] == places[waiting]) & (waiting > winners[at])]
    return found


def _flushed(x: Array) -> Array:
    return floats.flushed(x, "f32")


def _applied(memory: Array, places: Array, operation: Any, operands: list[Array], flushes: bool) -> Array:
    if not operation:
        return _swap(memory, places, *operands)
    if flushes and any((_flushed(each) != each).any() for each in (operands[0], memory[places])):
        found = _in_turns(memory, places, lambda old, more: _flushed(_flushed(old) + _flushed(more)), operands[0])
    else:
        found = _in_turns(memory, places, operation, operands[0])
    if memory.dtype == np.float32:
        result = memory[places].astype(np.float64)
        memory.view(np.uint32)[places] = floats.encode(_flushed(result) if flushes else result, "f32")
    return found


@handles("atom", "red")
def atomic(d: InstructionDecoder) -> Step:
    space, which, name = space_of(d), d.choice(*_OPERATIONS), d.type()
    order, count = d.choice("relaxed", "acquire", "release", "acq_rel"), int(d.choice("v2", "v4", "v8")[1:] or 1)
    d.matching(f"{HINTS}|noftz")
    if not which or (name in HALVES and which != "add"):
        raise Unsupported
    operation: Callable[..., Array] = (
        in_doubles(floats.odd_sum, name, "rn", False) if name in HALVES else _OPERATIONS[which]
    )
    at, dtype, number = int(d.base == "atom"), dtype_of(name), d.code.first_number + d.pc
    access, read_address = access_at(d, at, space, count * dtype.itemsize, "updates")
    readers = [[d.read(each, name) for each in d.items(at + index)] for index in range(1, 3 if which == "cas" else 2)]
    results = d.items(0) if at else ()
    writers = [d.write(each, name) for each in results]
    is_read = any(map(d.code.uses.is_read, slots_of(*results)))
    may_unlock = which in ("cas", "exch") or order in ("release", "acq_rel")

    def step(threads: Threads) -> None:
        machine, found = threads.machine, np.empty((count, len(threads.ids)), dtype)
        if machine.races:
            machine.races.release(threads.ids, if_fenced=not may_unlock)
        for piece in machine.memory.locate(threads, access, threads.each(read_address(threads))):
            chosen, buffer, offsets, where = piece.chosen, piece.buffer, piece.offsets, piece.space
            part = threads if chosen is None else threads.where(chosen)
            if where == "shared" and machine.races:
                if which != "exch":
                    machine.races.require_written(part, offsets, access.size)
                machine.races.write(part, offsets, None, access.size, number, SWAP if which == "cas" else ATOMIC)
            elif isinstance(piece, GlobalPiece) and machine.races:
                machine.launch.global_races.write(machine.races, part, piece, None, number, ATOMIC)
            for index in range(count):
                operands = [part.each(each[index](part)) for each in readers]
                flushes = name == "f32" and where == "global"
                old = _applied(buffer.view(dtype), offsets // dtype.itemsize + index, operation, operands, flushes)
                found[index, slice(None) if chosen is None else chosen] = old
        for write, values in zip(writers, found, strict=False):
            write(threads, values)
        machine.has_polled |= is_read
        if is_read and machine.races:
            machine.races.acquire(threads.ids)

    return step
