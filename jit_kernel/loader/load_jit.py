"""`load_jit`: checks what the caller describes, and returns it built and loaded."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from numbers import Number
from pathlib import Path
from typing import Any, cast

from ..arch import parse_arch
from ..ffi import tvm_ffi
from ..once import no_fork
from ..specs import flags
from ..specs.spec import INCLUDE_DIR, LibrarySpec, SourceCode
from ..torch_bridge import gpu
from . import resolve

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


def as_sources(name: str, values: Flags) -> tuple[str, ...]:
    texts = _items(name, values)
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be source code in a string, got {text!r}")
        if not text.strip() or "\0" in text:
            raise ValueError(f"{name} must be source code, not empty and with no NUL, got {text[:80]!r}")
    return texts


def as_folder(source_dir: str | os.PathLike[str] | None) -> Path | None:
    if source_dir is not None and not os.path.isdir(source_dir):
        raise FileNotFoundError(f"source_dir: {source_dir} is not a folder")
    return None if source_dir is None else Path(source_dir).absolute()


def as_paths(name: str, values: Paths, folder: Path | None) -> tuple[Path, ...]:
    texts = (os.fspath(value) if isinstance(value, os.PathLike) else value for value in _items(name, values))
    return tuple((folder or INCLUDE_DIR) / _text(name, text) for text in texts)


def as_include_paths(values: Paths, folder: Path | None) -> tuple[Path, ...]:
    return as_paths("extra_include_paths", values, folder) + ((folder,) if folder else ())


def as_files(name: str, values: Paths, folder: Path | None) -> tuple[Path, ...]:
    files = as_paths(name, values, folder)
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(
                f"{name}: {file} is not a file (relative names are looked up in source_dir, or else in {INCLUDE_DIR})"
            )
    return files


def _wrappers(name: str, values: Wrappers, code: tuple[Any, ...], header_only: bool) -> tuple[tuple[str, str], ...]:
    pairs = _items(name, values)
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(f"{name} must hold (exported name, C++ expression) pairs, got {pair!r}")
        if not re.fullmatch(r"[A-Za-z_]\w*", _text(name, pair[0]), re.ASCII):
            raise ValueError(f"{name}: the exported name must be a C identifier, got {pair[0]!r}")
    if pairs and not (code and header_only):
        raise ValueError(f"{name} needs {name.replace('wrappers', 'files')} or sources, and header_only=True")
    return tuple((export, _text(name, expression)) for export, expression in pairs)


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
    cpp_sources: Flags = None,
    cuda_sources: Flags = None,
    source_dir: str | os.PathLike[str] | None = None,
) -> tvm_ffi.Module:
    """Build C++ and CUDA sources into a library, or load it from the cache.

    Every call looks at the sources again, so keep the result, for example behind `cache_once`.

    Args:
        markers: Strings and numbers that name the library.
        cpp_files: C++20.
        cuda_files: Ordinary CUDA C++. The C++ compiler builds its host code and NVRTC its kernels, or else nvcc both.
        cpp_wrappers, cuda_wrappers: (exported name, C++ expression) pairs.
        extra_cflags: For the C++ compiler.
        extra_cuda_cflags: For `cuda_files` and `device_files`.
        extra_ldflags: For the linker.
        extra_include_paths: More folders in which to look for headers.
        header_only: Include the files in one unit with the wrappers. If false, each file is compiled
            as it is and exports its own functions.
        device_files: Device code only, compiled by NVRTC and launched from `cpp_files` with `jk::launch`.
        arch: The GPU architecture, such as 90 or "90a"; by default the current device's.
        cpp_sources, cuda_sources: Code in strings, which follows the files of its kind.
        source_dir: Where relative paths and the strings' includes are looked up; by default the package's `include/`.

    Example:
        >>> source = "long twice(long x) { return 2 * x; }"
        >>> jk.load_jit("twice", cpp_sources=[source], cpp_wrappers=[("run", "twice")]).run(21)
        42
    """
    if not markers or not all(isinstance(marker, (str, Number)) for marker in markers):
        raise TypeError(f"load_jit needs strings or numbers to name the library, got {markers!r}")
    folder = as_folder(source_dir)
    cpp, cpp_texts = as_files("cpp_files", cpp_files, folder), as_sources("cpp_sources", cpp_sources)
    cuda, cuda_texts = as_files("cuda_files", cuda_files, folder), as_sources("cuda_sources", cuda_sources)
    device = as_files("device_files", device_files, folder)
    if not (cpp or cuda or cpp_texts or cuda_texts):
        raise ValueError(
            "load_jit needs cpp_files or cuda_files, or sources of either kind; device_files export nothing"
        )
    has_cuda = bool(cuda or cuda_texts or device)
    target = None if arch is None or not has_cuda else parse_arch(arch)
    is_emulated = bool(cuda or cuda_texts) and not device and gpu.is_emulating() and target in (None, "90", "90a")
    spec = LibrarySpec(
        markers=tuple(map(str, markers)),
        cpp=SourceCode(cpp, cpp_texts, _wrappers("cpp_wrappers", cpp_wrappers, cpp + cpp_texts, header_only)),
        cuda=SourceCode(cuda, cuda_texts, _wrappers("cuda_wrappers", cuda_wrappers, cuda + cuda_texts, header_only)),
        device=SourceCode(device),
        cxx_flags=flags.parse(as_flags("extra_cflags", extra_cflags)),
        cuda_flags=flags.parse_for_nvcc(as_flags("extra_cuda_cflags", extra_cuda_cflags)),
        link_flags=flags.parse_for_linker(as_flags("extra_ldflags", extra_ldflags)),
        include_paths=as_include_paths(extra_include_paths, folder),
        header_only=bool(header_only),
    )

    def load_real() -> tvm_ffi.Module:
        real = replace(spec, arch=target or gpu.device_arch("cuda")) if has_cuda else spec
        module = resolve.load(real, or_compatible=arch is None).module
        assert module is not None
        return module

    if not is_emulated:
        return load_real()
    with no_fork:
        from .emulated_library import EmulatedModule
        from .host_halves import open_emulated

    found = resolve.load(replace(spec, arch=target or "90", emulated=True))
    return cast(tvm_ffi.Module, EmulatedModule(open_emulated(found.binary), load_real))
