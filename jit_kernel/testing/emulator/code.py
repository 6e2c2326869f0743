"""A function that is ready to run: its steps, the order in which they are preferred, and its memory's layout."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from .floats import Array
from .flow import Uses, leaves
from .operands import Symbol, Variable
from .origins import Origins
from .ptx import Function, Instruction

# After one of these, some threads may have gone elsewhere, or may be waiting.
MOVES = frozenset(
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
_POLLS = re.compile(r"atom\.|ld\.(volatile|acquire|relaxed\.(gpu|sys))")
_LONGEST_POLLING_LOOP = 24  # instructions


def storage(bits: int) -> np.dtype[Any]:
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


def _blank(bits: int) -> Array:
    """The value of a register that no thread has written."""
    return np.zeros(1, storage(bits) if bits in (1, 8, 16, 32, 64) else np.uint8)


class Code:
    def __init__(self, function: Function, variables: Mapping[str, Variable], first_number: int) -> None:
        """`first_number` is that of its first instruction, among those of the library."""
        self.function, self.first_number = function, first_number
        self.instructions = function.body.instructions
        self.steps: list[Any] = [None] * len(self.instructions)  # steps.py makes each when it is first run
        blank = {bits: _blank(bits) for bits in set(function.body.register_bits)}
        self.blank_registers = [*map(blank.__getitem__, function.body.register_bits), _blank(1)]  # the carry is last
        self.register_bytes = sum(each.itemsize for each in self.blank_registers)
        self.uses = Uses(self.instructions)
        operands = (leaf for each in self.instructions for operand in each.operands for leaf in leaves(operand))
        self.symbols = {leaf.name for leaf in operands if isinstance(leaf, Symbol)}
        self.ends, self.ranks = self._order()
        self.local_offsets, self.local_bytes = self._lay_out()
        self.origins = Origins(self.instructions, variables)

    def targets(self, instruction: Instruction) -> list[int]:
        """Of a branch."""
        names = [each.name for each in instruction.operands[-1:] if isinstance(each, Symbol)]
        if instruction.base == "brx":
            tables = (
                scope.tables[name] for scope in instruction.scope.chain() for name in names if name in scope.tables
            )
            names = next(tables, [])
        return [pc for pc in map(instruction.scope.label, names) if pc is not None]

    @functools.cached_property
    def may_wait_for_blocks(self) -> bool:
        """Whether it has a short loop around a read of global memory that other blocks may change."""
        loops = (
            self.instructions[target:pc]
            for pc, each in enumerate(self.instructions)
            for target in (self.targets(each) if each.base == "bra" else ())
            if 0 < pc - target <= _LONGEST_POLLING_LOOP
        )
        return any(_POLLS.match(each.opcode) and ".shared" not in each.opcode for loop in loops for each in loop)

    def _order(self) -> tuple[list[int], list[int]]:
        """Where each instruction's run ends, and its rank in reverse postorder.

        Threads with the lowest rank go first, so those that have parted meet again as early as they can.
        """
        count = len(self.instructions)
        jumps = {pc: self.targets(each) for pc, each in enumerate(self.instructions) if each.base in ("bra", "brx")}
        after_moves = (pc + 1 for pc, each in enumerate(self.instructions) if each.base in MOVES)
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
