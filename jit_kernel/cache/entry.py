"""One cached module: a folder with a manifest and a library, each under a checksum."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

FORMAT = 1
MANIFEST = "manifest.json"
NAME = re.compile(r"\w+-[0-9a-f]{32}", re.ASCII)


class Damaged(Exception):
    """An entry exists, but is not what was written."""


@dataclass(frozen=True)
class Manifest:
    key: str
    title: str
    arch: str | None
    sha256: str
    toolchain: str
    cuda_major: int  # 0 for a module with no CUDA in it
    hidden_inputs: dict[str, str]  # headers that the key does not cover: relative path -> digest

    @property
    def library(self) -> str:
        # Named by content, since the dynamic loader never reads one path twice.
        return f"{self.sha256[:16]}.so"


def entry_name(title: str, key: str) -> str:
    label = re.sub(r"\W+", "_", title, flags=re.ASCII).strip("_")[:100]
    return f"{label or 'module'}-{key[:32]}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(fields: dict[str, object]) -> str:
    return digest(json.dumps(fields, sort_keys=True).encode())


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields.pop("checksum") != _checksum(fields) or fields.pop("format") != FORMAT:
            raise ValueError("wrong checksum or format")
        manifest = Manifest(**fields)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Damaged(f"its manifest cannot be read ({error})") from None
    if not folder.name.endswith(manifest.key[:32]):
        raise Damaged("it holds another module")
    return manifest


def _open_unnoticed(path: str, flags: int) -> int:
    with contextlib.suppress(PermissionError):  # only the owner may ask for this
        return os.open(path, flags | getattr(os, "O_NOATIME", 0))
    return os.open(path, flags)


def read_library(folder: Path, manifest: Manifest, *, counts_as_use: bool = True) -> bytes:
    """The verified bytes. Pruning takes the file's access time as its last use."""
    try:
        with open(folder / manifest.library, "rb", opener=None if counts_as_use else _open_unnoticed) as file:
            library = file.read()
    except OSError as error:
        raise Damaged(f"its library cannot be read ({error.strerror})") from None
    if digest(library) != manifest.sha256:
        raise Damaged("its library does not match its checksum")
    return library


def _write_synced(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_entry(folder: Path, manifest: Manifest, library: bytes) -> None:
    fields = {"format": FORMAT, **asdict(manifest)}
    folder.mkdir(0o755)
    _write_synced(folder / manifest.library, library)
    _write_synced(folder / MANIFEST, json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode())
