"""What an installed library holds in place of machine code: a description of each CUDA file, and its sources.

Each is a piece: a mark, a digest, a size and zlib's bytes. Pieces are found by their mark, so they outlast `strip`.
A later format may change what a description says, but not that framing.
"""

import json
import re
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..cache.entry import digest
from ..compiler.host_code import table_of
from ..errors import CacheError
from ..once import cache_once
from ..specs.flags import Option
from ..specs.spec import InstancesSpec, PackagedSpec, Row, SourceCode
from .archive import relocated, write_below

FORMAT = 1  # of a description, and of all that include/jit_kernel/host_half/package.cc and Python tell each other

_UNIT, _SOURCE = b"jit-kernel unit\1", b"jit-kernel file\1"
_HEAD = struct.Struct("<16s64sxQ")
_START = re.compile(rb"jit-kernel (?:unit|file)\x01[0-9a-f]{64}\0")


def require_known_format(library: Path, version: int) -> None:
    if version > FORMAT:
        raise CacheError(
            f"{library} was built by a later jit-kernel (package format {version}, and this release reads up to "
            f"{FORMAT}); upgrade with `pip install -U jit-kernel`"
        )


@dataclass(frozen=True)
class EmbeddedUnit:
    digest: str
    spec: PackagedSpec
    rows: list[Row]
    files: dict[str, str]  # the digest of each, by the path that it had at the build

    def instances(self, rows: Sequence[Row]) -> PackagedSpec:
        return self.spec.narrowed_to(rows)


def _piece(mark: bytes, name: str, data: bytes) -> bytes:
    packed = zlib.compress(data, 1)
    return _HEAD.pack(mark, name.encode(), len(packed)) + packed


def assembly(
    spec: InstancesSpec, key: str, unit: str, rows: Sequence[Row], sources: Iterable[str], folder: Path
) -> str:
    """Returns the text that embeds a unit, and writes what that includes into `folder`.

    `key` must not depend on where the sources lie, so that a cache outlasts a new install of the same package.
    """
    contents = {path: Path(path).read_bytes() for path in sorted(sources)}
    files = {path: digest(data) for path, data in contents.items()}
    name = digest(json.dumps([key, rows, sorted(files.values())]).encode())
    description = {"format": FORMAT, "markers": spec.markers, "file": str(spec.files[0]), "flags": spec.cuda_flags}
    description |= {"arch_specific": spec.arch_specific, "rows": rows, "files": files}
    (folder / name).write_bytes(_piece(_UNIT, name, json.dumps(description).encode()))
    lines = [
        '.section jit_kernel_units,"aw"',
        ".balign 8",
        f".quad {table_of(unit)}, {len(rows)}, 0, 1f + {len(_UNIT)}",
    ]
    lines += [".section .rodata", "1:", f'.incbin "{name}"', ".balign 4"]
    by_digest = {files[path]: data for path, data in contents.items()}
    lines += (f".long jit_kernel_{each} - ." for each in by_digest)  # or the linker might drop them as unused
    for each, data in by_digest.items():  # the linker keeps one copy of a header that many files share
        (folder / each).write_bytes(_piece(_SOURCE, each, data))
        symbol = f"jit_kernel_{each}"
        lines += [f'.section .rodata.{symbol},"aG",%progbits,{symbol},comdat', f".weak {symbol}", f".hidden {symbol}"]
        lines += [f"{symbol}:", f'.incbin "{each}"']
    return "\n".join([*lines, '.section .note.GNU-stack,"",%progbits\n'])


def _unit(library: Path, name: str, description: dict[str, Any]) -> EmbeddedUnit:
    require_known_format(library, description["format"])
    spec = PackagedSpec(
        markers=tuple(description["markers"]),
        device=SourceCode((Path(description["file"]),)),
        cuda_flags=tuple(Option(*each) for each in description["flags"]),
        arch_specific=description["arch_specific"],
        signatures=(),
        library=library,
        unit=name,
    )
    return EmbeddedUnit(name, spec, [Row(*row) for row in description["rows"]], description["files"])


@cache_once
def _read(library: Path, _changed_ns: int) -> tuple[list[EmbeddedUnit], Mapping[str, bytes]]:
    data, units, sources, at = library.read_bytes(), [], {}, 0
    while found := _START.search(data, at):
        mark, name, size = _HEAD.unpack_from(data, found.start())
        at = found.start() + _HEAD.size + size
        if mark == _UNIT:
            units.append(_unit(library, name.decode(), json.loads(_unpacked(library, data[at - size : at]))))
        else:
            sources[name.decode()] = data[at - size : at]
    return units, sources


def _unpacked(library: Path, packed: bytes) -> bytes:
    try:
        return zlib.decompress(packed)
    except zlib.error as error:
        raise CacheError(f"{library} is damaged ({error}); install its package again") from None


def _contents(library: Path) -> tuple[list[EmbeddedUnit], Mapping[str, bytes]]:
    try:
        return _read(library, library.stat().st_ctime_ns)
    except OSError as error:
        raise CacheError(f"the library that holds a kernel's sources cannot be read: {error}") from None


def units_in(library: Path) -> list[EmbeddedUnit]:
    return _contents(library)[0]


def unit_named(library: Path, name: str) -> EmbeddedUnit:
    for unit in units_in(library):
        if unit.digest == name:
            return unit
    raise CacheError(f"{library} has been replaced since this process loaded it; restart the process")


def recorded(library: Path, file_name: str, wanted: InstancesSpec) -> PackagedSpec:
    """Finds a record's instances in the library as it is now, which may be another build of it."""
    for unit in units_in(library):
        if unit.spec.files[0].name == file_name and set(wanted.signatures) <= {row.name for row in unit.rows}:
            return replace(
                unit.spec, arch=wanted.arch, signatures=wanted.signatures, has_variables=wanted.has_variables
            )
    raise CacheError(f"{library} no longer has the recorded kernels of {file_name}; record again")


def unpack(spec: PackagedSpec, root: Path) -> InstancesSpec:
    """Writes the unit's sources below `root`, and returns the spec that names them there."""
    sources = _contents(spec.library)[1]
    for path, name in unit_named(spec.library, spec.unit).files.items():
        write_below(str(root), path, _unpacked(spec.library, sources.get(name, b"")))
    device = SourceCode((Path(f"{root}{spec.files[0]}"),))
    return replace(spec, device=device, cuda_flags=relocated(spec.cuda_flags, str(root)))
