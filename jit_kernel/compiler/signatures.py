"""Reads from a cubin and its PTX what include/jit_kernel/device/signature.cuh put there."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..cuda_source.entries import Tail, names_of
from ..specs.dtypes import dtype_named_by
from ..specs.interface import DeviceVariable, EntryPoint, Interface, Parameter, known_class, number, pointer_to
from .ptx_variables import PtxSymbols, source_name

_VALUE, _CONST_POINTER, _POINTER = range(3)
_RECORD = re.compile(rb"jit_kernel_signature::Record<(-?\d+(?:, \d+){6}), ([^\0]*)>\]\0")
_ADDRESS = re.compile(r"jit_kernel_entry_(\d+)(?:::jit_kernel_get\(\))? = (?:generic\()?([\w$]+)")
_STORES_BY_TMA = re.compile(r"cp\.(reduce\.async\.bulk\.tensor|async\.bulk\.tensor\.\dd\.global)|tensormap\.")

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
        if dtype := dtype_named_by(self.code, self.bits):
            return number(dtype)
        return known_class(self.spelling, self.size) or Parameter("opaque", self.size, self.spelling)

    def parameter(self) -> Parameter:
        return self.value() if self.kind == _VALUE else pointer_to(self.value(), self.alignment, self.kind == _POINTER)


def _records(cubin: bytes) -> dict[int, list[_Record]]:
    """Returns the records of each entry, in order."""
    found: dict[int, dict[int, _Record]] = defaultdict(dict)
    for numbers, spelling in _RECORD.findall(cubin):
        entry, index, kind, code, bits, size, alignment = map(int, numbers.split(b","))
        found[entry][index] = _Record(kind, code, bits, size, alignment, spelling.decode(errors="replace").strip())
    return defaultdict(list, {entry: [each[index] for index in sorted(each)] for entry, each in found.items()})


def _read_only_maps(parameter: Parameter) -> Parameter:
    is_written = parameter.is_written and parameter.kind != "tensor_map"
    return parameter._replace(is_written=is_written, fields=tuple(map(_read_only_maps, parameter.fields)))


def _variable(symbol: str, element: _Record, extents: Sequence[_Record]) -> DeviceVariable:
    value, shape = element.value(), tuple(extent.size for extent in extents)
    if value.kind == "vector":
        return DeviceVariable(symbol, value.fields[0].dtypes[0], (*shape, len(value.fields)))
    if value.kind == "number" or element.spelling.endswith("*"):
        return DeviceVariable(symbol, value.dtypes[0] if value.dtypes else "int64", shape)
    return DeviceVariable(symbol, "uint8", (*shape, value.size))


def read(cubin: bytes, ptx: str, tail: Tail, find_layouts: Callable[[], Layouts]) -> Interface:
    """`find_layouts` takes another compile, so it is called only if some parameter is a struct."""
    records, symbols, entries = _records(cubin), PtxSymbols(ptx), {}
    parameters = [[record.parameter() for record in records[index]] for index in range(len(tail.entries))]
    layouts = find_layouts() if any(each.kind == "opaque" for some in parameters for each in some) else {}
    addresses, kernels = dict(_ADDRESS.findall(ptx)), set(re.findall(r"\.entry ([\w$]+)\(", ptx))
    stores_by_tma = bool(_STORES_BY_TMA.search(ptx))
    for index, (name, described) in enumerate(tail.entries.items()):
        symbol, known = addresses.get(str(index), ""), parameters[index]
        definition = symbols.functions.get(symbol, "") if symbol in kernels else ""
        if "{" not in definition or definition.partition(")")[0].count(".param ") != len(known):
            raise NotAKernel(name.label)
        names = names_of(len(known), described.parameter_names)  # which types do not carry
        for at, each in enumerate(known):
            layout = layouts.get((index, at))
            each = layout if layout and each.kind == "opaque" and layout.size == each.size else each
            each = each if stores_by_tma else _read_only_maps(each)
            default = f"jit_kernel_default_{index}_{at}"
            value = symbols.initial_bytes(default) if default in symbols.variables else None
            known[at] = each._replace(name=names[at], default=None if value is None else value.hex())
        syncs_grid = "%envreg1" in definition and "trap;" in definition  # as cooperative groups check their workspace
        entries[name.label] = EntryPoint(symbol, tuple(known), described.is_plain, syncs_grid)
    variables = {
        name: _variable(symbols.variables_in(f"jit_kernel_address_{index}")[0], records[-1][index], records[-2 - index])
        for index, name in enumerate(tail.variables)
    }
    state: dict[str, bool] = {}
    for symbol, may_write in symbols.used_by({entry.symbol for entry in entries.values()}).items():
        name_in_source = source_name(symbol)
        # Under nvcc, an extension's kernels all see a constant at one address.
        if name_in_source not in tail.constants or (tail.is_literal and symbols.makes_pointer_to(symbol)):
            state[name_in_source] = state.get(name_in_source, False) or may_write
    return Interface(entries, variables, state)
