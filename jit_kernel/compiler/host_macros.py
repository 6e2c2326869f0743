"""Asks the C++ compiler for the macros that it and the system's headers define, as nvcc would meet them."""

import re
import time

from ..errors import ToolchainError
from ..specs import device_flags
from . import process
from .toolchain import find_cxx
from .workspace import Workspace

# Every release of nvcc includes these ahead of a source.
_IMPLICIT = "".join(f"#include <{name}>\n" for name in ("stdlib.h", "limits.h", "string.h", "time.h", "new", "cmath"))


def host_macros(space: Workspace, deadline: float, directives: str) -> dict[str, str] | None:
    """Returns the definitions by name after these #define and #include lines, or None if the compiler cannot say."""
    try:
        compiler = find_cxx()
    except ToolchainError:
        return None
    flags = ["-std=c++20", *device_flags.for_host_compiler(space.spec.cuda_flags)]
    command = [*compiler.command, *flags, "-w", "-dM", "-E", space.write("macros.cc", directives + _IMPLICIT)]
    status, output = process.run(command, deadline - time.monotonic(), cwd=space.folder)
    if status or not all(line.startswith("#define ") for line in output.splitlines()):
        return None
    return {name: definition for definition, name in re.findall(r"#define ((\w+).*)", output)}
