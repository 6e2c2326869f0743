"""The cache key: a digest of everything that decides a binary."""

import hashlib
import json
import os
import platform
import sys
from dataclasses import dataclass, field

from ..ffi import tvm_ffi
from . import spec as specs
from .scan import Stamp, read, scan
from .spec import SEARCH_OPTIONS, Option, Spec


@dataclass
class Inputs:
    key: str = ""
    stamps: dict[str, Stamp] = field(default_factory=dict)
    computed_device_include: bool = False


def _linked_files(options: list[Option]) -> list[str]:
    folders = [value for option, value in options if option == "-L"]
    archives = [f"lib{value[2:]}.a" for option, value in options if not option and value.startswith("-l")]
    found = [path for name in archives for folder in folders if os.path.isfile(path := os.path.join(folder, name))]
    return [value for option, value in options if option == "file"] + found


def _without_paths(options: list[Option]) -> list[Option]:
    """Where a header or an object lies does not decide the binary; what it holds does."""
    return [(option, "" if option in (*SEARCH_OPTIONS, "-include", "file") else value) for option, value in options]


def fingerprint(spec: Spec) -> Inputs:
    """Read the inputs and derive the key. Changing the key of a spec that exists today needs a new cache format."""
    inputs = Inputs()
    parts = {"markers": json.dumps(spec.markers), "arch": json.dumps(spec.arch)}  # each as JSON, so scans are reused
    uses_ffi_cpp = bool(spec.cpp_wrappers or spec.cuda_wrappers)
    device_files = (*spec.device_files, specs.SIGNATURE) if spec.entry else spec.device_files
    for kind, files, texts, fixed in (
        ("cpp", spec.cpp_files, spec.cpp_sources, specs.CXX_FLAGS),
        ("cuda", spec.cuda_files, spec.cuda_sources, specs.NVCC_FLAGS),
        ("device", device_files, spec.device_sources, specs.DEVICE_FLAGS),
    ):
        if files or texts:
            options = spec.options(cuda=kind != "cpp")
            forced = [value for option, value in options if option == "-include"]
            found = scan([*forced, *files], texts, (value for option, value in options if option in SEARCH_OPTIONS))
            parts[kind] = f"[{json.dumps(fixed)}, {json.dumps(_without_paths(options))}, {found.trail_json}]"
            inputs.stamps.update(found.stamps)
            inputs.computed_device_include |= kind == "device" and found.computed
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
    inputs.key = hashlib.sha256(f"{{{text}}}".encode()).hexdigest()
    return inputs
