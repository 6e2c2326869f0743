"""Finds every header that some sources include, without running a compiler.

The scan ignores #if, so it may see more headers than the compiler does. It cannot follow
`#include MACRO`; the build reports those.
"""

import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..specs.folders import LIBRARY

SETTLED_NS = 2 * 10**9  # covers file systems with coarse clocks

_COMMENT = re.compile(rb'"(?:\\.|[^"\\\n])*"|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(rb'(?:#[ \t]*(?:include(?:_next)?|embed)|__has_include[ \t]*\()[ \t]*(["<])([^">\n]+)[">]')
_PLAIN_INCLUDE = re.compile(rb'[ \t]*#[ \t]*include(?:_next)?[ \t]*(["<])([^">\n]+)[">]')
_STABLE_ABI = ("tvm/ffi/c_api.h", "tvm/ffi/extra/c_env_api.h")

# A scan keeps ints and strings where tuples would do. Thousands of those set off a full garbage collection
# over torch's objects, which takes as long as the scan.
_TIME_BITS = 72


class Stamp(NamedTuple):
    sha256: str
    changed_ns: int  # the inode's change time, which no program can set, so it shows an edit whose mtime was kept


def read(path: str) -> tuple[bytes, Stamp]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status, text = os.fstat(descriptor), b""
        while more := os.read(descriptor, status.st_size + 1 if not text else 1 << 16):
            text += more
    finally:
        os.close(descriptor)
    return text, Stamp(hashlib.sha256(text).hexdigest(), status.st_ctime_ns)


def stamp(path: str) -> Stamp | None:
    try:
        return read(path)[1]
    except OSError:
        return None


def _status(path: str) -> int:
    """The inode and its change time, negative unless it is a regular file; 0 if there is nothing."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return (status.st_ino << _TIME_BITS | status.st_ctime_ns) * (1 if stat.S_ISREG(status.st_mode) else -1)


def _plain_includes(text: bytes) -> list[tuple[bytes, bytes]] | None:
    """Ten times as fast as the patterns. None if the text has a directive that needs them."""
    includes, at = [], text.find(b"include")
    while at >= 0:
        start = text.rfind(b"\n", 0, at) + 1
        found = _PLAIN_INCLUDE.match(text, start)
        if found and at < found.end():
            includes.append((found[1], found[2]))
            at = found.end()
        elif text[start:at].rstrip().endswith((b"#", b"*/", b"__has_")):
            return None
        at = text.find(b"include", at + (not found or at != found.end()))
    return None if b"embed" in text and re.search(rb"[#/][ \t]*embed", text) else includes


def _includes(text: bytes) -> list[tuple[bytes, bytes]]:
    """Returns the (opening quote, name) of each header that the text names."""
    if b"\\" in text:
        text = text.replace(b"\\\r\n", b"").replace(b"\\\n", b"")
    includes = _plain_includes(text)
    if includes is not None:
        return includes
    includes = _INCLUDE.findall(text)
    if b"/*" in text:  # a comment may stand inside a directive
        text = _COMMENT.sub(lambda match: match[0] if match[0].startswith(b'"') else b" ", text)
        includes += _INCLUDE.findall(text)
    return includes


class IncludeScan:
    """Walks the includes of files and texts that share one search path."""

    def __init__(
        self, files: tuple[str, ...], texts: tuple[str, ...], folders: tuple[str, ...], skips_libraries: bool
    ) -> None:
        self.stamps: dict[str, Stamp] = {}
        self.libraries: dict[str, None] = {}  # the paths of the headers that were skipped
        self._skips_libraries = skips_libraries
        self.uses_ffi_cpp = False
        self._started_ns = time.time_ns()
        self._folders = folders
        self._trail: list[str] = []  # [name as written, digest] in JSON, in the order met
        self._digests: dict[str, str] = {}  # by path
        self._seen: dict[str, str] = {}  # by folder and name, however the folder is spelled
        self._matches: dict[bytes, str] = {}  # the paths that an #include finds, joined by NULs
        self._folder_ids: dict[str, str] = {}
        self._watched: dict[str, int] = {}  # each file, and each folder in which a header was sought
        for path in files:
            self._visit(path, json.dumps(os.path.basename(path)))
        for text in texts:
            self._trail.append(f'["", "{hashlib.sha256(text.encode()).hexdigest()}"]')
            self._follow(text.encode(), "")
        self.trail_json = f"[{', '.join(self._trail)}]"

    def is_current(self) -> bool:
        """Whether a new scan would find the same. A change just before this one could hide a later change."""
        settled = self._started_ns - SETTLED_NS
        return all(
            _status(path) == was and abs(was) % (1 << _TIME_BITS) < settled for path, was in self._watched.items()
        )

    def _visit(self, path: str, name: str) -> None:
        """`name` is in JSON."""
        if digest := self._digests.get(path):
            self._trail.append(f'[{name}, "{digest}"]')
            return
        folder, _, base = path.rpartition("/")
        if folder not in self._folder_ids:
            where = os.stat(folder or "/")
            self._folder_ids[folder] = f"{where.st_dev} {where.st_ino}/"
        identity = self._folder_ids[folder] + base
        if path not in self._watched:
            self._watched[path] = _status(path)
        text = None
        if identity not in self._seen:
            text, self.stamps[path] = read(path)
            self._seen[identity] = self.stamps[path].sha256
        self._digests[path] = self._seen[identity]
        self._trail.append(f'[{name}, "{self._seen[identity]}"]')
        if text:
            self._follow(text, folder or "/")

    def _follow(self, text: bytes, folder: str) -> None:
        for quote, raw in dict.fromkeys(_includes(text)):
            own_folder = folder if quote == b'"' else ""
            sought = os.fsencode(own_folder) + b"\0" + raw if own_folder else raw
            if sought not in self._matches:
                self._matches[sought] = "\0".join(self._find(own_folder, os.fsdecode(raw)))
            name, *paths = self._matches[sought].split("\0")
            if self._skips_libraries and paths and LIBRARY.fullmatch(os.fsdecode(raw)):
                self.libraries.update(dict.fromkeys(paths))
                continue
            for path in paths:
                self._visit(path, name)

    def _find(self, own_folder: str, header: str) -> Iterator[str]:
        """The name in JSON, then every match. More than the first counts, which covers #include_next."""
        yield json.dumps(header)
        self.uses_ffi_cpp |= header.startswith("tvm/ffi/") and header not in _STABLE_ABI
        for base in filter(None, (own_folder, *self._folders) if "\0" not in header else ()):
            path = header if header.startswith("/") else f"{base}/{header}"
            parent = path.rpartition("/")[0] or "/"
            if parent not in self._watched:
                self._watched[parent] = _status(parent)
            if self._watched[parent] and (status := _status(path)) > 0:
                self._watched[path] = status
                yield path


_scans: dict[tuple[object, ...], IncludeScan] = {}


def scan(
    files: Iterable[str | Path], texts: Iterable[str], folders: Iterable[str], *, skips_libraries: bool = False
) -> IncludeScan:
    """A scan of the sources as they are now. The variants of a kernel share one while no file changes."""
    what = (tuple(map(str, files)), tuple(texts), tuple(folders), skips_libraries)
    found = _scans.get(what)
    if not (found and found.is_current()):
        found = _scans[what] = IncludeScan(*what)
    return found
