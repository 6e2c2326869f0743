"""The flags for device code that are neither macros nor paths: which decide a cubin, and how NVRTC spells those."""

import re
from collections.abc import Iterable, Iterator

from .flags import Option, values_of

_ALIASES = {
    "-use_fast_math": "--use_fast_math",
    "--std": "-std",
    "--device-debug": "-G",
    "--device-as-default-execution-space": "-default-device",
    "-Xptxas": "--ptxas-options",
    "--compiler-options": "-Xcompiler",
    "-expt-relaxed-constexpr": "--expt-relaxed-constexpr",
    "-expt-extended-lambda": "--expt-extended-lambda",
    "-extended-lambda": "--expt-extended-lambda",
    "--extended-lambda": "--expt-extended-lambda",
}
MACROS_OF_BOTH_HALVES = {
    "--expt-relaxed-constexpr": "__CUDACC_RELAXED_CONSTEXPR__",
    "--expt-extended-lambda": "__CUDACC_EXTENDED_LAMBDA__",
    "--use_fast_math": "__USE_FAST_MATH__",
    "-G": "__CUDACC_DEBUG__",
}
_TARGETS = r"-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code"
# We choose the target and the output, and link nothing.
_OURS = (
    rf"{_TARGETS}|-rdc|--relocatable-device-code|-t|--threads|-x|-cudart|--cudart|-Xlinker|-Xfatbin|--?compress-mode"
)
_OF_THE_HOST = r"-Xcompiler|-Xcudafe|-ccbin|--compiler-bindir|--?Werror|--optimize"
_TAKES_VALUE = re.compile(
    rf"{_OURS}|{_OF_THE_HOST}|-std|--ptxas-options|--?(maxrregcount|ftz|fmad|prec-(div|sqrt)|diag-\w+|split-compile)"
)
_UNWANTED = re.compile(
    rf"({_OURS})=.*|-(c|dc|shared|cubin|ptx|fatbin|t\d+|l(?!ineinfo)\w+)|--(compile|device-c|shared)"
)
_NOT_FOR_NVRTC = re.compile(
    rf"({_OF_THE_HOST})=.*|-(O\d|g|m64|v|MD|MMD|pthread)|--expt-.*|--?W[\w-]+|--?(allow-unsupported|forward-unknown)-.*"
    r"|--?(debug|verbose|keep|res-usage|resource-usage|src-in-ptx|source-in-ptx|static-global-template-stub.*)"
)
# nvcc preprocesses with the host's compiler, and lays out types as that does.
_HARMLESS_ON_HOST = re.compile(
    r"-(O\w*|W(?!p).*|w|g\w*|pthread|pipe|rdynamic|m64|mtune=.*|std=.*|f(PIC|pic|PIE|openmp|visibility.*|diagnostics.*"
    r"|(no-)?(strict-aliasing|omit-frame-pointer|exceptions|rtti|permissive|unroll-loops|wrapv|stack-protector.*)))"
)


def _joined(options: Iterable[Option]) -> Iterator[str]:
    """Gives each flag as one word, in one spelling."""
    remaining = iter(values_of(options, ""))
    for flag in remaining:
        name, equals, value = flag.partition("=")
        name = _ALIASES.get(name, name)
        if not equals and _TAKES_VALUE.fullmatch(name):
            equals, value = "=", next(remaining, "")
        yield name + equals + value


def _forwarded(flag: str) -> list[str]:
    return re.split("[ ,]+", flag.partition("=")[2].strip("\"'"))


def asks_for_specific_arch(options: Iterable[Option]) -> bool:
    return any(re.match(rf"({_TARGETS})=.*_\d+a\b", flag) for flag in _joined(options))


def without_targets(options: Iterable[Option]) -> tuple[Option, ...]:
    """Leaves out the flags that name a target or an output, since we choose those."""
    options = tuple(options)
    return (*(each for each in options if each.name), *(Option("", flag) for flag in for_nvcc(options)))


def for_nvcc(options: Iterable[Option]) -> list[str]:
    return [flag for flag in _joined(options) if not _UNWANTED.fullmatch(flag)]


def for_host_compiler(options: Iterable[Option]) -> list[str]:
    """Returns the flags that nvcc would hand to the C++ compiler, with which it preprocesses."""
    found: list[str] = []
    for flag in for_nvcc(options):
        if flag.startswith("-Xcompiler="):
            found += _forwarded(flag)
        elif re.fullmatch(r"-O\d|-std=.*|-pthread", flag):
            found.append(flag)
    return found


def for_nvrtc(options: Iterable[Option]) -> list[str]:
    """A flag that we do not know stays, so NVRTC refuses it unless it knows it. So does a doubtful one for the host."""
    found: list[str] = []
    for flag in for_nvcc(options):
        name = flag.partition("=")[0]
        if name == "--ptxas-options":
            found += (f"{name}={each}" for each in _forwarded(flag))
        elif name == "-Xcompiler":
            found += (f"{name}={each}" for each in _forwarded(flag) if not _HARMLESS_ON_HOST.fullmatch(each))
        elif not _NOT_FOR_NVRTC.fullmatch(flag):
            found.append(flag)
    return found
