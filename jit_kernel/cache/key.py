"""The cache key: a digest of everything that decides a binary."""

import hashlib
import json
import os
import platform
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ffi import tvm_ffi
from ..specs.flags import SEARCH_OPTIONS, Option, Options, values_of
from ..specs.folders import is_known, torch_version
from ..specs.spec import (
    DEVICE_FLAGS,
    LINK_FLAGS,
    BuiltinSpec,
    ExtensionSpec,
    InstancesSpec,
    KernelSpec,
    LibrarySpec,
    ModuleSpec,
    PackagedSpec,
    Spec,
)
from .headers import Stamp, read, scan

_REQUESTS = 1  # raise it when a library asks for its lazy instances in another way


@dataclass
class Fingerprint:
    key: str
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of every file that was read
    libraries: str = ""  # a digest of the headers of CUTLASS and the like in the user's folders, if there are any


def fingerprint(spec: Spec) -> Fingerprint:
    """Reads the inputs and derives the key. Changing the key of a spec that exists today needs a new cache format."""
    if isinstance(spec, PackagedSpec):
        return Fingerprint(
            _digest(json.dumps([spec.unit, spec.arch, spec.signatures, spec.has_variables, spec.lineinfo]))
        )
    return _of_library(spec) if isinstance(spec, LibrarySpec) else _of_cubin(spec)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _without_paths(options: Sequence[Option]) -> list[Option]:
    """Where a header or an object lies does not decide the binary; what it holds does."""
    return [Option(name, "" if name in (*SEARCH_OPTIONS, "-include", "file") else value) for name, value in options]


def _of_cubin(spec: Spec) -> Fingerprint:
    options = spec.cuda_options
    folders = [folder for folder in values_of(options, *SEARCH_OPTIONS) if not is_known(folder)]
    own = scan([*values_of(options, "-include"), *spec.device.files], spec.device.texts, folders, skips_libraries=True)
    described = [
        spec.markers,
        spec.arch,
        spec.entry.label if isinstance(spec, KernelSpec) else None,
        spec.of_module if isinstance(spec, KernelSpec) else isinstance(spec, ModuleSpec),
        [each.label for each in spec.instances] if isinstance(spec, ModuleSpec) else [],
        spec.compiler,
        isinstance(spec, BuiltinSpec) and spec.ptx_only,
        _without_paths([option for option in options if option.name not in SEARCH_OPTIONS]),
        list(own.stamps) if spec.lineinfo else None,  # line tables hold paths
    ]
    if isinstance(spec, InstancesSpec):
        described += spec.signatures, spec.has_variables
    key = _digest(json.dumps(described) + own.trail_json)
    if not own.libraries:
        return Fingerprint(key, own.stamps)
    libraries = scan(own.libraries, (), folders)
    return Fingerprint(key, own.stamps | libraries.stamps, _digest(libraries.trail_json))


def _linked_files(options: Options) -> list[str]:
    archives = [f"lib{value[2:]}.a" for value in values_of(options, "") if value.startswith("-l")]
    candidates = (os.path.join(folder, name) for name in archives for folder in values_of(options, "-L"))
    return [*values_of(options, "file"), *filter(os.path.isfile, candidates)]


def _of_library(spec: LibrarySpec) -> Fingerprint:
    parts, stamps = {}, {}
    uses_ffi_cpp = bool(spec.cpp.wrappers or spec.cuda.wrappers)
    for kind, code, fixed, options in (
        ("cpp", spec.cpp, spec.fixed_cxx_flags, spec.cxx_options),
        ("cuda", spec.cuda, spec.fixed_nvcc_flags, spec.cuda_options),
        ("device", spec.device, DEVICE_FLAGS, spec.cuda_options),
    ):
        if code:
            found = scan(
                [*values_of(options, "-include"), *code.files], code.texts, values_of(options, *SEARCH_OPTIONS)
            )
            parts[kind] = describe_code(fixed, options, found.trail_json)
            stamps.update(found.stamps)
            uses_ffi_cpp |= found.uses_ffi_cpp
    linked = {path: read(path)[1] for path in _linked_files(spec.link_flags)}
    stamps.update(linked)
    parts["host"] = json.dumps([sys.platform, platform.machine()])
    parts["wrappers"] = json.dumps([spec.cpp.wrappers, spec.cuda.wrappers, spec.header_only])
    parts["link"] = json.dumps([LINK_FLAGS, _without_paths(spec.link_flags), [each.sha256 for each in linked.values()]])
    if isinstance(spec, ExtensionSpec):  # the versions stand for the headers of torch and Python
        parts["extension"] = json.dumps([torch_version(), sysconfig.get_config_var("SOABI"), spec.eager, _REQUESTS])
    if spec.emulated:
        parts["emulated"] = "true"
    return Fingerprint(key_from(spec, parts, list(stamps), uses_ffi_cpp), stamps)


def describe_code(fixed: Sequence[str], options: Sequence[Option], trail_json: str) -> str:
    return f"[{json.dumps(fixed)}, {json.dumps(_without_paths(options))}, {trail_json}]"


def key_from(spec: Spec, parts: dict[str, str], paths: list[str], uses_ffi_cpp: bool) -> str:
    """Joins the parts of a key of format 1 or 2. Each is JSON already, so that a scan's is made only once."""
    parts = parts | {"markers": json.dumps(spec.markers), "arch": json.dumps(spec.arch)}
    if uses_ffi_cpp:  # stands for the content of its C++ headers
        parts["tvm_ffi"] = json.dumps(tvm_ffi.__version__)
    if spec.compiler:
        parts["compiler"] = json.dumps(spec.compiler)
    if spec.lineinfo:  # line tables hold paths
        parts["paths"] = json.dumps(paths)
    return _digest("{" + ", ".join(f'"{name}": {value}' for name, value in sorted(parts.items())) + "}")
