"""Parses PTX. A function's body is parsed when it is first needed, since a module may have many."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import operands
from .operands import NAME, Operand, Register, Symbol, Variable

_COMMENT = re.compile(r'("[^"\n]*")|//.*|/\*(?s:.*?)(?:\*/|\Z)')
_OUTER = re.compile(
    r'\s*(?:\.file\s+(\d+)\s+"([^"\n]*)".*|\.(?:version|target|address_size)\b.*'
    r"|((?:[^;{=]|=[^;]*)*)([;{]|\Z))"
)
_INNER = re.compile(rf"\s*(?:\.loc\b(.*)|([{{}}])|({NAME})\s*:(?!:)|([^;]*)(?:;|\Z))")
_HEAD = re.compile(rf"\.(entry|func)\b\s*(?:\.attribute\(\S*\)\s*)?(?:\(([^()]*)\))?\s*({NAME})\s*(?:\(([^()]*)\))?")
_VARIABLE = re.compile(
    rf"(?:\.(?:visible|weak|extern|common)\s+)?\.(global|const|shared|local|param)\b([^=]*?)"
    rf"(?<![\w$.%])({NAME})\s*((?:\[\s*\d{{0,12}}\s*\]\s*)*)(?:=(.*))?",
    re.DOTALL,
)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?\s*{NAME})\s+)?([\w.:]+)(.*)", re.DOTALL)
_TYPE = re.compile(r"\.(?:(pred)|(?:[bsuf]|bf)(8|16|32|64|128)(x2)?)\b")

Line = tuple[int, int]  # a file's number, and a line of it


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Operand | None
    lines: tuple[Line, ...]  # where it stands, then where that was inlined, and so on
    scope: "Scope"

    @property
    def base(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(eq=False)
class Scope:
    outer: "Scope | None" = None
    names: dict[str, Operand] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # %r<9> is "%r": (9, bits)
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)  # of labels, for brx.idx

    def chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer

    def label(self, name: str) -> int | None:
        return next((scope.labels[name] for scope in self.chain() if name in scope.labels), None)


def _bits(qualifiers: str) -> int:
    found = _TYPE.search(qualifiers)
    return 0 if not found else 1 if found[1] else int(found[2]) * (2 if found[3] else 1)


def variable(text: str, number: int = 0) -> Variable | None:
    found = _VARIABLE.fullmatch(text.strip())
    if not found or (element := _bits(found[2]) // 8) == 0:
        return None
    vector, alignment = re.search(r"\.v([248])\b", found[2]), re.search(r"\.align\s+(\d{1,6})", found[2])
    extents = [int(extent.strip() or 0) for extent in re.findall(r"\[([^\]]*)\]", found[4])]
    unit, initialiser = element * (int(vector[1]) if vector else 1), (found[5] or "").strip()
    size = unit * math.prod(extents) or element * (initialiser.count(",") + bool(initialiser))
    aligned_to = int(alignment[1]) if alignment and ".ptr" not in found[2] else unit
    return Variable(found[3], found[1], size, aligned_to or 1, element, initialiser, number)


class Body:
    """A function's instructions, registers and variables."""

    def __init__(self, text: str, parameters: list[Variable]) -> None:
        self.instructions: list[Instruction] = []
        self.register_bits: list[int] = []
        self.variables: list[Variable] = []
        self._scope = Scope(names={each.name: each for each in parameters})
        self._inlined_at: dict[tuple[str, ...], tuple[Line, ...]] = {}
        lines: tuple[Line, ...] = ()
        last_label = ""
        for location, brace, label, statement in _INNER.findall(text):
            if location:
                lines = self._located(location)
            elif brace:
                self._scope = Scope(self._scope) if brace == "{" else self._scope.outer or self._scope
            elif label:
                self._scope.labels[last_label := label] = len(self.instructions)
            elif statement.startswith("."):
                self._declare(statement, last_label)
            elif statement.strip():
                self.instructions.append(self._instruction(statement.strip(), lines))
        self.instructions.append(Instruction("ret", (), None, lines, self._scope))

    def _located(self, text: str) -> tuple[Line, ...]:
        places = re.findall(r"(?:^|inlined_at)\s+(\d{1,9})\s+(\d{1,9})\s+(\d+)", text)
        if not places:
            return ()
        own, *outer = ((int(file), int(line)) for file, line, _ in places)
        chain = (own, *self._inlined_at.get(places[-1], outer)) if outer else (own,)
        self._inlined_at[places[0]] = chain[-50:]
        return chain

    def _new_register(self, bits: int) -> Register:
        self.register_bits.append(bits)
        return Register(len(self.register_bits) - 1, bits)

    def _declare(self, statement: str, last_label: str) -> None:
        if found := re.match(r"\.reg\s*(\.\w+)\s+(?!\.)(.*)", statement, re.DOTALL):
            for name, count in re.findall(rf"({NAME})\s*(?:<\s*(\d{{1,9}})\s*>)?", found[2]):
                if count:
                    self._scope.ranges[name] = int(count), _bits(found[1])
                else:
                    self._scope.names[name] = self._new_register(_bits(found[1]))
        elif statement.startswith(".branchtargets"):
            self._scope.tables[last_label] = re.findall(NAME, statement.removeprefix(".branchtargets"))
        elif declared := variable(statement, len(self.variables) + 1):
            self.variables.append(declared)
            self._scope.names[declared.name] = declared

    def _lookup(self, name: str) -> Operand:
        for scope in self._scope.chain():
            if name in scope.names:
                return scope.names[name]
            for digits in range(1, min(len(name) - len(name.rstrip("0123456789")), 9) + 1):
                count, bits = scope.ranges.get(name[:-digits], (0, 0))
                if int(name[-digits:]) < count:
                    return scope.names.setdefault(name, self._new_register(bits))
        return Symbol(name)

    def _instruction(self, statement: str, lines: tuple[Line, ...]) -> Instruction:
        if not (found := _INSTRUCTION.fullmatch(statement)):
            return Instruction(statement[:60], (), None, lines, self._scope)
        guard = operands.parse(found[1], self._lookup) if found[1] else None
        parsed = tuple(operands.parse(each, self._lookup) for each in operands.split(found[3]))
        return Instruction(found[2], parsed, guard, lines, self._scope)


@dataclass(eq=False)
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    directives: str  # such as .maxntid
    text: str

    @functools.cached_property
    def body(self) -> Body:
        return Body(self.text, self.results + self.parameters)


def _variables(text: str | None) -> list[Variable]:
    """One that cannot be read has no name, so an instruction that uses it is refused."""
    return [variable(each) or Variable("", "param", 8, 8) for each in operands.split(text or "")]


class PtxModule:
    def __init__(self, text: str) -> None:
        self.files: dict[int, str] = {}
        self.functions: dict[str, Function] = {}
        self.variables: dict[str, Variable] = {}
        text, at = _COMMENT.sub(lambda found: found[1] or " ", text), 0
        while at < len(text):
            found = _OUTER.match(text, at)
            assert found
            at = found.end()
            if found[1]:
                self.files[int(found[1])] = found[2]
            elif found[4] == "{":
                start, at = at, _after_braces(text, at)
                if head := _HEAD.search(found[3]):
                    parts = _variables(head[2]), _variables(head[4]), found[3][head.end() :], text[start : at - 1]
                    self.functions[head[3]] = Function(head[3], *parts)
            elif found[3] and (declared := variable(found[3])):
                self.variables[declared.name] = declared


def _after_braces(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.end()
    return len(text) + 1
