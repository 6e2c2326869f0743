"""Reads from PTX which variables a kernel uses. The source cannot tell: C++ has too many ways to declare one."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..cuda_source.instances import demangle, without_anonymous

# A function's address means nothing in another library, so kernels that may pass one on must share theirs.
FUNCTION_ADDRESSES = "the addresses of functions"

_WORD = re.compile(r"[%$\w]+")
_DEFINITION = re.compile(
    r"^(?:\.\w+\s+)*?(?:\.(?:entry|func)\s*(?:\([^)]*\)\s*)?(?P<function>[\w$]+)|\.section"
    r"|\.(?P<space>global|const) [^;=]*?\.[a-z]+(?P<bits>\d+) (?P<name>[\w$]+)"
    r"(?:\[(?P<count>\d*)\])?(?P<value>[^;]*);)",
    re.MULTILINE,
)
_OF_THE_COMPILER = re.compile(
    r"jit_kernel_(signature|entry|variable|default)|\$str|__unnamed_|__cudart_|__const_\$|__PRETTY_FUNCTION__"
    r"|__FUNCTION__|__func__|^_ZT[VIST]|\$\d+$"
)
_PASSES_ADDRESS_ON = ("mov", "cvta", "add", "sub", "mad", "selp", "and", "or")
_ONLY_READS = ("ld", "ldu", "prefetch", "setp")


class PtxVariable(NamedTuple):
    size: int
    is_constant: bool  # in constant memory, which only the host writes
    initialiser: str
    element_size: int


def source_name(symbol: str) -> str:
    """Spells a variable as the source does, without the parts of its symbol that differ from build to build."""
    return without_anonymous(demangle(symbol)).replace("jit_kernel_", "")


class PtxSymbols:
    """The functions of some PTX, and its variables in global and constant memory."""

    def __init__(self, ptx: str) -> None:
        self.variables: dict[str, PtxVariable] = {}
        self.functions: dict[str, str] = defaultdict(str)  # all the text after each name
        found = list(_DEFINITION.finditer(ptx))
        for each, end in zip(found, [*(later.start() for later in found[1:]), len(ptx)], strict=False):
            if each["function"]:
                self.functions[each["function"]] += re.sub(r"//.*", "", ptx[each.end() : end])
            elif each["name"]:
                element = int(each["bits"]) // 8
                size, value = element * int(each["count"] or 1), each["value"].strip(" =")
                self.variables[each["name"]] = PtxVariable(size, each["space"] == "const", value, element)

    def initial_bytes(self, symbol: str) -> bytes | None:
        """Returns None if the value is not known before the library is loaded, as an address is not."""
        variable, data = self.variables[symbol], b""
        for word in re.findall(r"[^{},\s]+", variable.initialiser):
            if not re.fullmatch(r"-?\d+|0[fdx][\da-f]+", word, re.IGNORECASE):
                return None
            number = int(word) if word.lstrip("-").isdigit() else int(word[2:], 16)
            data += struct.pack("<Q", number % 2**64)[: variable.element_size]
        return data.ljust(variable.size, b"\0")

    def variables_in(self, function: str) -> list[str]:
        return [word for word in _WORD.findall(self.functions[function]) if word in self.variables]

    def makes_pointer_to(self, symbol: str) -> bool:
        """Whether a function needs the variable's generic address, as it does to store or to compare that."""
        texts = (text for text in self.functions.values() if symbol in text)
        return any("cvta" in _opcodes_on(symbol, _uses_by_operand(text)) for text in texts)

    def _calls_a_pointer(self, name: str) -> bool:
        return ".callprototype" in self.functions.get(name, "")

    def used_by(self, entries: Iterable[str]) -> dict[str, bool]:
        """Returns the symbols of the variables that these kernels may use, each with whether they may write it."""
        used: dict[str, bool] = {}
        waiting, seen = list(entries), set()
        has_only_kernels = len(self.functions) == len(waiting) and not any(map(self._calls_a_pointer, waiting))
        if has_only_kernels and all(map(_OF_THE_COMPILER.search, self.variables)):
            return used
        while waiting:
            name = waiting.pop()
            if name in seen:
                continue
            seen.add(name)
            is_function = name in self.functions
            text = self.functions[name] if is_function else self.variables[name].initialiser
            named = {word for word in _WORD.findall(text) if word in self.variables or word in self.functions}
            waiting += named
            uses = _uses_by_operand(text) if is_function and named else {}
            for symbol in named & self.variables.keys():
                # What another variable points to can be written through that pointer.
                may_write = not self.variables[symbol].is_constant and (not is_function or _may_write(symbol, uses))
                used[symbol] = used.get(symbol, False) or may_write
            functions = named & self.functions.keys()
            opcodes = {opcode for symbol in functions for opcode, _ in uses.get(symbol, ())}
            if (functions and not is_function) or opcodes - {"call"} or self._calls_a_pointer(name):
                used[FUNCTION_ADDRESSES] = True
        return {symbol: may_write for symbol, may_write in used.items() if not _OF_THE_COMPILER.search(symbol)}


def _uses_by_operand(function: str) -> dict[str, list[tuple[str, str]]]:
    """Lists the opcode and the first operand of each instruction that reads a register or a symbol."""
    uses = defaultdict(list)
    for statement in re.sub(r"\.loc\s.*|^\$?\w+:|@!?%?\w+|[{}]", " ", function, flags=re.MULTILINE).split(";"):
        opcode, *rest = statement.split(None, 1) or [""]
        opcode, operands = opcode.partition(".")[0], _WORD.findall("".join(rest))
        has_result = opcode in (*_PASSES_ADDRESS_ON, "ld", "setp")
        for word in operands[has_result:]:
            uses[word].append((opcode, operands[0]))
    return uses


def _opcodes_on(symbol: str, uses: dict[str, list[tuple[str, str]]]) -> set[str]:
    """Follows the variable's address through registers, and returns all that is done with it."""
    holders, waiting, opcodes = {symbol}, [symbol], set()
    while waiting:
        for opcode, result in uses.get(waiting.pop(), ()):
            opcodes.add(opcode)
            if opcode in _PASSES_ADDRESS_ON and result not in holders:
                holders.add(result)
                waiting.append(result)
    return opcodes


def _may_write(symbol: str, uses: dict[str, list[tuple[str, str]]]) -> bool:
    """Any use of its address but a load may lead to a write."""
    return not _opcodes_on(symbol, uses) <= {*_PASSES_ADDRESS_ON, *_ONLY_READS}
