"""A function that is ready to run: its steps, the order in which they are preferred, and its memory's layout."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from . import instructions  # noqa: F401  (which fills HANDLERS)
from .decoder import Decoder, storage
from .faults import Unsupported
from .floats import Array
from .operands import Address, Negated, Operand, Register, Symbol, Variable, Vector
from .origins import Origins
from .ptx import Function, Instruction
from .threads import Step, Threads

if TYPE_CHECKING:
    from .library import Library

# After one of these, some threads may have gone elsewhere, or may be waiting.
_MOVES = frozenset(
    [
        "bra",
        "brx",
        "ret",
        "exit",
        "call",
        "bar",
        "barrier",
        "shfl",
        "vote",
        "match",
        "redux",
        "mma",
        "wmma",
        "ldmatrix",
        "stmatrix",
        "movmatrix",
        "elect",
    ]
)
_WRITES_NOTHING = frozenset({"st", "red", "cp", "bra", "brx", "stmatrix", "prefetch", "nanosleep"})


def leaves(operand: Operand | None) -> Iterator[Operand]:
    if isinstance(operand, Vector):
        for item in operand.items:
            yield from leaves(item)
    elif isinstance(operand, (Address, Negated)):
        yield from leaves(operand[0])
    elif operand is not None:
        yield operand


def _blank(bits: int) -> Array:
    """The value of a register that no thread has written."""
    return np.zeros(1, storage(bits) if bits in (1, 8, 16, 32, 64) else np.uint8)


class Code:
    def __init__(self, library: "Library", function: Function, first_number: int) -> None:
        """`first_number` is that of its first instruction, among those of the library."""
        self.library, self.function, self.first_number = library, function, first_number
        self.instructions = function.body.instructions
        self.steps: list[Step | None] = [None] * len(self.instructions)
        blank = {bits: _blank(bits) for bits in set(function.body.register_bits)}
        self.blank_registers = [*map(blank.__getitem__, function.body.register_bits), _blank(1)]  # the carry is last
        self.register_bytes = sum(each.itemsize for each in self.blank_registers)
        self.read_slots: set[int] = set()
        self.symbols: set[str] = set()
        for each in self.instructions:
            has_result = each.base not in _WRITES_NOTHING and not each.opcode.startswith(
                ("bar.", "barrier.", "wmma.store")
            )
            is_result = (
                has_result and each.operands and not isinstance(each.operands[0], Address) and each.base != "call"
            )
            for leaf in (
                leaf for operand in (each.guard, *each.operands[bool(is_result) :]) for leaf in leaves(operand)
            ):
                if isinstance(leaf, Register):
                    self.read_slots.add(leaf.slot)
                elif isinstance(leaf, Symbol):
                    self.symbols.add(leaf.name)
        self.ends, self.ranks = self._order()
        self.local_offsets, self.local_bytes = self._lay_out()
        self.origins = Origins(self.instructions, library.module.variables)

    def targets(self, instruction: Instruction) -> list[int]:
        """Of a branch."""
        names = [each.name for each in instruction.operands[-1:] if isinstance(each, Symbol)]
        if instruction.base == "brx":
            tables = (
                scope.tables[name] for scope in instruction.scope.chain() for name in names if name in scope.tables
            )
            names = next(tables, [])
        return [pc for pc in map(instruction.scope.label, names) if pc is not None]

    def _order(self) -> tuple[list[int], list[int]]:
        """Where each instruction's run ends, and its rank in reverse postorder.

        Threads with the lowest rank go first, so those that have parted meet again as early as they can.
        """
        count = len(self.instructions)
        jumps = {pc: self.targets(each) for pc, each in enumerate(self.instructions) if each.base in ("bra", "brx")}
        after_moves = (pc + 1 for pc, each in enumerate(self.instructions) if each.base in _MOVES)
        starts = sorted({0, count, *after_moves, *(pc for some in jumps.values() for pc in some)})
        end_of = dict(itertools.pairwise(starts))

        def successors(start: int) -> list[int]:
            last = self.instructions[(end := end_of[start]) - 1]
            goes_on = end < count and (last.guard is not None or last.base not in ("bra", "brx", "ret", "exit"))
            return sorted([*jumps.get(end - 1, ()), *([end] if goes_on else [])])

        finished, seen, stack = [], {0}, [(0, successors(0))]
        while stack:
            if not stack[-1][1]:
                finished.append(stack.pop()[0])
            elif (start := stack[-1][1].pop()) not in seen:
                seen.add(start)
                stack.append((start, successors(start)))
        ranks = [0] * count
        for rank, pc in enumerate(pc for start in reversed(finished) for pc in range(start, end_of[start])):
            ranks[pc] = rank
        return [end for start, end in end_of.items() for _ in range(start, end)], ranks

    def _lay_out(self) -> tuple[dict[Variable, int], int]:
        """The arguments of its calls come first, so that an index past a local array is past the frame."""
        offsets, size = {}, 0
        for space in ("param", "local"):
            for each in (each for each in self.function.body.variables if each.space == space):
                offsets[each] = size = -(-size // each.alignment) * each.alignment
                size += each.size
        return offsets, size

    def decode(self, pc: int) -> Step:
        """Raises `Unsupported`, but only once some thread runs the instruction."""
        instruction = self.instructions[pc]
        decoder = Decoder(self, pc, instruction)
        try:
            step = decoder.step()
        except Unsupported as error:
            step = _refusing(" ".join([instruction.opcode, *(f"of {name}" for name in error.args)]))
        if instruction.guard is not None:
            step = _guarded(step, decoder, moves=instruction.base in _MOVES)
        self.steps[pc] = step
        return step


def _refusing(what: str) -> Step:
    def step(threads: Threads) -> None:
        raise Unsupported(what)

    return step


def _guarded(step: Step, decoder: Decoder, *, moves: bool) -> Step:
    assert decoder.instruction.guard is not None
    guard, following = decoder.read(decoder.instruction.guard, "pred"), decoder.pc + 1

    def guarded(threads: Threads) -> bool | None:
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
