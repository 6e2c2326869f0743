"""Reads from a cubin what include/jit_kernel/device/signature.cuh put there. A cubin is a 64-bit ELF file."""

import struct
from typing import NamedTuple

VALUE, CONST_POINTER, POINTER = range(3)

_SYMTAB, _RELA, _REL = 2, 4, 9


class Parameter(NamedTuple):
    kind: int
    code: int  # DLPack's type code, of the value or of the pointer's element
    bits: int  # 0 for a struct or void
    size: int
    alignment: int  # that a pointer must have


class _Section(NamedTuple):
    type: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    entry_size: int


class _Symbol(NamedTuple):
    name: bytes
    section: int
    value: int


class Cubin:
    def __init__(self, data: bytes) -> None:
        self._data = data
        start, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
        self._sections = [_Section(*struct.unpack_from("<4xI8xQQQII8xQ", data, start + i * size)) for i in range(count)]
        table = next(section for section in self._sections if section.type == _SYMTAB)
        names = self._sections[table.link].offset
        self._symbols = [
            _Symbol(data[names + name : data.index(0, names + name)], section, value)
            for name, section, value in self._rows(table, "<I2xHQ")
        ]

    def _rows(self, section: _Section, layout: str) -> list[tuple[int, ...]]:
        starts = range(section.offset, section.offset + section.size, section.entry_size)
        return [struct.unpack_from(layout, self._data, start) for start in starts]

    def _symbol(self, name: bytes) -> _Symbol:
        return next(symbol for symbol in self._symbols if symbol.name == name)

    def parameters(self) -> list[Parameter]:
        symbol = self._symbol(b"jit_kernel_signature")
        section = self._sections[symbol.section]
        start = section.offset + symbol.value - section.address
        _marker, count = struct.unpack_from("<2i", self._data, start)
        return [Parameter(*struct.unpack_from("<5i", self._data, start + 8 + 20 * index)) for index in range(count)]

    def entry_symbol(self) -> bytes:
        """The name by which the driver knows the entry point."""
        pointer = self._symbol(b"jit_kernel_entry")
        tables = (s for s in self._sections if s.type in (_RELA, _REL) and s.info == pointer.section)
        relocations = (row for table in tables for row in self._rows(table, "<Q4xI"))
        return next((self._symbols[target].name for place, target in relocations if place == pointer.value), b"")
