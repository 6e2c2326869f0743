"""The ZIP file that follows an extension's library in the cache: its description, and a copy of its sources."""

import io
import json
import os
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..specs.flags import PATH_OPTIONS, SEARCH_OPTIONS, Option, Options, values_of
from ..specs.spec import INCLUDE_DIR, ExtensionSpec

_DESCRIPTION = "description.json"


def archive(spec: ExtensionSpec, description: dict[str, Any], sources: Iterable[str]) -> bytes:
    places = {"files": spec.cuda.files, "include_paths": spec.include_paths, "cuda_flags": spec.cuda_flags}
    is_lazy = any(rows for _, rows in description["units"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(_DESCRIPTION, json.dumps(description | places, default=str))
        for number, path in enumerate(sorted(sources) if is_lazy else ()):
            if not path.startswith(f"{INCLUDE_DIR}/"):
                file.writestr(entry := zipfile.ZipInfo(str(number)), Path(path).read_bytes())
                entry.comment = bytes(Path(path))  # as the compiler would spell it, perhaps with ".."
    return buffer.getvalue()


def description_in(zipped: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(zipped)) as file:
        return json.loads(file.read(_DESCRIPTION))


def write_below(root: str, path: str, data: bytes) -> None:
    file = Path(root + path)
    if not os.path.normpath(file).startswith(os.path.normpath(root) + os.sep):
        raise ValueError(f"the source {path} lies above the root folder")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)


def relocated(options: Iterable[tuple[str, str]], root: str) -> Options:
    """Returns the options with their paths below `root`. A folder must exist there, for a `..` in it to lead on."""
    moved = tuple(Option(name, root + value if name in PATH_OPTIONS else value) for name, value in options)
    for folder in values_of(moved, *SEARCH_OPTIONS):
        Path(folder).mkdir(parents=True, exist_ok=True)
    return moved


def unpack(zipped: bytes, spec: ExtensionSpec, root: str) -> ExtensionSpec:
    """Writes the copy of the sources below `root`, and returns the spec that names them there."""
    with zipfile.ZipFile(io.BytesIO(zipped)) as file:
        for entry in (each for each in file.infolist() if each.comment):
            write_below(root, os.fsdecode(entry.comment), file.read(entry))
    places = description_in(zipped)
    return replace(
        spec,
        cuda=replace(spec.cuda, files=tuple(Path(root + each) for each in places["files"])),
        include_paths=tuple(Path(root + each) for each in places["include_paths"]),
        cuda_flags=relocated(places["cuda_flags"], root),
    )
