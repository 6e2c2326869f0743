"""Makes the function that runs an instruction, with its guard."""

import numpy as np

from . import instructions  # noqa: F401  (which fills HANDLERS)
from .code import MOVES, Code
from .decoder import InstructionDecoder
from .doubts import doubts_of
from .faults import Unsupported
from .flow import slots_of
from .following import with_doubts, with_pointers
from .library import Library
from .machine import Step, Threads


def decode(library: Library, code: Code, pc: int) -> Step:
    """Raises `Unsupported`, but only once some thread runs the instruction."""
    instruction = code.instructions[pc]
    decoder = InstructionDecoder(library, code, pc, instruction)
    try:
        step = with_pointers(with_doubts(decoder.step(), decoder), decoder)
    except Unsupported as error:
        step = _refusing(" ".join([instruction.opcode, *(f"of {name}" for name in error.args)]))
    if instruction.guard is not None:
        step = _guarded(step, decoder, moves=instruction.base in MOVES)
    code.steps[pc] = step
    return step


def _refusing(what: str) -> Step:
    def step(threads: Threads) -> None:
        raise Unsupported(what)

    return step


def _guarded(step: Step, decoder: InstructionDecoder, *, moves: bool) -> Step:
    assert decoder.instruction.guard is not None
    guard, following = decoder.read(decoder.instruction.guard, "pred"), decoder.pc + 1
    slots = slots_of(decoder.instruction.guard)

    def guarded(threads: Threads) -> bool | None:
        if threads.frame.doubts:
            threads.machine.doubts.use(threads.ids, doubts_of(threads, slots))
        is_on = guard(threads)
        if (count := np.count_nonzero(is_on)) == len(is_on):
            return step(threads)
        if not count:
            return None
        others = threads.where(~is_on) if moves else None
        if not step(threads.where(is_on)) or not others:
            return None
        threads.machine.resume(others, following)
        return True

    return guarded
