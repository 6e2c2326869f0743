"""nvcc's flags for device code: which of them decide a cubin, and how NVRTC spells those."""

import re
from collections.abc import Iterable, Iterator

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


def words(flags: Iterable[str]) -> tuple[str, ...]:
    """Build scripts often hold an option and its value in one string. A macro or a path may have spaces of its own."""
    is_whole = re.compile(r"-[DUIL]|-i|--(include|system|pre)-|[^-]").match
    return tuple(word for flag in flags for word in ([flag] if is_whole(flag) else flag.split()))


def _joined(flags: Iterable[str]) -> Iterator[str]:
    """Each as one word, in one spelling."""
    remaining = iter(flags)
    for flag in remaining:
        name, equals, value = flag.partition("=")
        name = _ALIASES.get(name, name)
        if not equals and _TAKES_VALUE.fullmatch(name):
            equals, value = "=", next(remaining, "")
        yield name + equals + value


def asks_for_specific_arch(flags: Iterable[str]) -> bool:
    return any(re.match(rf"({_TARGETS})=.*_\d+a\b", flag) for flag in _joined(flags))


def for_nvcc(flags: Iterable[str]) -> list[str]:
    return [flag for flag in _joined(flags) if not _UNWANTED.fullmatch(flag)]


def for_nvrtc(flags: Iterable[str]) -> list[str]:
    """A flag that we do not know stays, so NVRTC refuses it unless it knows it. So does a doubtful one for the host."""
    found: list[str] = []
    for flag in for_nvcc(flags):
        name, _, value = flag.partition("=")
        values = re.split("[ ,]+", value.strip("\"'"))
        if name == "--ptxas-options":
            found += (f"{name}={each}" for each in values)
        elif name == "-Xcompiler":
            found += (f"{name}={each}" for each in values if not _HARMLESS_ON_HOST.fullmatch(each))
        elif not _NOT_FOR_NVRTC.fullmatch(flag):
            found.append(flag)
    return found
