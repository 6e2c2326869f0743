"""A loaded module of PTX: its variables, and its functions as they get used."""

import linecache
import re
import threading
from collections.abc import Mapping

import numpy as np

from . import operands
from .code import Code
from .operands import NAME, Variable
from .ptx import PtxModule
from .regions import Region

_FIRST_FUNCTION = 0x1000  # where function pointers start
_OF_OTHERS = re.compile(
    r"/(cccl|cub|thrust|cuda|cutlass|cute|crt|cooperative_groups|nvidia|torch|jit_kernel/(device|standard))[/.-]"
)


class Library:
    def __init__(self, ptx: str, resources: Mapping[str, Mapping[str, int]]) -> None:
        self.module, self.resources = PtxModule(ptx), resources
        self.heap: list[Region] = []  # from malloc
        self._functions = list(self.module.functions)
        self._codes: dict[str, Code] = {}
        self._regions: dict[str, Region] = {}
        self._reached: dict[str, tuple[list[Code], list[Variable]]] = {}
        self._lock = threading.RLock()

    def has(self, name: str) -> bool:
        return name in self.module.variables or name in self.module.functions

    def code(self, name: str) -> Code:
        with self._lock:
            if name not in self._codes:
                numbered = sum(len(each.instructions) for each in self._codes.values())
                self._codes[name] = Code(self.module.functions[name], self.module.variables, numbered)
            return self._codes[name]

    def code_at(self, address: int) -> Code | None:
        index = address - _FIRST_FUNCTION
        return self.code(self._functions[index]) if 0 <= index < len(self._functions) else None

    def reached_from(self, name: str) -> tuple[list[Code], list[Variable]]:
        """The functions that an entry point may call, and the variables in shared memory that those have."""
        if name not in self._reached:
            codes, shared, waiting, seen = [], [], [name], {name}
            while waiting:
                symbols: set[str] = set()
                each = waiting.pop()
                if (variable := self.module.variables.get(each)) is not None:
                    symbols = set(re.findall(NAME, variable.initialiser))
                    shared += [variable] if variable.space == "shared" else []
                elif each in self.module.functions:
                    codes.append(self.code(each))
                    symbols = codes[-1].symbols
                    shared += (own for own in codes[-1].function.body.variables if own.space == "shared")
                waiting += sorted(symbols - seen)
                seen |= symbols
            self._reached[name] = codes, shared
        return self._reached[name]

    def address_of(self, name: str) -> int:
        return (
            self.region(name).start if name in self.module.variables else _FIRST_FUNCTION + self._functions.index(name)
        )

    def regions(self) -> list[Region]:
        return [*self._regions.values(), *self.heap]

    def region(self, name: str) -> Region:
        with self._lock:
            if name not in self._regions:
                variable = self.module.variables[name]
                region = self._regions[name] = Region.allocated(
                    f"the variable {name}", variable.size, variable.alignment
                )
                words = [
                    self._word(each, variable) for each in operands.split(re.sub("[{}]", "", variable.initialiser))
                ]
                region.bytes.view(f"u{variable.element_size}")[: len(words)] = np.array(words, np.uint64)
            return self._regions[name]

    def _word(self, text: str, variable: Variable) -> int:
        """Of an initialiser: a number, an address, or as in 0xFF00(name) one byte of an address."""
        if found := re.fullmatch(r"0x(FF(?:00)*)\((.*)\)", text):
            return self._word(found[2], variable) >> 4 * (len(found[1]) - 2) & 0xFF
        if (number := operands.constant(text)) is not None:
            is_decimal = isinstance(number.value, float)
            return (
                int(np.array(number.value, f"f{variable.element_size}").view(f"u{variable.element_size}"))
                if is_decimal
                else int(number.value) % 2**64
            )
        found = re.fullmatch(rf"(?:generic\()?({NAME})\)?\s*(?:\+\s*(\d+))?", text)
        if not found or not self.has(found[1]):
            raise NotImplementedError(f"the emulator cannot read {text} in the initialiser of {variable.name}")
        return self.address_of(found[1]) + int(found[2] or 0)

    def source_of(self, number: int) -> tuple[str, str]:
        """Where an instruction comes from, and that line quoted. For a library's code, that is where it was called."""
        code = next(each for each in self._codes.values() if 0 <= number - each.first_number < len(each.instructions))
        earlier = reversed(code.instructions[: number - code.first_number + 1])
        lines = next((each.lines for each in earlier if each.lines and each.lines[0][1]), None)
        if not lines:
            return f"an unknown line of {code.function.name}", ""
        places = [(self.module.files.get(file, "?"), line) for file, line in lines]
        file, line = next((place for place in places if not _OF_OTHERS.search(place[0])), places[-1])
        linecache.checkcache(file)
        text = linecache.getline(file, line).strip()[:200]
        return f"{file}:{line}", f"\n    {text}" if text else ""
