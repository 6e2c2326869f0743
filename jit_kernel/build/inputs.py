"""Finds and fingerprints every file that a build reads, without running a compiler.

The scan ignores #if, so it may see more headers than the compiler does. It cannot follow
`#include MACRO`; the compiler's dependency files report those after the build.
"""

import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..ffi import tvm_ffi
from . import spec as specs
from .spec import Option, Spec

_COMMENT = re.compile(rb'"(?:\\.|[^"\\\n])*"|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(rb'(?:#[ \t]*(?:include(?:_next)?|embed)|__has_include[ \t]*\()[ \t]*(["<])([^">\n]+)[">]')
_COMPUTED = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_SEARCH_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
_STABLE_ABI = ("tvm/ffi/c_api.h", "tvm/ffi/extra/c_env_api.h")


@dataclass(frozen=True)
class Stamp:
    sha256: str
    changed_ns: int  # the inode's change time, which shows an edit that was undone again


def _read(path: str) -> tuple[bytes, Stamp]:
    with open(path, "rb") as file:
        changed_ns = os.fstat(file.fileno()).st_ctime_ns
        text = file.read()
    return text, Stamp(hashlib.sha256(text).hexdigest(), changed_ns)


def stamp(path: str) -> Stamp | None:
    try:
        return _read(path)[1]
    except OSError:
        return None


@dataclass
class Inputs:
    key: str = ""
    stamps: dict[str, Stamp] = field(default_factory=dict)
    computed_device_include: bool = False


class _Scan:
    """Walks the includes of files that share one search path."""

    def __init__(self, files: Iterable[os.PathLike[str]], options: list[Option]) -> None:
        self.folders = [value for option, value in options if option in _SEARCH_OPTIONS]
        self.stamps: dict[str, Stamp] = {}
        self.trail: list[tuple[str, str]] = []  # (name as written, digest), in the order met
        self.computed = False
        self.uses_ffi_cpp = False
        self._seen: dict[tuple[int, int, str], Stamp] = {}
        for path in [*(value for option, value in options if option == "-include"), *map(os.fspath, files)]:
            self._visit(path, os.path.basename(path))

    def _visit(self, path: str, name: str) -> None:
        folder = os.path.dirname(path)
        where = os.stat(folder)
        identity = (where.st_dev, where.st_ino, os.path.basename(path))
        if identity in self._seen:
            self.trail.append((name, self._seen[identity].sha256))
            return
        text, found = _read(path)
        self._seen[identity] = self.stamps[path] = found
        self.trail.append((name, found.sha256))
        text = text.replace(b"\\\r\n", b"").replace(b"\\\n", b"")
        includes = _INCLUDE.findall(text)
        if b"/*" in text:  # a comment may stand inside a directive
            text = _COMMENT.sub(lambda match: match[0] if match[0].startswith(b'"') else b" ", text)
            includes += _INCLUDE.findall(text)
        self.computed |= bool(_COMPUTED.search(text))
        for quote, raw in dict.fromkeys(includes):
            header = os.fsdecode(raw)
            self.uses_ffi_cpp |= header.startswith("tvm/ffi/") and header not in _STABLE_ABI
            # Every match counts, not just the first, which covers #include_next.
            for base in [folder, *self.folders] if quote == b'"' else self.folders:
                if os.path.isfile(candidate := os.path.join(base, header)):
                    self._visit(candidate, header)


def _linked_files(options: list[Option]) -> list[str]:
    folders = [value for option, value in options if option == "-L"]
    archives = [f"lib{value[2:]}.a" for option, value in options if not option and value.startswith("-l")]
    found = [path for name in archives for folder in folders if os.path.isfile(path := os.path.join(folder, name))]
    return [value for option, value in options if option == "file"] + found


def _without_paths(options: list[Option]) -> list[Option]:
    """Where a header or an object lies does not decide the binary; what it holds does."""
    return [(option, "" if option in (*_SEARCH_OPTIONS, "-include", "file") else value) for option, value in options]


def fingerprint(spec: Spec) -> Inputs:
    """Read the inputs and derive the key. Changing what goes into the key needs a new cache format."""
    inputs = Inputs()
    parts: dict[str, object] = {
        "markers": spec.markers,
        "arch": spec.arch,
        "host": [sys.platform, platform.machine()],
        "wrappers": [spec.cpp_wrappers, spec.cuda_wrappers, spec.header_only],
    }
    uses_ffi_cpp = bool(spec.cpp_wrappers or spec.cuda_wrappers)
    for kind, files, fixed in (
        ("cpp", spec.cpp_files, specs.CXX_FLAGS),
        ("cuda", spec.cuda_files, specs.NVCC_FLAGS),
        ("device", spec.device_files, specs.DEVICE_FLAGS),
    ):
        if files:
            options = spec.options(cuda=kind != "cpp")
            scan = _Scan(files, options)
            parts[kind] = [fixed, _without_paths(options), scan.trail]
            inputs.stamps.update(scan.stamps)
            inputs.computed_device_include |= kind == "device" and scan.computed
            uses_ffi_cpp |= scan.uses_ffi_cpp
    link_options = spec.link_options()
    linked = {path: _read(path)[1] for path in _linked_files(link_options)}
    inputs.stamps.update(linked)
    parts["link"] = [specs.LINK_FLAGS, _without_paths(link_options), [found.sha256 for found in linked.values()]]
    if uses_ffi_cpp:  # stands for the content of its C++ headers
        parts["tvm_ffi"] = tvm_ffi.__version__
    inputs.key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    return inputs
