"""Hands a spec's device code to the scanner in cuda_source/."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from ..cache.key import scan_own_sources
from ..compiler.toolchain import device_compiler_kinds, find_cuda
from ..compiler.workspace import macro_lines, source_names
from ..errors import CompileError, ToolchainError
from ..specs import flags, folders
from ..specs.spec import INCLUDE_DIR, SEARCH_OPTIONS, Option, Spec
from . import entries, program
from .preprocess import OURS, Lessons
from .program import Program
from .tokens import MAX_SOURCE_BYTES, Doubt

_USUAL_CUDA = (13, 0)  # for reading a source where there is no compiler


def macros(spec: Spec) -> tuple[str, str]:
    """The flags' macros that are meant for our headers and CUDA's, and the others, which must not reach those."""
    given: list[Option] = [("-D", name) for name in entries.macros_for(spec.labels)]
    given += ((option, value) for option, value in spec.options(cuda=True) if option in ("-D", "-U"))
    early = [each for each in given if OURS.match(each[1])]
    return macro_lines(early), macro_lines(each for each in given if each not in early)


def _text(path: str | Path) -> str:
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        return file.read(MAX_SOURCE_BYTES + 1)


def read(spec: Spec, cuda_version: tuple[int, int], lessons: Lessons, names: Sequence[str] | None = None) -> Program:
    """`names` are what diagnostics call the sources that are strings. Raises `Doubt`."""
    options = spec.options(cuda=True)
    files = [*(value for option, value in options if option == "-include"), *map(str, spec.device_files)]
    texts = [(_text(file), file) for file in files]
    texts += zip(spec.device_sources, names or source_names(spec, spec.device_sources, "cu"), strict=True)
    (early, late), labels = macros(spec), " ".join(spec.labels)
    everything = [*spec.device_sources, *map(_text, scan_own_sources(spec).stamps), early, late, labels]
    sources = program.Sources(
        texts=tuple(texts),
        early_macros=early,
        late_macros=late,
        folders=tuple(value for option, value in options if option in SEARCH_OPTIONS and not folders.is_known(value)),
        own_folder=str(INCLUDE_DIR),
        arch=str(spec.arch),
        cuda_version=cuda_version,
        flags=tuple(flags.for_nvcc(value for option, value in options if not option)),
        mentions=program.mentions(everything),
        admits_nvrtc=not spec.is_module,
    )
    return Program(sources, re.sub(rf"{entries.DEDUCED}\S*", "", labels), lessons)


def inspect(spec: Spec) -> Program:
    """For what a source declares, outside a build."""
    version = _USUAL_CUDA
    with contextlib.suppress(ToolchainError):
        version = find_cuda(str(spec.arch), *device_compiler_kinds(spec.compiler)).version
    try:
        return read(spec, version, {})
    except Doubt as doubt:
        raise CompileError(f"{doubt}\nwhile reading {spec.markers[0]}") from None


def parameter_names(spec: Spec, count: int) -> list[str]:
    candidates: list[list[str]] = []
    with contextlib.suppress(CompileError, Doubt, OSError):
        candidates = inspect(spec).entry(str(spec.entry)).parameter_names()
    return entries.names_of(count, candidates)
