"""Stands in for `torch.utils.cpp_extension`, and needs no nvcc.

The C++ compiler builds the host code, and NVRTC builds each instance of a kernel at its first launch.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .arch import arch_number, specific_arch
from .compiler.precompiled import FOR_BINDINGS
from .loader import record, resolve
from .loader.host_halves import open_extension
from .loader.load_jit import as_files, as_flags, as_paths, as_sources
from .once import no_fork
from .specs import device_flags, flags, folders
from .specs.spec import ExtensionSpec, SourceCode
from .torch_bridge import gpu

if TYPE_CHECKING:
    from .packages.setuptools_build import BuildExtension, CUDAExtension

__all__ = ["BuildExtension", "CUDAExtension", "load", "load_inline"]

PathLike = str | os.PathLike[str]
Flags = Iterable[str] | None

_CUDA_SUFFIXES = (".cu", ".cuh")
_WITHOUT_HALF_OPERATORS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with no_fork:
        from .packages import setuptools_build  # which imports setuptools, and so takes a while

    return getattr(setuptools_build, name)


def _words(name: str, given: Flags) -> list[str]:
    """torch's builder leaves its flags to a shell, so they may have quotes, and several may share one string."""
    present = given if isinstance(given, str) else [each for each in given or () if each != ""]
    return [word for flag in as_flags(name, present) for word in shlex.split(flag)]


def _standard() -> str:
    """Returns the C++ standard that torch's own builder would pass."""
    builder = Path(torch.__file__).with_name("utils") / "cpp_extension.py"
    return "-std=c++20" if "-std=c++20" in builder.read_text(encoding="utf-8") else "-std=c++17"


def _without_known_folders(options: flags.Options) -> flags.Options:
    return tuple(each for each in options if not (each.name in flags.SEARCH_OPTIONS and folders.is_known(each.value)))


def _load(
    name: str, cpp: SourceCode, cuda: SourceCode, *, extra_cflags: Flags, extra_cuda_cflags: Flags,
    extra_ldflags: Flags, extra_include_paths: Iterable[PathLike] | None, verbose: bool, with_cuda: bool | None,
    is_python_module: bool, eager: bool, has_sycl: bool,
) -> Any:  # fmt: skip
    if has_sycl or torch.version.hip or any(file.suffix in (".sycl", ".hip") for file in cpp.files):
        raise ValueError("SYCL and HIP are not supported; use torch.utils.cpp_extension for those")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError(f"name must be a C identifier, got {name!r}")
    if not (cpp or cuda):
        raise ValueError("an extension needs at least one source")
    if cuda and with_cuda is False:
        raise ValueError("with_cuda is False, but there are CUDA sources")
    macros = [f"-DTORCH_EXTENSION_NAME={name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    macros += [] if torch.version.cuda else ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    for_cuda = [*macros, *(f"-D__CUDA_NO_{each}__" for each in _WITHOUT_HALF_OPERATORS), "--expt-relaxed-constexpr"]
    cuda_flags = flags.parse_for_nvcc([*for_cuda, *_words("extra_cuda_cflags", extra_cuda_cflags)])
    if not any(flag.startswith("-std=") for flag in device_flags.for_nvcc(cuda_flags)):
        cuda_flags += flags.parse([_standard()])
    paths = as_paths("extra_include_paths", extra_include_paths, Path.cwd())
    has_cuda, is_emulated = bool(cuda or with_cuda), gpu.is_emulating() or not gpu.available()
    archs = () if not has_cuda else ("90",) if is_emulated else (gpu.device_arch("cuda"), *gpu.visible_archs())
    is_specific = device_flags.asks_for_specific_arch(cuda_flags)
    archs = tuple(dict.fromkeys(specific_arch(each) if is_specific else str(arch_number(each)) for each in archs))
    if eager and len(archs) > 1:
        raise ValueError("eager=True builds for one architecture, but the visible GPUs have several")
    spec = ExtensionSpec(
        markers=(name,),
        arch=archs[0] if archs else None,
        cpp=cpp,
        cuda=cuda,
        cxx_flags=_without_known_folders(flags.parse([*macros, _standard(), *_words("extra_cflags", extra_cflags)])),
        cuda_flags=_without_known_folders(cuda_flags) if has_cuda else (),
        link_flags=flags.parse_for_linker(_words("extra_ldflags", extra_ldflags)),
        include_paths=tuple(path for path in paths if not folders.is_known(str(path))),
        eager=bool(eager),
        emulated=has_cuda and is_emulated,
        verbose=bool(verbose),
    )
    found = resolve.resolve(spec, load=True)
    record.note(replace(spec, verbose=False))
    return open_extension(spec, found, archs, is_python_module=is_python_module)


def load(
    name: str,
    sources: PathLike | Iterable[PathLike],
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Iterable[PathLike] | None = None,
    build_directory: PathLike | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    eager: bool = False,
) -> Any:
    """Builds a torch extension from files, or loads it from the cache.

    Args:
        name: The Python module's name, which the code knows as `TORCH_EXTENSION_NAME`.
        sources: C++ and CUDA files.
        extra_cflags, extra_cuda_cflags, extra_ldflags: Flags as the C++ compiler, nvcc and the linker take them.
        extra_include_paths: More folders in which to look for headers.
        verbose: Show the build's progress, also where there is no terminal.
        with_cuda: Give C++ files CUDA's headers and runtime. By default they get them if there is a CUDA file.
        is_python_module: Return the Python module. If not, only load it, as for `TORCH_LIBRARY`, and return its path.
        eager: Build every instance of every kernel now, rather than each at its first launch.
        build_directory, keep_intermediates: Have no effect, since everything goes into the cache.
        extra_sycl_cflags, with_sycl, is_standalone: Are refused.

    Example:
        >>> extension = load("conv", ["csrc/api.cpp", "csrc/forward.cu"], extra_cuda_cflags=["-O3"])
    """
    if is_standalone:
        raise ValueError("is_standalone is not supported, since a program's kernels are built by this package")
    files = as_files("sources", [sources] if isinstance(sources, (str, os.PathLike)) else sources, Path.cwd())
    cpp = SourceCode(tuple(file for file in files if file.suffix not in _CUDA_SUFFIXES))
    cuda = SourceCode(tuple(file for file in files if file.suffix in _CUDA_SUFFIXES))
    return _load(
        name, cpp, cuda, extra_cflags=extra_cflags, extra_cuda_cflags=extra_cuda_cflags, extra_ldflags=extra_ldflags,
        extra_include_paths=extra_include_paths, verbose=verbose, with_cuda=with_cuda,
        is_python_module=is_python_module, eager=eager, has_sycl=bool(with_sycl or extra_sycl_cflags),
    )  # fmt: skip


def _joined(name: str, sources: str | Iterable[str] | None) -> str:
    parts = [sources] if isinstance(sources, str) else sources or ()
    return "\n".join(as_sources(name, [part for part in parts if not isinstance(part, str) or part.strip()]))


def _has_only_plain_declarations(source: str) -> bool:
    """Most C++ sources of `load_inline` only declare functions of tensors and numbers, and so need few headers."""
    rest = re.sub(r"\b(?:(?:torch|at)::Tensor|std::(?:vector|tuple|optional))\b", "", source)
    return not re.search(r"[^\w\s(),;<>&*]|\b(TORCH|PYBIND11|Py|THP|using\b)", rest)


def _bindings(functions: str | Sequence[str] | Mapping[str, str], translates_errors: bool) -> str:
    if not isinstance(functions, (str, Sequence, Mapping)):
        raise ValueError(f"functions must be a name, a list of names or a dict of docstrings, got {functions!r}")
    names = [functions] if isinstance(functions, str) else functions
    lines = []
    for name in names:
        function = f"torch::wrap_pybind_function({name})" if translates_errors else name
        docstring = json.dumps(names[name] if isinstance(names, Mapping) else name, ensure_ascii=False)
        lines.append(f'm.def("{name}", {function}, {docstring});\n')
    return f"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{\n{''.join(lines)}}}\n"


def load_inline(
    name: str,
    cpp_sources: str | Iterable[str],
    cuda_sources: str | Iterable[str] | None = None,
    sycl_sources: str | Iterable[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Iterable[PathLike] | None = None,
    build_directory: PathLike | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    *,
    eager: bool = False,
) -> Any:
    """Builds a torch extension from strings, or loads it from the cache. Its other arguments are those of `load`.

    Args:
        cpp_sources, cuda_sources: Code, which is joined into one file of each kind.
        functions: The names of the functions to bind, or a dict from those to their docstrings.
        with_pytorch_error_handling: Translate torch's errors and warnings in those functions.
        no_implicit_headers: Do not start the files with the headers of torch and CUDA.
        use_pch: Has no effect, since headers are always precompiled.

    Example:
        >>> source = "torch::Tensor twice(torch::Tensor x) { return 2 * x; }"
        >>> load_inline("twice", source, functions=["twice"]).twice(torch.ones(2))
    """

    def start(*headers: str) -> str:
        return "" if no_implicit_headers else "".join(f"#include <{each}>\n" for each in headers)

    cpp = _joined("cpp_sources", cpp_sources)
    if _has_only_plain_declarations(cpp) and not no_implicit_headers:
        cpp = f"{start(*FOR_BINDINGS)}namespace torch {{ using at::Tensor; }}\n{cpp}"
    else:
        cpp = start("torch/extension.h") + cpp
    cpp += "" if functions is None else _bindings(functions, with_pytorch_error_handling)
    cuda = _joined("cuda_sources", cuda_sources)
    cuda_texts = (start("torch/types.h", "cuda.h", "cuda_runtime.h") + cuda,) if cuda else ()
    return _load(
        name, SourceCode(texts=(cpp,)), SourceCode(texts=cuda_texts), extra_cflags=extra_cflags,
        extra_cuda_cflags=extra_cuda_cflags, extra_ldflags=extra_ldflags, extra_include_paths=extra_include_paths,
        verbose=verbose, with_cuda=with_cuda, is_python_module=is_python_module, eager=eager,
        has_sycl=bool(sycl_sources or with_sycl or extra_sycl_cflags),
    )  # fmt: skip
