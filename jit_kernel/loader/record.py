"""Record files: the modules that runs have loaded, a line of JSON each, for `prewarm --from` to build."""

import contextlib
import fcntl
import importlib.util
import json
import logging
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from .. import settings
from ..arch import parse_arch
from ..specs import flags
from ..specs.spec import (
    INCLUDE_DIR,
    BuiltinSpec,
    EntryName,
    ExtensionSpec,
    InstancesSpec,
    KernelSpec,
    LibrarySpec,
    ModuleSpec,
    PackagedSpec,
    SourceCode,
    Spec,
)
from . import embedded

log = logging.getLogger("jit_kernel")

FORMAT = 3  # each format only adds fields
_HEADER = "jit_kernel_record"
_PACKAGE = "$PACKAGE:"
# The fields that a line may have beside its lists, with their types.
_SCALARS = {
    "arch": str,
    "entry": str,
    "compiler": str,
    "header_only": bool,
    "builtin": bool,
    "arch_specific": bool,
    "is_module": bool,
    "is_extension": bool,
    "eager": bool,
    "emulated": bool,
    "prefers_nvcc": bool,
    "has_variables": bool,
    "library": str,
    "unit": str,
}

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


def _encode_flags(options: flags.Options) -> list[str]:
    paths = (*flags.PATH_OPTIONS, "file")
    return flags.words_of(
        each._replace(value=_portable(each.value)) if each.name in paths else each for each in options
    )


def _encode_code(kind: str, code: SourceCode) -> dict[str, Any]:
    files = [_portable(str(path)) for path in code.files]
    return {f"{kind}_files": files, f"{kind}_sources": code.texts, f"{kind}_wrappers": code.wrappers}


def _encode(spec: Spec) -> str:
    if isinstance(spec, BuiltinSpec):  # by name alone, so that the record outlives an upgrade
        return json.dumps({"builtin": True, "markers": spec.markers, "arch": spec.arch})
    if isinstance(spec, PackagedSpec):  # by its file's name, so that the record outlives a new install
        place = {"library": _portable(str(spec.library)), "unit": spec.files[0].name}
        kernels = {"signatures": spec.signatures, "has_variables": spec.has_variables}
        return json.dumps({"markers": spec.markers, "arch": spec.arch, **place, **kernels})
    line = {"markers": spec.markers, "arch": spec.arch, **_encode_code("device", spec.device)}
    line["cuda_cflags"] = _encode_flags(spec.cuda_flags)
    line["include_paths"] = [_portable(str(path)) for path in spec.include_paths]
    line |= {"compiler": spec.compiler, "arch_specific": spec.arch_specific}
    if isinstance(spec, KernelSpec):
        line |= {"entry": spec.entry.label, "is_module": spec.of_module}
    elif isinstance(spec, ModuleSpec):
        line |= {"is_module": True, "group": [each.label for each in spec.instances]}
    elif isinstance(spec, InstancesSpec):
        line |= {"signatures": spec.signatures, "has_variables": spec.has_variables}
    elif isinstance(spec, LibrarySpec):
        line |= {"is_extension": True, "eager": spec.eager} if isinstance(spec, ExtensionSpec) else {}
        line |= {"emulated": spec.emulated, "prefers_nvcc": spec.prefers_nvcc}
        line |= _encode_code("cpp", spec.cpp) | _encode_code("cuda", spec.cuda)
        line |= {"cflags": _encode_flags(spec.cxx_flags), "ldflags": _encode_flags(spec.link_flags)}
    line = {name: value for name, value in line.items() if value}
    if isinstance(spec, LibrarySpec) and not spec.header_only:
        line["header_only"] = False
    return json.dumps(line)


def _texts(name: str, value: object) -> tuple[str, ...]:
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise ValueError(f"{name} must be a list of strings")
    return tuple(value)


def _decode(line: dict[str, Any]) -> Spec:
    def take(name: str) -> tuple[str, ...]:
        return _texts(name, line.pop(name, []))

    def take_paths(name: str) -> list[str]:
        return [_local(word) for word in take(name)]

    def take_code(kind: str) -> SourceCode:
        pairs = (_texts("a wrapper", pair) for pair in line.pop(f"{kind}_wrappers", []))
        wrappers = tuple((export, expression) for export, expression in pairs)
        return SourceCode(tuple(map(Path, take_paths(f"{kind}_files"))), take(f"{kind}_sources"), wrappers)

    scalars = {name: line.pop(name) for name in _SCALARS if name in line}
    for name, value in scalars.items():
        if not isinstance(value, _SCALARS[name]):
            raise ValueError(f"{name} cannot be {value!r}")
    library = LibrarySpec(
        markers=take("markers"),
        arch=parse_arch(scalars["arch"]) if "arch" in scalars else None,
        device=take_code("device"),
        cuda_flags=flags.parse(take_paths("cuda_cflags")),  # nvcc's own syntax was read when they were given
        include_paths=tuple(map(Path, take_paths("include_paths"))),
        compiler=scalars.get("compiler"),
        arch_specific=scalars.get("arch_specific", False),
        cpp=take_code("cpp"),
        cuda=take_code("cuda"),
        cxx_flags=flags.parse(take_paths("cflags")),
        link_flags=flags.parse_for_linker(take_paths("ldflags")),
        header_only=scalars.get("header_only", True),
        emulated=scalars.get("emulated", False),
        prefers_nvcc=scalars.get("prefers_nvcc", False),
    )
    instances = map(EntryName.from_label, take("group"))
    signatures = take("signatures")
    if line:
        raise ValueError(f"it has the unknown field {min(line)}")
    if not library.markers or not (library.arch or (library.cpp and not library.cuda)):
        raise ValueError("it names no build or no architecture")
    if scalars.get("builtin"):
        return BuiltinSpec(library.markers, library.arch)
    if scalars.get("is_extension"):
        return ExtensionSpec(**vars(library), eager=scalars.get("eager", False))
    if library.cpp or library.cuda:
        return library
    if not (library.device or "library" in scalars):
        raise ValueError("it has no sources")
    if signatures or "has_variables" in scalars or "library" in scalars:
        common = vars(library.device_code_alone())
        wanted = InstancesSpec(**common, signatures=signatures, has_variables=scalars.get("has_variables", False))
        if "library" in scalars:
            return embedded.recorded(Path(_local(scalars["library"])), scalars.get("unit", ""), wanted)
        return wanted
    if "entry" in scalars:
        return library.for_entry(EntryName.from_label(scalars["entry"]), of_module=scalars.get("is_module", False))
    return library.with_variables(instances) if scalars.get("is_module") else library.device_code_alone()


def _check_header(path: Path, line: str) -> None:
    try:
        version = json.loads(line)[_HEADER]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{path} is not a record file, which a run with JIT_KERNEL_RECORD=FILE writes") from None
    if version not in range(1, FORMAT + 1):
        raise ValueError(f"{path} is a record file of format {version!r}, and this release reads formats 1 to {FORMAT}")


def _text(path: Path, data: bytes) -> str:
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := data.decode("utf-8-sig"))[:4]:
            return text
    raise ValueError(f"{path} is not UTF-8, which a record file must be; save it as that")


def read(path: Path) -> list[Spec]:
    """Lists each build once. A built-in kernel's spec has only its markers and architecture."""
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
