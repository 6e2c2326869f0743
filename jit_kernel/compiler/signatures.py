"""Reads from a cubin and its PTX what include/jit_kernel/device/signature.cuh put there."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..cuda_source.entries import Tail, names_of
from ..specs.interface import DTYPE_NAMES, EntryPoint, Interface, Parameter, Variable, known_class, number, pointer_to

_VALUE, _CONST_POINTER, _POINTER = range(3)
_RECORD = re.compile(rb"jit_kernel_signature::Record<(-?\d+(?:, \d+){6}), ([^\0]*)>\]\0")
_STORES_BY_TMA = re.compile(r"cp\.(reduce\.async\.bulk\.tensor|async\.bulk\.tensor\.\dd\.global)|tensormap\.")
_OF_THE_COMPILER = r"jit_kernel_|\$str|__unnamed_|__cudart_|__const_\$|__PRETTY_FUNCTION__|__FUNCTION__|__func__"

Layouts = dict[tuple[int, int], Parameter]


class NotAKernel(Exception):
    """Its argument is the entry's label."""


class _Record(NamedTuple):
    kind: int
    code: int
    bits: int
    size: int
    alignment: int
    spelling: str

    def value(self) -> Parameter:
        if dtype := DTYPE_NAMES.get((self.code, self.bits)):
            return number(dtype)
        return known_class(self.spelling, self.size) or Parameter("opaque", self.size, self.spelling)

    def parameter(self) -> Parameter:
        return self.value() if self.kind == _VALUE else pointer_to(self.value(), self.alignment, self.kind == _POINTER)


def _records(cubin: bytes) -> dict[int, list[_Record]]:
    """Each entry's, in order."""
    found: dict[int, dict[int, _Record]] = defaultdict(dict)
    for numbers, spelling in _RECORD.findall(cubin):
        entry, index, kind, code, bits, size, alignment = map(int, numbers.split(b","))
        found[entry][index] = _Record(kind, code, bits, size, alignment, spelling.decode(errors="replace").strip())
    return defaultdict(list, {entry: [each[index] for index in sorted(each)] for entry, each in found.items()})


def _pointed_to(ptx: str, pointer: str) -> str:
    found = re.search(rf"\b{pointer} = (?:generic\()?([\w$]+)", ptx)
    return found[1] if found else ""


def _definition(ptx: str, symbol: str) -> str:
    """An entry point's, or "" if there is none of that name."""
    found = re.search(rf"\.entry {re.escape(symbol)}\(([^()]*)\)[^;{{]*(\.pragma[^;]*;\s*)*\{{", ptx)
    return ptx[found.start() : ptx.find("\n}", found.end())] if found else ""


def _read_only_maps(parameter: Parameter) -> Parameter:
    is_written = parameter.is_written and parameter.kind != "tensor_map"
    return parameter._replace(is_written=is_written, fields=tuple(map(_read_only_maps, parameter.fields)))


def _variable(symbol: str, element: _Record, extents: Sequence[_Record]) -> Variable:
    value, shape = element.value(), tuple(extent.size for extent in extents)
    if value.kind == "vector":
        return Variable(symbol, value.fields[0].dtypes[0], (*shape, len(value.fields)))
    if value.kind == "number" or element.spelling.endswith("*"):
        return Variable(symbol, value.dtypes[0] if value.dtypes else "int64", shape)
    return Variable(symbol, "uint8", (*shape, value.size))


def _state_in(ptx: str) -> dict[str, bool]:
    """Without the source, constants cannot be told from variables."""
    names = re.findall(r"(?m)^(?:\.\w+ )?\.(?:global|const) (?:\.\S+ (?:\d+ )?)+([\w$]+)", ptx)
    return {name: True for name in names if not re.search(_OF_THE_COMPILER, name)}


def read(cubin: bytes, ptx: str, tail: Tail, find_layouts: Callable[[], Layouts]) -> Interface:
    """`find_layouts` takes another compile, so it is called only if some parameter is a struct."""
    records, entries = _records(cubin), {}
    parameters = [[record.parameter() for record in records[index]] for index in range(len(tail.entries))]
    layouts = find_layouts() if any(each.kind == "opaque" for some in parameters for each in some) else {}
    for index, (label, described) in enumerate(tail.entries.items()):
        symbol, known = _pointed_to(ptx, f"jit_kernel_entry_{index}"), parameters[index]
        definition = _definition(ptx, symbol)
        if not definition or definition.partition(")")[0].count(".param ") != len(known):
            raise NotAKernel(label)
        for at, each in enumerate(known):
            if each.kind == "opaque" and (layout := layouts.get((index, at))) and layout.size == each.size:
                known[at] = layout
        known = known if _STORES_BY_TMA.search(ptx) else list(map(_read_only_maps, known))
        syncs_grid = "%envreg1" in definition and "trap;" in definition  # as cooperative groups check their workspace
        names = names_of(len(known), described.parameter_names)  # which types do not carry
        named = tuple(each._replace(name=name) for each, name in zip(known, names, strict=True))
        entries[label] = EntryPoint(symbol, named, described.is_plain, syncs_grid)
    variables = {
        name: _variable(_pointed_to(ptx, f"jit_kernel_address_{index}"), records[-1][index], records[-2 - index])
        for index, name in enumerate(tail.variables)
    }
    return Interface(entries, variables, _state_in(ptx) if tail.state is None else tail.state)
