"""Reads what compilers print: errors, warnings, and each entry point's resources."""

import re

from .outcome import Status

_ERROR = re.compile(r"\b(error|fatal)\b[ #\w-]*:|undefined reference|cannot find|multiple definition", re.I)
_WARNING = re.compile(r"\bwarning\b[ #\w-]*:", re.I)
# The scanner causes these by leaving out bodies and host code.
_HARMLESS = re.compile(
    r'annotation is ignored on|function "[^\n]*" was declared but never referenced|is not a template'
    r"|was referenced but not defined"
)
_UNKNOWN_NAME = re.compile(r'.*" (is undefined|has no member ")')
_MOST_WARNINGS = 8
_MISSING_HEADER = r"(?:open source file \"|fatal error: )"
_KILLED = re.compile(r"\bKilled\b|signal 9|code=137|out of memory|Cannot allocate memory|OUT_OF_MEMORY|bad_alloc")
_REMEDIES = {
    r"cc1plus": "This compiler has no C++ front end: install g++ (`apt install g++`) or set CXX.",
    _MISSING_HEADER + r"(cub|cuda|thrust|nv)/": (
        "That header is part of CCCL: `pip install 'nvidia-cuda-cccl<13.2'` (nvidia-cuda-cccl-cu12 for CUDA 12), "
        "or set CUDA_HOME to a toolkit."
    ),
    _MISSING_HEADER + r"(cuda_\w+|cooperative_groups|mma|vector_types|crt/\w+)\.h": (
        "That header comes with CUDA: `pip install nvidia-cuda-runtime nvidia-cuda-crt` (nvidia-cuda-runtime-cu12 "
        "and nvidia-cuda-nvcc-cu12 for CUDA 12), or set CUDA_HOME to a toolkit."
    ),
    _MISSING_HEADER + r"Python\.h": "Install Python's headers, as with `apt install python3-dev`.",
    _MISSING_HEADER + r"cu(blas|sparse|solver)\w*\.h": "A CUDA build of torch brings that header, as a toolkit does.",
    _MISSING_HEADER + r"curand\w*\.h": (
        "That header is part of cuRAND: `pip install nvidia-curand` (nvidia-curand-cu12 for CUDA 12), "
        "or set CUDA_HOME to a toolkit."
    ),
}
_RESOURCES = {
    "registers": r"Used (\d+) registers",
    "stack_bytes": r"(\d+) bytes stack frame",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
    "shared_bytes": r"(\d+) bytes smem",
}

Resources = dict[str, dict[str, int]]


def without_commands(output: str) -> str:
    """ninja echoes a failed command, whose words are not diagnostics."""
    return re.sub(r"^(FAILED: .*)\n.*", r"\1", output, flags=re.MULTILINE)


def _diagnostics(output: str, kind: re.Pattern[str]) -> list[str]:
    """Each is a line of that kind, with the indented lines after it, which quote the source."""
    blocks = re.findall(r"^\S.*(?:\n(?:[ \t].*|.*: note: .*))*", output, re.MULTILINE)
    return [block for block in blocks if kind.search(block.partition("\n")[0])]


def first_error(output: str) -> str:
    """Returns the first error, with a remedy where one is known."""
    errors = _diagnostics(output, _ERROR)
    # A parameter of an unknown type makes a function look like a variable, which draws other errors first.
    place = errors[0].partition(" error")[0] if errors else ""
    errors = [each for each in errors if each.startswith(place) and _UNKNOWN_NAME.match(each)] or errors
    error = "\n".join(errors[0].splitlines()[:30]) if errors else " ".join(output.splitlines()[-4:])
    remedies = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, error.partition("\n")[0]))
    return "\n".join([error, *remedies])


def was_killed(output: str) -> bool:
    """Indented lines quote the user's source, which may say anything."""
    return any(_KILLED.search(line) for line in output.splitlines() if not line.startswith(" "))


def status_of_failure(exit_status: int, output: str) -> Status:
    is_killed = exit_status < 0 or exit_status == 137 or was_killed(without_commands(output))
    return Status.KILLED if is_killed else Status.REJECTED


def warnings(output: str, foreign: tuple[str, ...]) -> list[str]:
    """Returns the first few warnings, without those that start with a `foreign` place."""
    found = dict.fromkeys(_diagnostics(output, _WARNING))
    shown = [each for each in found if not (each.startswith(foreign) or _HARMLESS.search(each))]
    return shown[:_MOST_WARNINGS] + ([f"and {len(shown) - _MOST_WARNINGS} more"] if shown[_MOST_WARNINGS:] else [])


def resources(output: str) -> Resources:
    """Reads the report of `ptxas -v`."""
    _, *parts = re.split(r"Compiling entry function '([^']+)'", output)
    return {
        name: {field: int(found[1]) if (found := re.search(sign, text)) else 0 for field, sign in _RESOURCES.items()}
        for name, text in sorted(zip(parts[::2], parts[1::2], strict=True))
    }
