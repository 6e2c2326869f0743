"""One cache entry: a folder with a manifest and a payload, each under a checksum."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = (1, 2, 3, 4)
MANIFEST = "manifest.json"
NAME = re.compile(r"\w+-[0-9a-f]{32}", re.ASCII)
# The umask decides whether a group shares the cache. Everyone else never may write.
FOLDER_MODE, FILE_MODE = 0o775, 0o664

_SUFFIXES = {
    "library": "so",
    "cubin": "cubin",
    "tuning": "json",
    "kernel": "cubin",
    "extension": "so",
    "object": "o",
    "header": "gch",
}
_FORMAT_OF_KIND = {"library": 1, "cubin": 2, "tuning": 2, "kernel": 3, "extension": 4, "object": 4, "header": 4}
_FORMAT_OF_FIELD = {"kind": 2, "resources": 2, "ptx_bytes": 3, "libraries": 3, "interface": 3}


class Damaged(Exception):
    """An entry exists, but is not what was written."""


def format_of(kind: str) -> int:
    """Each kind stays in the first format that had it, so that the most releases open it."""
    return _FORMAT_OF_KIND[kind]


class Origin(NamedTuple):
    """The tools that made an entry. A manifest stores them as one sentence."""

    compilers: str = ""
    fallback: str = ""  # the compilers that took over, if the first could not take the source
    scanner: int = 1  # the version of ours, which the sentence names from 2 on

    def __str__(self) -> str:
        text = "; then ".join(filter(None, (self.compilers, self.fallback)))
        return f"{text}; scanner {self.scanner}" if self.scanner > 1 else text

    @classmethod
    def parse(cls, text: str) -> "Origin":
        tools, _, scanner = text.partition("; scanner ")
        compilers, _, fallback = tools.partition("; then ")
        return cls(compilers, fallback, int(scanner or 1))


@dataclass(frozen=True)
class Manifest:
    key: str
    title: str
    arch: str | None
    sha256: str
    toolchain: Origin
    cuda_major: int  # 0 for an entry with no CUDA in it
    hidden_inputs: dict[str, str]  # headers that the key does not cover: relative path -> digest
    kind: str = "library"
    resources: dict[str, dict[str, int]] = field(default_factory=dict)  # of a cubin's entry points
    ptx_bytes: int = 0  # at the payload's end, where an extension has its archive instead
    libraries: str = ""  # as in cache/key.py
    interface: dict[str, Any] | None = None  # as in specs/interface.py

    @property
    def payload(self) -> str:
        # Named by content, since the dynamic loader never reads one path twice.
        return f"{self.sha256[:16]}.{_SUFFIXES[self.kind]}"


def entry_name(title: str, key: str) -> str:
    label = re.sub(r"\W+", "_", title, flags=re.ASCII).strip("_")[:100]
    return f"{label or 'module'}-{key[:32]}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(fields: dict[str, object]) -> str:
    return digest(json.dumps(fields, sort_keys=True).encode())


def read_manifest(folder: Path) -> Manifest:
    """A `PermissionError` passes through, here and in `read_payload`: the entry may be sound."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("wrong checksum")
        stated = fields.pop("format")
        manifest = Manifest(**fields | {"toolchain": Origin.parse(fields["toolchain"])})
        if manifest.kind not in _SUFFIXES or stated != format_of(manifest.kind):
            raise ValueError("wrong format")
    except PermissionError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Damaged(f"its manifest cannot be read ({error})") from None
    if not folder.name.endswith(manifest.key[:32]):
        raise Damaged("it holds another build")
    return manifest


def _open_unnoticed(path: str, flags: int) -> int:
    with contextlib.suppress(PermissionError):  # only the owner may ask for this
        return os.open(path, flags | getattr(os, "O_NOATIME", 0))
    return os.open(path, flags)


def read_payload(folder: Path, manifest: Manifest, *, counts_as_use: bool = True) -> bytes:
    """The verified bytes. Pruning takes the file's access time as its last use."""
    try:
        with open(folder / manifest.payload, "rb", opener=None if counts_as_use else _open_unnoticed) as file:
            payload = file.read()
    except PermissionError:
        raise
    except OSError as error:
        raise Damaged(f"its {manifest.kind} cannot be read ({error.strerror})") from None
    if digest(payload) != manifest.sha256:
        raise Damaged(f"its {manifest.kind} does not match its checksum")
    return payload


def write_file(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, FILE_MODE)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_entry(folder: Path, manifest: Manifest, payload: bytes) -> None:
    format = format_of(manifest.kind)
    fields = {name: value for name, value in asdict(manifest).items() if _FORMAT_OF_FIELD.get(name, 1) <= format}
    fields = {"format": format, **fields, "toolchain": str(manifest.toolchain)}
    folder.mkdir(FOLDER_MODE)
    write_file(folder / manifest.payload, payload)
    write_file(folder / MANIFEST, json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode())
