"""Finds from which pointers among a function's parameters, or which variables, each address can have come.

That costs nothing while the kernel runs. Where the code alone leaves a choice, the registers that lead to the address
are followed at run time (following.py). Each then has the value of the pointer that it was computed from, or 0.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from .flow import flow_of, slots_of
from .operands import Address, Constant, Operand, Register, Symbol, Variable, Vector
from .ptx import Instruction

Source = tuple[str, int]  # a parameter and a byte in it, or a variable and -1

_CHOOSES = {"mov": slice(1, 2), "cvta": slice(1, 2), "selp": slice(1, 3), "min": slice(1, 3), "max": slice(1, 3)}
# Shifts and products are among these for the distance between two pointers, which leads from one to the other.
_MOVES_ALONG = dict.fromkeys(("add", "and", "or", "xor", "mul", "mad"), slice(1, 4))
_MOVES_ALONG |= dict.fromkeys(("sub", "shl", "shr", "div"), slice(1, 2))


# Among followed pointers. One that was read from memory may be the end of a tensor, and not the start of the next.
LOST, FROM_MEMORY = -1, 1 << 62


def inputs_of(instruction: Instruction) -> list[Operand]:
    """Returns the operands from which its result can get a pointer."""
    return list(instruction.operands[_CHOOSES.get(instruction.base) or _MOVES_ALONG.get(instruction.base) or slice(0)])


def key_of(parameter: Variable) -> str:
    return f"{parameter.name} {parameter.number}"


class Origins:
    def __init__(self, instructions: Sequence[Instruction], variables: Mapping[str, Variable]) -> None:
        self._variables = variables
        self._known: dict[frozenset[Source], dict[int, frozenset[Source]]] = {}
        self._followed: dict[frozenset[Source], frozenset[int]] = {}
        accesses = (each for each in instructions if not re.search(r"\.(shared|local|param)", each.opcode))
        self._bases = {slot for each in accesses for slot in flow_of(each).addresses}
        self._definitions: dict[int, list[tuple[Instruction, int]]] = defaultdict(list)  # with the place in a vector
        for each in (each for each in instructions if each.operands):
            result = each.operands[0]
            for place, item in enumerate(result.items if isinstance(result, Vector) else (result,)):
                if isinstance(item, Register) and item.bits == 64:
                    self._definitions[item.slot].append((each, place))

    def parameter_at(self, operand: Operand, depth: int = 0) -> Source | None:
        """What this is the address of, if that is a fixed byte of a parameter."""
        if isinstance(operand, Address) and (inner := self.parameter_at(operand.base, depth)):
            return inner[0], inner[1] + operand.offset
        if isinstance(operand, Variable) and operand.space == "param":
            return key_of(operand), 0
        if isinstance(operand, Register) and len(found := self._definitions.get(operand.slot, ())) == 1 and depth < 8:
            definition = next(iter(found))[0]
            step = definition.operands[-1] if definition.base == "add" else Constant(0)
            if definition.base in ("mov", "cvta", "add") and isinstance(step, Constant):
                return self.parameter_at(Address(definition.operands[1], int(step.value)), depth + 1)
        return None

    def is_wide(self, slot: int) -> bool:
        return slot in self._definitions

    def _direct(self, instruction: Instruction, place: int, pointers: frozenset[Source]) -> set[Source]:
        if instruction.base == "ld" and (at := self.parameter_at(instruction.operands[1])):
            return {(at[0], at[1] + 8 * place)} & pointers
        bases = (each.base if isinstance(each, Address) else each for each in inputs_of(instruction))
        named = (self._variables.get(each.name) for each in bases if isinstance(each, Symbol))
        return {(each.name, -1) for each in named if each and each.space != "shared"}

    def _solve(self, pointers: frozenset[Source]) -> dict[int, frozenset[Source]]:
        steps = [
            (
                slot,
                each,
                self._direct(each, place, pointers),
                [r.slot for r in inputs_of(each) if isinstance(r, Register)],
            )
            for slot, found in self._definitions.items()
            for each, place in found
        ]
        sources: dict[int, set[Source]] = defaultdict(set)
        is_changed = True
        while is_changed:
            is_changed = False
            for slot, _, direct, inputs in steps:
                if more := direct.union(*(sources[each] for each in inputs)) - sources[slot]:
                    sources[slot] |= more
                    is_changed = True
        unsure = {slot for slot in list(sources) if not sources[slot]}  # which may also hold some other address
        is_changed = True
        while is_changed:
            is_changed = False
            for slot, each, direct, inputs in steps:
                if slot not in unsure and self._is_unsure(each, direct, [each in unsure for each in inputs], sources):
                    unsure.add(slot)
                    is_changed = True
        return {slot: frozenset(found) for slot, found in sources.items() if slot not in unsure}

    def _is_unsure(
        self, instruction: Instruction, direct: set[Source], inputs: list[bool], sources: dict[int, set[Source]]
    ) -> bool:
        if instruction.base in _CHOOSES:
            is_null = all(isinstance(each, (Constant, Register)) for each in inputs_of(instruction))
            return any(inputs) or not (direct or is_null)
        subtracted = instruction.operands[-1] if instruction.base == "sub" else None
        return (not direct and all(inputs)) or (isinstance(subtracted, Register) and bool(sources.get(subtracted.slot)))

    def of(self, pointers: frozenset[Source]) -> dict[int, frozenset[Source]]:
        """By register, given which bytes of the parameters hold pointers. One that is missing may point anywhere."""
        if pointers not in self._known:
            self._known[pointers] = self._solve(pointers)
        return self._known[pointers]

    def followed(self, pointers: frozenset[Source]) -> frozenset[int]:
        """Returns the registers that lead to an address which has no single origin."""
        if pointers not in self._followed:
            known, found = self.of(pointers), set()
            waiting = [slot for slot in self._bases if len(known.get(slot, ())) != 1]
            while waiting:
                if (slot := waiting.pop()) not in found and self.is_wide(slot):
                    found.add(slot)
                    waiting += (one for each, _ in self._definitions[slot] for one in slots_of(*inputs_of(each)))
            self._followed[pointers] = frozenset(found)
        return self._followed[pointers]
