"""Builds SGLang's own JIT modules with our loader.

SGLang's `load_jit` runs until it has worked out all sources and flags, and is stopped just before it would build. So
its arguments and settings mean what they mean without us.
"""

import json
import os
import shlex
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import JitKernelError
from ..loader import resolve
from ..once import cache_once
from ..specs import flags
from ..specs.spec import LibrarySpec, SourceCode
from .choice import Original, log

# With any of these, the user wants to see SGLang's own build.
_SETTINGS = ("SGLANG_JIT_FORCE_RECOMPILE", "SGLANG_JIT_DEBUG_TRACE", "SGLANG_JIT_LOG_RESOURCE_USAGE")

# For each architecture, the modules whose kernels had nvcc's machine code: see tools/sglang_modules.py.
SAME_AS_NVCC = Path(__file__).with_name("same_as_nvcc.json")

_is_describing = ContextVar("is_describing", default=False)


class _BuildSpecFound(BaseException):
    """Carries SGLang's `BuildSpec` out of its `load_jit`."""


def intercept(original: Original, build: Any) -> Any:
    if _is_describing.get():
        raise _BuildSpecFound(build)
    return original(build)


def describe(original: Original, *markers: Any, **options: Any) -> Any:
    """SGLang's `BuildSpec`, or the module itself if the other hook is not in place."""
    token = _is_describing.set(True)
    try:
        return original(*markers, **options)
    except _BuildSpecFound as described:
        return described.args[0]
    finally:
        _is_describing.reset(token)


def _words(given: Iterable[str]) -> tuple[str, ...]:
    """SGLang quotes only paths, and leaves the other flags to ninja and a shell."""
    words = []
    for flag in given:
        if flag[:2] not in ("-I", "-L") and set(flag) & set("$`"):
            raise ValueError(f"a shell would expand the flag {flag!r}")
        words += [flag] if flag[:2] in ("-I", "-L") and flag[2:] else shlex.split(flag)
    return tuple(words)


def _with_relative_includes(build: Any) -> tuple[Any, tuple[Path, ...]]:
    """So that neither the cache key nor a record has a path of this machine. Also the folders that they then need."""
    from msgspec.structs import replace

    names: dict[str, str] = {}
    roots: dict[Path, None] = {}
    for file in map(Path, build.sources):
        names[str(file)] = name = f"{file.parent.name}/{file.name}"
        if any(
            os.path.exists(f"{folder}/{name}") and not file.samefile(f"{folder}/{name}")
            for folder in (*build.include_paths, *roots)
        ):
            raise ValueError(f"another {name} comes first on its include path")
        roots[file.parent.parent] = None
    files = {kind: tuple(names[file] for file in getattr(build, kind)) for kind in ("cpp_files", "cuda_files")}
    return replace(build, **files), tuple(roots)


def sources_label(build: Any) -> str:
    """Names a module by its sources, which all of its variants share."""
    return " ".join(sorted(f"{file.parent.name}/{file.name}" for file in map(Path, build.sources)))


@cache_once
def _same_as_nvcc() -> dict[str, list[str]]:
    return json.loads(SAME_AS_NVCC.read_text(encoding="utf-8"))


def spec_of(build: Any) -> LibrarySpec:
    """Raises `ValueError` or `OSError` for one that we cannot build as SGLang would."""
    roots: tuple[Path, ...] = ()
    label = sources_label(build)
    if build.header_only:
        build, roots = _with_relative_includes(build)
    units, arch = build.translation_units(), build.compile_arch
    if any(unit.source is None and not unit.filename.endswith((".cu", ".cc", ".cpp")) for unit in units):
        raise ValueError("a source is neither CUDA nor C++")

    def code(is_cuda: bool) -> SourceCode:
        own = [unit for unit in units if unit.is_cuda == is_cuda]
        files = tuple(Path(unit.filename) for unit in own if unit.source is None)
        return SourceCode(files, tuple(unit.source for unit in own if unit.source is not None))

    target = f"{arch.major}{arch.minor}{arch.suffix}" if build.has_device_code else None
    return LibrarySpec(
        markers=("sglang", *build.module_args),
        arch=target,
        cpp=code(is_cuda=False),
        cuda=code(is_cuda=True),
        cxx_flags=flags.parse(_words(build.cflags)),
        cuda_flags=flags.parse_for_nvcc(_words(build.cuda_cflags)) if build.has_device_code else (),
        link_flags=flags.parse_for_linker(_words(build.ldflags)),
        include_paths=(*(Path(folder).absolute() for folder in build.include_paths), *roots),
        header_only=False,
        prefers_nvcc=label not in _same_as_nvcc().get(str(target).rstrip("af"), ()),
    )


def load_jit(original: Original, *markers: Any, **options: Any) -> Any:
    from sglang.kernels.jit.utils.compile import loader
    from sglang.srt.environ import envs

    if loader.is_sail_runtime() or any(getattr(envs, name).get() for name in _SETTINGS):
        return original(*markers, **options)
    if not isinstance(build := describe(original, *markers, **options), loader.BuildSpec):
        return build
    try:
        spec = spec_of(build)
        if not envs.SGLANG_CRASH_ON_JIT_COMPILE.get() or resolve.is_cached(spec):
            return resolve.load(spec).module
    except (JitKernelError, ValueError, OSError) as error:
        if settings.no_compile() and isinstance(error, JitKernelError):
            raise
        log.warning("%s is left to SGLang's loader: %s", build.module_name, error)
    return original(*markers, **options)
