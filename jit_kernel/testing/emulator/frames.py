"""One call of a function, for all the threads that make it from one place."""

from collections.abc import Mapping

from .code import Code
from .floats import Array
from .library import Library
from .operands import Operand, Register, Symbol, Variable
from .origins import Source, key_of
from .regions import LOCAL_WINDOW, Region, SharedLayout

MOST_NESTED_CALLS = 256


class Frame:
    def __init__(
        self,
        library: Library,
        shared_layout: SharedLayout,
        code: Code,
        parameters: Mapping[Variable, int],
        pointers: Mapping[Source, list[Region]],
        caller: "tuple[Frame, int] | None" = None,
    ) -> None:
        """`parameters` are their addresses, and `caller` has the place of the call."""
        self.library, self._shared_layout, self.code, self.caller = library, shared_layout, code, caller
        self.registers = list(code.blank_registers)
        self.path: tuple[int, ...] = (*caller[0].path, caller[0].code.ranks[caller[1]]) if caller else ()
        self.local_start: int = -(-caller[0].local_end // 32) * 32 if caller else 0
        self.local_end: int = self.local_start + code.local_bytes
        self._callees: dict[tuple[int, Code], Frame] = {}
        self._threads_inside = 0
        self._regions: dict[tuple[type, Operand], list[Region] | None] = {}
        self._parameters, self._given = parameters, pointers
        self._origins = code.origins.of(frozenset(pointers))
        self.followed = code.origins.followed(frozenset(pointers))
        # By register, for all threads of the batch. A register that has none is missing.
        self.doubts: dict[int, Array] = {}
        self.pointers: dict[int, Array] = {}

    def address_of(self, named: Variable | Symbol) -> int:
        """In its own state space, except that those in local memory and of parameters are generic."""
        if isinstance(named, Symbol):
            variable = self.library.module.variables.get(named.name)
            if not variable or variable.space != "shared":
                return self.library.address_of(named.name)
            named = variable
        if named.space == "shared":
            return self._shared_layout.offsets[named]
        if named in self._parameters:
            return self._parameters[named]
        return LOCAL_WINDOW + self.local_start + self.code.local_offsets[named]

    def regions(self, base: Operand) -> list[Region] | None:
        """Those that an address from this operand must lie in, or None if it may lie in any."""
        if (key := (type(base), base)) not in self._regions:
            self._regions[key] = self._find_regions(base)
        return self._regions[key]

    def _find_regions(self, base: Operand) -> list[Region] | None:
        library = self.library
        if isinstance(base, Symbol) and base.name in library.module.variables:
            return [library.region(base.name)]
        if not isinstance(base, Register) or base.slot not in self._origins:
            return None
        found = (self._given.get(each) or [library.region(each[0])] for each in sorted(self._origins[base.slot]))
        return [region for some in found for region in some]

    def enter(self, pc: int, code: Code, given: list[Variable], count: int) -> "Frame":
        """For that many threads. The callee's results and parameters are these variables of the caller's."""
        if (pc, code) not in self._callees:
            pairs = list(zip([*code.function.results, *code.function.parameters], given, strict=False))
            addresses = {inner: self.address_of(outer) for inner, outer in pairs}
            names, pointers = {key_of(outer): key_of(inner) for inner, outer in pairs}, {}
            for each in self.code.instructions[max(pc - 200, 0) : pc]:
                at = self.code.origins.parameter_at(each.operands[0]) if each.opcode.startswith("st.param") else None
                if at and at[0] in names and (regions := self.regions(each.operands[1])):
                    pointers[names[at[0]], at[1]] = regions
            self._callees[pc, code] = Frame(self.library, self._shared_layout, code, addresses, pointers, (self, pc))
        frame = self._callees[pc, code]
        frame._threads_inside += count
        return frame

    def leave(self, count: int) -> "tuple[Frame, int] | None":
        """Where those threads go on. Recursion would leave a whole tree of frames behind, so deep ones are dropped."""
        self._threads_inside -= count
        if self.caller and not self._threads_inside and len(self.path) > 3:
            del self.caller[0]._callees[self.caller[1], self.code]
        return self.caller
