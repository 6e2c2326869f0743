"""Record files: the modules that runs have loaded, a line of JSON each, for `prewarm --from` to build."""

import contextlib
import fcntl
import importlib.util
import json
import logging
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from .. import settings
from ..arch import parse_arch
from ..specs.spec import INCLUDE_DIR, PATH_OPTIONS, Option, Spec, parse_options

log = logging.getLogger("jit_kernel")

FORMAT = 2  # which only adds fields to format 1
_HEADER = "jit_kernel_record"
_PACKAGE = "$PACKAGE:"
_PATHS = ("cpp_files", "cuda_files", "device_files", "include_paths")
_FLAGS = ("cflags", "cuda_cflags", "ldflags")
_WRAPPERS = ("cpp_wrappers", "cuda_wrappers")
_SCALARS: dict[str, tuple[type, ...]] = {
    "arch": (str,), "entry": (str,), "compiler": (str,), "header_only": (bool,), "builtin": (bool,),
    "arch_specific": (bool,), "is_module": (bool,),
}  # fmt: skip

_noted: set[tuple[Path, Spec]] = set()


def _roots() -> dict[str, str]:
    """Folders that move with the environment, innermost first."""
    return {"$INCLUDE": str(INCLUDE_DIR), "$PACKAGES": sysconfig.get_path("purelib"), "$PREFIX": sys.prefix}


def _package_folder(name: str) -> str | None:
    """Found without importing it."""
    with contextlib.suppress(ImportError, ValueError):
        if (
            name.isidentifier()
            and (found := importlib.util.find_spec(name))
            and found.origin
            and found.submodule_search_locations
        ):
            return os.path.dirname(found.origin)
    return None


def _portable(path: str) -> str:
    """Inside a Python package it is spelled from that, which an editable install may have anywhere."""
    roots = _roots()
    for folder in map(str, (Path(path), *Path(path).parents)):
        home = _package_folder(os.path.basename(folder)) if os.path.isfile(f"{folder}/__init__.py") else None
        if home and os.path.realpath(home) == os.path.realpath(folder):
            roots = {"$INCLUDE": roots["$INCLUDE"], f"{_PACKAGE}{os.path.basename(folder)}": folder} | roots
    inside = ((name, root) for name, root in roots.items() if (path + "/").startswith(root + "/"))
    return next((name + path.removeprefix(root) for name, root in inside), path)


def _local(path: str) -> str:
    """A package that is not installed stays as it is spelled, which the failed build then names."""
    name, slash, rest = path.partition("/")
    folder = _package_folder(name.removeprefix(_PACKAGE)) if name.startswith(_PACKAGE) else _roots().get(name)
    return (folder or name) + slash + rest


def _words(options: Iterable[Option], move: Callable[[str], str]) -> list[str]:
    words = []
    for option, value in options:
        if option not in ("", "file"):
            words.append(option)
        words.append(move(value) if option in (*PATH_OPTIONS, "file") else value)
    return words


def _encode(spec: Spec) -> str:
    if spec.builtin:  # by name alone, so that the record outlives an upgrade
        return json.dumps({"builtin": True, "markers": spec.markers, "arch": spec.arch})
    line = {
        field.name: asdict(spec)[field.name] for field in fields(spec) if getattr(spec, field.name) != field.default
    }
    options = {"cflags": parse_options(spec.cflags), "cuda_cflags": parse_options(spec.cuda_cflags)}
    line |= {name: [_portable(str(path)) for path in line[name]] for name in _PATHS if name in line}
    line |= {name: _words(options.get(name) or spec.link_options(), _portable) for name in _FLAGS if name in line}
    return json.dumps(line)


def _texts(name: str, value: object) -> tuple[str, ...]:
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise ValueError(f"{name} must be a list of strings")
    return tuple(value)


def _decode(line: dict[str, Any]) -> Spec:
    values: dict[str, Any] = {}
    for name, value in line.items():
        if name in _SCALARS:
            if not isinstance(value, _SCALARS[name]):
                raise ValueError(f"{name} cannot be {value!r}")
            values[name] = parse_arch(str(value)) if name == "arch" else value
        elif name in _WRAPPERS:
            values[name] = tuple((export, code) for export, code in (_texts(name, pair) for pair in value))
        elif name in (*_PATHS, *_FLAGS):
            words = map(_local, _texts(name, value))
            values[name] = tuple(map(Path, words) if name in _PATHS else words)
        else:
            values[name] = _texts(name, value)
    spec = Spec(**values)
    if not spec.markers or not (spec.arch if spec.builtin or spec.is_cubin or spec.has_cuda_code else True):
        raise ValueError("it names no module or no architecture")
    if spec.is_cubin and not (spec.builtin or spec.has_device_code):
        raise ValueError("it has no sources")
    return spec


def _check_header(path: Path, line: str) -> None:
    try:
        version = json.loads(line)[_HEADER]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{path} is not a record file, which a run with JIT_KERNEL_RECORD=FILE writes") from None
    if version not in (1, FORMAT):
        raise ValueError(f"{path} is a record file of format {version!r}, and this release reads formats 1 to {FORMAT}")


def _text(path: Path, data: bytes) -> str:
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := data.decode("utf-8-sig"))[:4]:
            return text
    raise ValueError(f"{path} is not UTF-8, which a record file must be; save it as that")


def read(path: Path) -> list[Spec]:
    """Each module once. A built-in kernel's spec has only its markers and architecture."""
    lines = [
        (number, line) for number, line in enumerate(_text(path, path.read_bytes()).split("\n"), 1) if line.strip()
    ]
    _check_header(path, lines[0][1] if lines else "")
    specs = []
    for number, line in lines:
        try:
            if _HEADER in (values := json.loads(line)):  # also where two files were joined
                _check_header(path, line)
            else:
                specs.append(_decode(values))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {number}, is damaged ({error}); delete that line, or record again"
            ) from None
    return list(dict.fromkeys(specs))


def _append(path: Path, line: str) -> None:
    with open(path, "a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:  # appending is atomic on a local disk anyway
            log.info("recording without a lock: %s", error)
        file.seek(0)
        text = _text(path, file.read())
        if text.strip():
            _check_header(path, text.lstrip().partition("\n")[0])
        # A file that an earlier release began gets our header too, before our lines.
        if line not in (known := text.splitlines()):
            missing = [each for each in (json.dumps({_HEADER: FORMAT}), line) if each not in known]
            start = "\n" if text and not text.endswith("\n") else ""
            file.write((start + "".join(f"{each}\n" for each in missing)).encode())


def note(spec: Spec) -> None:
    """Add `spec` to the file that JIT_KERNEL_RECORD names, if any. Failing to is only worth a warning."""
    path = settings.record_file()
    if not path or (path, spec) in _noted:
        return
    _noted.add((path, spec))
    try:
        _append(path, _encode(spec))
    except (OSError, ValueError) as error:
        log.warning("%s is not recorded (JIT_KERNEL_RECORD): %s", spec.title, error)
