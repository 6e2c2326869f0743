"""Says which registers each instruction reads and writes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .operands import Address, Negated, Operand, Register, Vector
from .ptx import Instruction

_WRITES_NOTHING = ("st.", "red.", "cp.", "bra", "brx", "stmatrix", "prefetch", "nanosleep", "wmma.store", "call")
_CHOICES = ("selp", "slct", "and.pred", "or.pred")
_LONGEST_GUESS = 4  # instructions that a compiler runs ahead of the condition that may discard their result


def leaves(operand: Operand | None) -> Iterator[Operand]:
    if isinstance(operand, Vector):
        for item in operand.items:
            yield from leaves(item)
    elif isinstance(operand, (Address, Negated)):
        yield from leaves(operand[0])
    elif operand is not None:
        yield operand


def slots_of(*operands: Operand | None) -> tuple[int, ...]:
    return tuple(leaf.slot for operand in operands for leaf in leaves(operand) if isinstance(leaf, Register))


class Flow(NamedTuple):
    results: tuple[int, ...]
    values: tuple[int, ...]
    addresses: tuple[int, ...]


def has_result(instruction: Instruction) -> bool:
    opcode, operands = instruction.opcode, instruction.operands
    is_barrier = instruction.base in ("bar", "barrier") and ".red" not in opcode
    return bool(operands) and not (opcode.startswith(_WRITES_NOTHING) or is_barrier or isinstance(operands[0], Address))


def flow_of(instruction: Instruction) -> Flow:
    first = int(has_result(instruction))
    inputs = instruction.operands[first:]
    return Flow(
        slots_of(*instruction.operands[:first]),
        slots_of(*(each for each in inputs if not isinstance(each, Address))),
        slots_of(*(each for each in inputs if isinstance(each, Address))),
    )


class Uses:
    """Knows the instructions that read each register."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._readers: dict[int, list[Instruction]] = defaultdict(list)
        for each in instructions:
            for slot in slots_of(each.guard, *each.operands[has_result(each) :]):
                self._readers[slot].append(each)

    def is_read(self, slot: int) -> bool:
        return slot in self._readers

    def may_be_discarded(self, slot: int, steps: int = _LONGEST_GUESS) -> bool:
        """Whether its value only feeds a choice, as that of a load which the compiler moved out of an `if` does."""

        def may_discard(reader: Instruction) -> bool:
            if reader.opcode.startswith(_CHOICES) and (
                reader.base != "selp" or slot in slots_of(*reader.operands[1:3])
            ):
                return True
            results = flow_of(reader).results
            is_pure = steps and results and reader.base not in ("ld", "atom")
            return bool(is_pure) and all(self.may_be_discarded(each, steps - 1) for each in results)

        return all(map(may_discard, self._readers.get(slot, ())))

    def is_address_of_byte_atomic(self, slot: int) -> bool:
        """An atomic on one or two bytes is compiled into a load and a bitwise atomic on the word around them."""
        return any(
            each.base in ("atom", "red")
            and slot in flow_of(each).addresses
            and {"cas", "and", "or", "xor"}.intersection(each.opcode.split("."))
            for each in self._readers.get(slot, ())
        )
