"""`load_jit`: checks what the caller describes, and returns it built and loaded."""

import os
import re
from collections.abc import Iterable
from numbers import Number
from pathlib import Path
from typing import Any

from . import gpu
from .build.spec import INCLUDE_DIR, Spec
from .ffi import tvm_ffi
from .resolve import resolve

Paths = Iterable[str | os.PathLike[str]] | None
Flags = Iterable[str] | None
Wrappers = Iterable[tuple[str, str]] | None


def _items(name: str, values: Iterable[Any] | None) -> tuple[Any, ...]:
    if values is not None and (isinstance(values, (str, bytes)) or not isinstance(values, Iterable)):
        raise TypeError(f"{name} must be a list, got {values!r}")
    return tuple(values or ())


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must hold strings, got {value!r}")
    if not value or re.search(r"[\0\r\n]", value):
        raise ValueError(f"{name} must hold non-empty strings with no line break or NUL, got {value!r}")
    return value


def as_flags(name: str, values: Flags) -> tuple[str, ...]:
    return tuple(_text(name, value) for value in _items(name, values))


def as_paths(name: str, values: Paths) -> tuple[Path, ...]:
    texts = (os.fspath(value) if isinstance(value, os.PathLike) else value for value in _items(name, values))
    return tuple(INCLUDE_DIR / _text(name, text) for text in texts)


def as_files(name: str, values: Paths) -> tuple[Path, ...]:
    files = as_paths(name, values)
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{name}: {file} is not a file (relative names are looked up in {INCLUDE_DIR})")
    return files


def _wrappers(name: str, values: Wrappers, files: tuple[Path, ...], header_only: bool) -> tuple[tuple[str, str], ...]:
    pairs = _items(name, values)
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(f"{name} must hold (exported name, C++ expression) pairs, got {pair!r}")
        if not re.fullmatch(r"[A-Za-z_]\w*", _text(name, pair[0]), re.ASCII):
            raise ValueError(f"{name}: the exported name must be a C identifier, got {pair[0]!r}")
    if pairs and not (files and header_only):
        raise ValueError(f"{name} needs {name.replace('wrappers', 'files')} and header_only=True")
    return tuple((export, _text(name, code)) for export, code in pairs)


def load_spec(spec: Spec) -> tvm_ffi.Module:
    module = resolve(spec, load=True).module
    assert module is not None
    return module


def load_jit(
    *markers: str | float,
    cpp_files: Paths = None,
    cuda_files: Paths = None,
    cpp_wrappers: Wrappers = None,
    cuda_wrappers: Wrappers = None,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Paths = None,
    header_only: bool = True,
    device_files: Paths = None,
    arch: int | str | None = None,
) -> tvm_ffi.Module:
    """Build C++ and CUDA sources into a module, or load it from the cache.

    Every call reads the sources again, so keep the result, for example behind `cache_once`.

    Args:
        markers: Strings and numbers that name the module.
        cpp_files: C++20. Relative paths, here and below, resolve against the package's `include/`.
        cuda_files: Ordinary CUDA C++, compiled by nvcc.
        cpp_wrappers, cuda_wrappers: (exported name, C++ expression) pairs.
        extra_cuda_cflags: For `cuda_files` and `device_files`.
        header_only: Include the files in one unit with the wrappers. If false, each file is compiled
            as it is and exports its own functions.
        device_files: Device code only, compiled by NVRTC and launched from `cpp_files` with `jk::launch`.
        arch: The GPU architecture, such as 90 or "90a"; by default the current device's.
    """
    if not markers or not all(isinstance(marker, (str, Number)) for marker in markers):
        raise TypeError(f"load_jit needs strings or numbers to name the module, got {markers!r}")
    cpp, cuda = as_files("cpp_files", cpp_files), as_files("cuda_files", cuda_files)
    device = as_files("device_files", device_files)
    if not (cpp or cuda):
        raise ValueError("load_jit needs cpp_files or cuda_files; device_files alone export nothing")
    return load_spec(
        Spec(
            markers=tuple(map(str, markers)),
            cpp_files=cpp,
            cuda_files=cuda,
            device_files=device,
            cpp_wrappers=_wrappers("cpp_wrappers", cpp_wrappers, cpp, header_only),
            cuda_wrappers=_wrappers("cuda_wrappers", cuda_wrappers, cuda, header_only),
            cflags=as_flags("extra_cflags", extra_cflags),
            cuda_cflags=as_flags("extra_cuda_cflags", extra_cuda_cflags),
            ldflags=as_flags("extra_ldflags", extra_ldflags),
            include_paths=as_paths("extra_include_paths", extra_include_paths),
            header_only=bool(header_only),
            arch=(gpu.device_arch() if arch is None else gpu.parse_arch(arch)) if cuda or device else None,
        )
    )
