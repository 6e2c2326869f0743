"""Opens the cubins of cache format 2, which hold their one entry point's signature as an ELF variable."""

import struct
from typing import NamedTuple

from ..specs.interface import DTYPE_NAMES, EntryPoint, Parameter, number
from ..specs.spec import PRELUDE, SIGNATURE, Spec
from .headers import Frozen
from .key import fingerprint_with

# Its keys covered our headers around a user's kernel, as they were then.
_PRELUDE = (
    Frozen("prelude.cuh", str(PRELUDE), "fbca9206fe23a0248120f22426486e29d563692ab912780d86403c7c119296e1"),
    *(
        Frozen(name, f"{PRELUDE.parent}/../nvrtc/{name.rpartition('/')[2]}", digest)
        for name, digest in {
            "../nvrtc/float.h": "3a35b53badb7f460428c1e636eddf341d10d0aa90206f8de845146f795200b34",
            "../nvrtc/math.h": "42e92fe601a944f985e68878df14c6b848b38c118ce2decf0f205afa0f6be69f",
            "../nvrtc/stdint.h": "b0d45389e4e311824fd1537dbfca2fab2787aa29fb53818d7af282e8b2dd70dc",
            "limits.h": "0afd9886bc97da6968db42a2a6627afd9563bf2e42b13fea826690f6c6b20b0f",
        }.items()
    ),
)
_SIGNATURE = Frozen("signature.cuh", str(SIGNATURE), "a1155dd406291ed4a992bd63aaebd2363f4cb39ed42036fcbffebbb466623ba9")

_SYMTAB, _RELA, _REL = 2, 4, 9
_VALUE, _POINTER = 0, 2


class _Section(NamedTuple):
    type: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    entry_size: int


def key(spec: Spec) -> str:
    if not spec.entry:
        return fingerprint_with(spec).key
    return fingerprint_with(
        spec, [("-D", f"JIT_KERNEL_ENTRY={spec.entry}"), ("-include", "")], _PRELUDE, [_SIGNATURE]
    ).key


def _parameter(kind: int, code: int, bits: int, size: int, alignment: int) -> Parameter:
    dtypes = (DTYPE_NAMES[code, bits],) if (code, bits) in DTYPE_NAMES else ()
    if kind != _VALUE:
        return Parameter("pointer", size, "", dtypes, alignment, kind == _POINTER)
    return number(*dtypes) if dtypes else Parameter("opaque", size)


def entry_point(cubin: bytes) -> EntryPoint:
    """Its parameters have no names."""

    def rows(section: _Section, layout: str) -> list[tuple[int, ...]]:
        starts = range(section.offset, section.offset + section.size, section.entry_size)
        return [struct.unpack_from(layout, cubin, start) for start in starts]

    start, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = [_Section(*struct.unpack_from("<4xI8xQQQII8xQ", cubin, start + i * size)) for i in range(count)]
    table = next(section for section in sections if section.type == _SYMTAB)
    symbols, strings = rows(table, "<I2xHQ"), sections[table.link].offset
    names = [cubin[strings + name : cubin.index(0, strings + name)].decode() for name, _, _ in symbols]

    _, section, address = symbols[names.index("jit_kernel_signature")]
    start = sections[section].offset + address - sections[section].address
    _marker, count = struct.unpack_from("<2i", cubin, start)
    parameters = tuple(_parameter(*struct.unpack_from("<5i", cubin, start + 8 + 20 * index)) for index in range(count))

    _, section, address = symbols[names.index("jit_kernel_entry")]  # a pointer, whose relocation names the entry point
    relocations = (
        row for each in sections if each.type in (_RELA, _REL) and each.info == section for row in rows(each, "<Q4xI")
    )
    return EntryPoint(next(names[target] for place, target in relocations if place == address), parameters)
