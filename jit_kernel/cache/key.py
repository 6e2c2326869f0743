"""The cache key: a digest of everything that decides a binary."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ffi import tvm_ffi
from ..specs import spec as specs
from ..specs.folders import is_known
from ..specs.spec import SEARCH_OPTIONS, Option, Spec
from .headers import Frozen, Scan, Stamp, read, scan


@dataclass
class Inputs:
    key: str = ""
    stamps: dict[str, Stamp] = field(default_factory=dict)
    libraries: str = ""  # a digest of the headers of CUTLASS and the like in the user's folders, if there are any


def _linked_files(options: list[Option]) -> list[str]:
    folders = [value for option, value in options if option == "-L"]
    archives = [f"lib{value[2:]}.a" for option, value in options if not option and value.startswith("-l")]
    found = [path for name in archives for folder in folders if os.path.isfile(path := os.path.join(folder, name))]
    return [value for option, value in options if option == "file"] + found


def _without_paths(options: list[Option]) -> list[Option]:
    """Where a header or an object lies does not decide the binary; what it holds does."""
    return [(option, "" if option in (*SEARCH_OPTIONS, "-include", "file") else value) for option, value in options]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _values(options: list[Option], *names: str) -> list[str]:
    return [value for option, value in options if option in names]


def _own_folders(options: list[Option]) -> list[str]:
    return [folder for folder in _values(options, *SEARCH_OPTIONS) if not is_known(folder)]


def scan_own_sources(spec: Spec) -> Scan:
    """Of the device code, without the headers of torch, CUDA and the libraries."""
    options = spec.options(cuda=True)
    files = [*_values(options, "-include"), *map(str, spec.device_files)]
    return scan(files, spec.device_sources, _own_folders(options), skips_libraries=True)


def _scan_libraries(spec: Spec, own: Scan) -> Scan | None:
    return scan(own.libraries, (), _own_folders(spec.options(cuda=True))) if own.libraries else None


def has_computed_include(spec: Spec) -> bool:
    own = scan_own_sources(spec)
    return any(found.computed for found in (own, _scan_libraries(spec, own)) if found)


def fingerprint(spec: Spec) -> Inputs:
    """Read the inputs and derive the key. Changing the key of a spec that exists today needs a new cache format."""
    if not spec.is_cubin:
        return fingerprint_with(spec)
    own = scan_own_sources(spec)
    options = _without_paths([each for each in spec.options(cuda=True) if each[0] not in SEARCH_OPTIONS])
    paths = list(own.stamps) if spec.lineinfo else None  # which line tables hold
    described = [
        spec.markers,
        spec.arch,
        spec.entry,
        spec.is_module,
        spec.group,
        spec.compiler,
        spec.ptx_only,
        options,
        paths,
    ]
    inputs = Inputs(_digest(json.dumps(described) + own.trail_json), own.stamps)
    if libraries := _scan_libraries(spec, own):
        inputs.stamps, inputs.libraries = own.stamps | libraries.stamps, _digest(libraries.trail_json)
    return inputs


def fingerprint_with(
    spec: Spec, more: Sequence[Option] = (), before: Sequence[Frozen] = (), after: Sequence[Frozen] = ()
) -> Inputs:
    """As cache formats 1 and 2 have it. The latter put further options and headers around a user's kernel."""
    inputs = Inputs()
    parts = {"markers": json.dumps(spec.markers), "arch": json.dumps(spec.arch)}  # each as JSON, so scans are reused
    uses_ffi_cpp = bool(spec.cpp_wrappers or spec.cuda_wrappers)
    for kind, files, texts, fixed in (
        ("cpp", spec.cpp_files, spec.cpp_sources, specs.CXX_FLAGS),
        ("cuda", spec.cuda_files, spec.cuda_sources, specs.NVCC_FLAGS),
        ("device", spec.device_files, spec.device_sources, specs.DEVICE_FLAGS),
    ):
        if files or texts:
            options = spec.options(cuda=kind != "cpp")
            found = scan(
                [*_values(options, "-include"), *before, *files, *after], texts, _values(options, *SEARCH_OPTIONS)
            )
            at = len(options) - spec.lineinfo
            options[at:at] = more
            parts[kind] = f"[{json.dumps(fixed)}, {json.dumps(_without_paths(options))}, {found.trail_json}]"
            inputs.stamps.update(found.stamps)
            uses_ffi_cpp |= found.uses_ffi_cpp
    if not spec.is_cubin:
        link_options = spec.link_options()
        linked = {path: read(path)[1] for path in _linked_files(link_options)}
        inputs.stamps.update(linked)
        digests = [found.sha256 for found in linked.values()]
        parts["host"] = json.dumps([sys.platform, platform.machine()])
        parts["wrappers"] = json.dumps([spec.cpp_wrappers, spec.cuda_wrappers, spec.header_only])
        parts["link"] = json.dumps([specs.LINK_FLAGS, _without_paths(link_options), digests])
    if uses_ffi_cpp:  # stands for the content of its C++ headers
        parts["tvm_ffi"] = json.dumps(tvm_ffi.__version__)
    if spec.compiler:
        parts["compiler"] = json.dumps(spec.compiler)
    if spec.lineinfo:  # line tables hold paths
        parts["paths"] = json.dumps(list(inputs.stamps))
    text = ", ".join(f'"{name}": {value}' for name, value in sorted(parts.items()))
    inputs.key = _digest(f"{{{text}}}")
    return inputs
