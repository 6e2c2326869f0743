"""Runs a build, and turns its failure into an error that names the cause."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ... import settings
from ...errors import CompileError, ToolchainError
from . import diagnostics, process
from .cubin import Cubin
from .device import CUBIN, compile_device_code
from .plan import LIBRARY, Plan
from .spec import Spec
from .toolchain import Toolchain
from .workspace import SHELL_SPECIAL, KeepSource, Workspace

UNITS_AT_A_TIME = 4  # of one library

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_KILLED = re.compile(r"\bKilled\b|signal 9|code=137|out of memory|Cannot allocate memory|OUT_OF_MEMORY|bad_alloc")
_LOW_DISK = 1 << 20


class BuildFailure(CompileError):
    """A `CompileError` with the compilers' whole output, for whoever can keep a log."""

    def __init__(self, message: str, output: str, *, transient: bool = False) -> None:
        super().__init__(message, transient=transient)
        self.output = output


@dataclass(frozen=True)
class Built:
    binary: bytes
    headers: set[str]  # real paths of what the compilers say they read, the toolchain's own files aside
    output: str


@contextlib.contextmanager
def _working_folder(tools: Toolchain, folder: Path) -> Iterator[Path]:
    """`folder`, unless nvcc is to run: it pastes its working directory into shell commands."""
    uses_nvcc = any(compiler.kind == "nvcc" for compiler in tools.cuda_compilers)
    if not (uses_nvcc and SHELL_SPECIAL.search(os.path.realpath(folder))):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="jit-kernel-") as plain:
        if SHELL_SPECIAL.search(os.path.realpath(plain)):
            raise ToolchainError(f"nvcc cannot work safely in {folder} or {plain}; set TMPDIR to a plain path")
        yield Path(plain)


def _failure(spec: Spec, status: int, output: str, folder: Path) -> BuildFailure:
    printed = diagnostics.without_commands(output)
    disk = os.statvfs(folder)
    if _DISK_FULL.search(output) or (disk.f_blocks and disk.f_bavail * disk.f_frsize < _LOW_DISK):
        return BuildFailure(f"no space left on the disk of {folder} to build {spec.title}", output, transient=True)
    # Indented lines quote the user's source, which may say anything.
    killed = any(_KILLED.search(line) for line in printed.splitlines() if not line.startswith(" "))
    if killed or status < 0 or status == 137:
        message = f"the compiler was killed or ran out of memory while building {spec.title}"
        return BuildFailure(message, output, transient=True)
    return BuildFailure(f"{diagnostics.first_error(printed)}\nwhile building {spec.title}", output)


def _headers(space: Workspace) -> set[str]:
    names: set[str] = set()
    for depfile in space.folder.glob("*.d"):
        text = os.fsdecode(depfile.read_bytes()).replace("\\\n", " ").partition(":")[2]
        names.update(re.sub(r"\\([ #:])", r"\1", name).replace("$$", "$") for name in re.findall(r"(?:\\ |\S)+", text))
    toolkits = (include for compiler in space.tools.cuda_compilers for include in compiler.include_dirs)
    prefixes = tuple(os.path.realpath(path) + os.sep for path in (space.folder, *toolkits))
    paths = {os.path.realpath(space.folder / space.with_real_paths(name)) for name in names}
    return {path for path in paths if not path.startswith(prefixes) and os.path.isfile(path)} - space.kept_sources


def _compile(space: Workspace, limit: float) -> tuple[int, str]:
    tools, deadline = space.tools, time.monotonic() + limit
    status, output = compile_device_code(space, tools.device, limit) if tools.device else (0, "")
    if space.spec.is_cubin or status:
        return status, output
    assert tools.ninja
    Plan(space).write()
    status, more = process.run([tools.ninja, f"-j{UNITS_AT_A_TIME}"], deadline - time.monotonic(), cwd=space.folder)
    return status, output + more


def build(spec: Spec, tools: Toolchain, scratch: Path, keep_source: KeepSource | None = None) -> Built:
    """Compile in the empty folder `scratch`."""
    limit = settings.compile_timeout()
    with _working_folder(tools, scratch) as folder:
        space = Workspace(spec, tools, folder, keep_source)
        marker = folder / space.write("started", "")
        try:
            status, output = _compile(space, limit)
        except subprocess.TimeoutExpired as timeout:
            message = f"building {spec.title} took over {limit:g} s (JIT_KERNEL_COMPILE_TIMEOUT) and was stopped"
            raise BuildFailure(message, (timeout.output or b"").decode(errors="replace"), transient=True) from None
        output, binary = space.with_real_paths(output), folder / (CUBIN if spec.is_cubin else LIBRARY)
        # Where SIGCHLD is ignored, as under Ray, every exit status reads as 0.
        if status or not binary.exists() or "ninja: build stopped" in output:
            os.stat(marker)  # if the folder was deleted under us, report that instead
            raise _failure(spec, status, output, folder)
        built = Built(binary.read_bytes(), _headers(space), output)
    if spec.entry and Cubin(built.binary).entry_symbol().decode() not in diagnostics.resources(output):
        raise BuildFailure(f"{spec.entry} is no kernel. {diagnostics.BAD_ENTRY}\nwhile building {spec.title}", output)
    return built
