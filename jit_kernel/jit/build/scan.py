"""Finds every header that some sources include, without running a compiler.

The scan ignores #if, so it may see more headers than the compiler does. It cannot follow
`#include MACRO`; the compiler's dependency files report those after the build.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

SETTLED_NS = 2 * 10**9  # covers file systems with coarse clocks

_COMMENT = re.compile(rb'"(?:\\.|[^"\\\n])*"|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(rb'(?:#[ \t]*(?:include(?:_next)?|embed)|__has_include[ \t]*\()[ \t]*(["<])([^">\n]+)[">]')
_COMPUTED = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
# Ten times as fast, since it starts with a literal. An empty name means a directive that needs the others.
_PLAIN_INCLUDE = re.compile(rb'#[ \t]*(?:(?:include(?:_next)?|embed)[ \t]*(?:(["<])([^">\n]+)[">]|\w|/\*)|/\*)')
_STABLE_ABI = ("tvm/ffi/c_api.h", "tvm/ffi/extra/c_env_api.h")

_Status = tuple[int, int] | None


class Stamp(NamedTuple):
    sha256: str
    changed_ns: int  # the inode's change time, which no program can set, so it shows an edit whose mtime was kept


def read(path: str) -> tuple[bytes, Stamp]:
    with open(path, "rb", buffering=0) as file:
        changed_ns = os.fstat(file.fileno()).st_ctime_ns
        text = file.readall()
    return text, Stamp(hashlib.sha256(text).hexdigest(), changed_ns)


def stamp(path: str) -> Stamp | None:
    try:
        return read(path)[1]
    except OSError:
        return None


def _status(path: str) -> _Status:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _includes(text: bytes) -> tuple[list[tuple[bytes, bytes]], bool]:
    """The (opening quote, name) of each header named, and whether a macro names one."""
    if b"\\" in text:
        text = text.replace(b"\\\r\n", b"").replace(b"\\\n", b"")
    includes = _PLAIN_INCLUDE.findall(text)
    if (b"", b"") not in includes and b"__has_include" not in text:
        return includes, False
    includes = _INCLUDE.findall(text)
    if b"/*" in text:  # a comment may stand inside a directive
        text = _COMMENT.sub(lambda match: match[0] if match[0].startswith(b'"') else b" ", text)
        includes += _INCLUDE.findall(text)
    return includes, bool(_COMPUTED.search(text))


class Scan:
    """Walks the includes of files and texts that share one search path."""

    def __init__(self, files: tuple[str, ...], texts: tuple[str, ...], folders: tuple[str, ...]) -> None:
        self.stamps: dict[str, Stamp] = {}
        self.computed = False
        self.uses_ffi_cpp = False
        self._started_ns = time.time_ns()
        self._folders = folders
        self._trail: list[tuple[str, str]] = []  # (name as written, digest), in the order met
        self._digests: dict[str, str] = {}  # by path
        self._seen: dict[tuple[int, int, str], str] = {}  # by folder and name, however the folder is spelled
        self._matches: dict[tuple[str, bytes], tuple[str, list[str]]] = {}
        self._folder_ids: dict[str, tuple[int, int]] = {}
        self._watched: dict[str, _Status] = {}  # each file, and each folder in which a header was sought
        for path in files:
            self._visit(path, os.path.basename(path))
        for text in texts:
            self._trail.append(("", hashlib.sha256(text.encode()).hexdigest()))
            self._follow(text.encode(), "")
        self.trail_json = json.dumps(self._trail)

    def is_current(self) -> bool:
        """Whether a new scan would find the same. A change just before this one could hide a later change."""
        settled = self._started_ns - SETTLED_NS
        return all(_status(path) == was and (not was or was[1] < settled) for path, was in self._watched.items())

    def _visit(self, path: str, name: str) -> None:
        if digest := self._digests.get(path):
            self._trail.append((name, digest))
            return
        folder, _, base = path.rpartition("/")
        if folder not in self._folder_ids:
            where = os.stat(folder or "/")
            self._folder_ids[folder] = where.st_dev, where.st_ino
        identity = (*self._folder_ids[folder], base)
        if path not in self._watched:
            self._watched[path] = _status(path)
        text = None
        if identity not in self._seen:
            text, self.stamps[path] = read(path)
            self._seen[identity] = self.stamps[path].sha256
        self._digests[path] = self._seen[identity]
        self._trail.append((name, self._seen[identity]))
        if text:
            self._follow(text, folder or "/")

    def _follow(self, text: bytes, folder: str) -> None:
        includes, computed = _includes(text)
        self.computed |= computed
        for quote, raw in dict.fromkeys(includes):
            sought = (folder if quote == b'"' else "", raw)
            header, paths = self._matches.get(sought) or self._matches.setdefault(sought, self._find(*sought))
            for path in paths:
                self._visit(path, header)

    def _find(self, own_folder: str, raw: bytes) -> tuple[str, list[str]]:
        """Every match counts, not just the first, which covers #include_next."""
        header = os.fsdecode(raw)
        self.uses_ffi_cpp |= header.startswith("tvm/ffi/") and header not in _STABLE_ABI
        paths = []
        for base in filter(None, (own_folder, *self._folders)):
            path = header if header.startswith("/") else f"{base}/{header}"
            parent = path.rpartition("/")[0]
            if parent not in self._watched:
                self._watched[parent] = _status(parent)
            if self._watched[parent] and os.path.isfile(path):
                paths.append(path)
        return header, paths


_scans: dict[tuple[tuple[str, ...], ...], Scan] = {}


def scan(files: Iterable[str | os.PathLike[str]], texts: Iterable[str], folders: Iterable[str]) -> Scan:
    """A scan of the sources as they are now. The variants of a kernel share one while no file changes."""
    what = (tuple(os.fspath(file) for file in files), tuple(texts), tuple(folders))
    if not (found := _scans.get(what)) or not found.is_current():
        found = _scans[what] = Scan(*what)
    return found
