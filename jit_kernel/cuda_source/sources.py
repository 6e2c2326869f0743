"""Hands a spec's device code to the scanner."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..ffi import tvm_ffi
from ..specs import device_flags, folders
from ..specs.dtypes import header_macros
from ..specs.flags import MACRO_OPTIONS, SEARCH_OPTIONS, Option, macro_lines, values_of
from ..specs.spec import INCLUDE_DIR, Spec
from .preprocess import OURS, LearnedMacros, PreprocessorOptions
from .program import Program, Sources
from .tokens import MAX_SOURCE_BYTES


def macros(spec: Spec) -> tuple[str, str]:
    """Returns the flags' macros that are meant for our headers and CUDA's, and those that must not reach them."""
    dtypes = [kind.removesuffix("*") for entry in spec.entries for kind in entry.types or ()]
    given = [Option("-D", name) for name in header_macros(dtypes)]
    given += (option for option in spec.cuda_options if option.name in MACRO_OPTIONS)
    early = [option for option in given if OURS.match(option.value)]
    return macro_lines(early), macro_lines(option for option in given if option not in early)


def _text(path: str | Path) -> str:
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        return file.read(MAX_SOURCE_BYTES + 1)


def read(
    spec: Spec,
    cuda_version: tuple[int, int],
    *,
    names: Sequence[str] | None = None,
    cuda_folders: tuple[str, ...] = (),
    learned_macros: LearnedMacros | None = None,
    ask_host: Callable[[str], Mapping[str, str] | None] | None = None,
) -> Program:
    """Raises `NeedsNvcc`. `names` are what diagnostics call the strings among the sources."""
    options = spec.cuda_options
    texts = [(_text(file), file) for file in (*values_of(options, "-include"), *map(str, spec.device.files))]
    texts += zip(spec.device.texts, names or spec.names_of_texts(spec.device.texts, "cu"), strict=True)
    reading = PreprocessorOptions(
        search_path=tuple(folder for folder in values_of(options, *SEARCH_OPTIONS) if not folders.is_known(folder)),
        own_folder=str(INCLUDE_DIR),
        cuda_version=cuda_version,
        cuda_folders=cuda_folders,
        dlpack_header=f"{tvm_ffi.libinfo.find_dlpack_include_path()}/dlpack/dlpack.h",
        has_host_flags=any(not flag.startswith(("-std=", "-O")) for flag in device_flags.for_host_compiler(options)),
        learned_macros=learned_macros or {},
        ask_host=ask_host,
    )
    early, late = macros(spec)
    sources = Sources(tuple(texts), early, late, str(spec.arch), tuple(device_flags.for_nvcc(options)))
    return Program(sources, reading, " ".join(entry.expression for entry in spec.entries))
