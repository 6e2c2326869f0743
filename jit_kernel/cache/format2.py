"""Opens the cubins of cache format 2, which hold their one entry point's signature as an ELF variable.

They are no longer written, and serve only where nothing can be built.
"""

import io
import json
import struct
from dataclasses import replace
from typing import Any

from ..once import no_fork
from ..specs.dtypes import dtype_named_by
from ..specs.flags import SEARCH_OPTIONS, Option, values_of
from ..specs.interface import EntryPoint, Interface, Parameter, number
from ..specs.spec import DEVICE_FLAGS, PRELUDE, SIGNATURE, KernelSpec, Spec
from .headers import scan
from .key import describe_code, key_from

_NVRTC = f"{PRELUDE.parent}/../nvrtc"
# A key covered our headers around a user's kernel, as they were then: (name as included, path, SHA-256).
_BEFORE = (
    ("prelude.cuh", str(PRELUDE), "fbca9206fe23a0248120f22426486e29d563692ab912780d86403c7c119296e1"),
    ("../nvrtc/float.h", f"{_NVRTC}/float.h", "3a35b53badb7f460428c1e636eddf341d10d0aa90206f8de845146f795200b34"),
    ("../nvrtc/math.h", f"{_NVRTC}/math.h", "42e92fe601a944f985e68878df14c6b848b38c118ce2decf0f205afa0f6be69f"),
    ("../nvrtc/stdint.h", f"{_NVRTC}/stdint.h", "b0d45389e4e311824fd1537dbfca2fab2787aa29fb53818d7af282e8b2dd70dc"),
    ("limits.h", f"{_NVRTC}/limits.h", "0afd9886bc97da6968db42a2a6627afd9563bf2e42b13fea826690f6c6b20b0f"),
)
_AFTER = ("signature.cuh", str(SIGNATURE), "a1155dd406291ed4a992bd63aaebd2363f4cb39ed42036fcbffebbb466623ba9")
_VALUE, _POINTER = 0, 2


def key(spec: Spec) -> str:
    options = list(replace(spec, lineinfo=False).cuda_options)
    files, folders = (
        [*values_of(options, "-include"), *map(str, spec.device.files)],
        values_of(options, *SEARCH_OPTIONS),
    )
    found = scan(files, spec.device.texts, folders)
    trail, paths = json.loads(found.trail_json), list(found.stamps)
    if isinstance(spec, KernelSpec):
        # Ours stood after the forced includes, and between the files and the texts.
        forced, of_files = scan(values_of(options, "-include"), (), folders), scan(files, (), folders)
        for ours, earlier in (([_AFTER], of_files), (_BEFORE, forced)):
            at = len(json.loads(earlier.trail_json))
            trail[at:at] = ([name, sha256] for name, _, sha256 in ours)
            paths[len(earlier.stamps) : len(earlier.stamps)] = (path for _, path, _ in ours)
        options += [Option("-D", f"JIT_KERNEL_ENTRY={spec.entry.label}"), Option("-include", "")]
    options += [Option("", "-lineinfo")] if spec.lineinfo else []
    return key_from(
        spec, {"device": describe_code(DEVICE_FLAGS, options, json.dumps(trail))}, paths, found.uses_ffi_cpp
    )


def _parameter(kind: int, code: int, bits: int, size: int, alignment: int) -> Parameter:
    dtype = dtype_named_by(code, bits)
    if kind != _VALUE:
        return Parameter("pointer", size, "", (dtype,) if dtype else (), alignment, kind == _POINTER)
    return number(dtype) if dtype else Parameter("opaque", size)


def interface(label: str, cubin: bytes) -> Interface:
    """The format has neither the parameters' names nor the layouts of structs, which can only be given as bytes."""
    with no_fork:
        from elftools.elf.elffile import ELFFile

    elf = ELFFile(io.BytesIO(cubin))
    table: Any = elf.get_section_by_name(".symtab")
    [signature], [pointer] = map(table.get_symbol_by_name, ("jit_kernel_signature", "jit_kernel_entry"))
    section = elf.get_section(signature["st_shndx"])
    data = section.data()[signature["st_value"] - section["sh_addr"] :]
    _marker, count = struct.unpack_from("<2i", data)
    parameters = (_parameter(*struct.unpack_from("<5i", data, 8 + 20 * index)) for index in range(count))

    # The relocation of that pointer names the entry point.
    tables: list[Any] = [each for each in elf.iter_sections() if each["sh_type"] in ("SHT_REL", "SHT_RELA")]
    relocations = (row for each in tables if each["sh_info"] == pointer["st_shndx"] for row in each.iter_relocations())
    target = next(row["r_info_sym"] for row in relocations if row["r_offset"] == pointer["st_value"])
    return Interface({label: EntryPoint(table.get_symbol(target).name, tuple(parameters))}, {}, {"any": True})
