"""Runs a build, and turns its failure into an error that names the cause."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import settings
from ..errors import CompileError, ToolchainError
from . import process
from .plan import LIBRARY, SHELL_SPECIAL, Plan
from .spec import Spec
from .toolchain import Toolchain

_DIAGNOSTIC = re.compile(r"\b(error|fatal)\b[ #\w-]*:|undefined reference|cannot find|multiple definition", re.I)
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
    library: bytes
    headers: set[str]  # real paths of what the compilers say they read, the toolchain's own files aside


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
    # ninja echoes the failed command, whose words are not diagnostics.
    lines = re.sub(r"^(FAILED: .*)\n.*", r"\1", output, flags=re.MULTILINE).splitlines()
    disk = os.statvfs(folder)
    if _DISK_FULL.search(output) or (disk.f_blocks and disk.f_bavail * disk.f_frsize < _LOW_DISK):
        return BuildFailure(f"no space left on the disk of {folder} to build {spec.title}", output, transient=True)
    # Indented lines quote the user's source, which may say anything.
    if status < 0 or any(_KILLED.search(line) for line in lines if not line.startswith(" ")):
        message = f"the compiler was killed or ran out of memory while building {spec.title}"
        return BuildFailure(message, output, transient=True)
    first = next((line for line in lines if _DIAGNOSTIC.search(line)), None)
    return BuildFailure(f"{first or ' '.join(lines[-4:])}\nwhile building {spec.title}", output)


def _headers(plan: Plan, tools: Toolchain, folder: Path) -> set[str]:
    names: set[str] = set()
    for depfile in folder.glob("*.d"):
        text = os.fsdecode(depfile.read_bytes()).replace("\\\n", " ").partition(":")[2]
        names.update(re.sub(r"\\([ #:])", r"\1", name).replace("$$", "$") for name in re.findall(r"(?:\\ |\S)+", text))
    own = (folder, *(include for compiler in tools.cuda_compilers for include in compiler.include_dirs))
    prefixes = tuple(os.path.realpath(path) + os.sep for path in own)
    paths = {os.path.realpath(folder / plan.with_real_paths(name)) for name in names}
    return {path for path in paths if not path.startswith(prefixes) and os.path.isfile(path)}


def build(spec: Spec, tools: Toolchain, scratch: Path) -> Built:
    """Compile and link in the empty folder `scratch`."""
    limit = settings.compile_timeout()
    with _working_folder(tools, scratch) as folder:
        plan = Plan(spec, tools, folder)
        plan.write()
        try:
            status, output = process.run([tools.ninja, "-j4"], limit, cwd=folder)
        except subprocess.TimeoutExpired as timeout:
            message = f"building {spec.title} took over {limit:g} s (JIT_KERNEL_COMPILE_TIMEOUT) and was stopped"
            raise BuildFailure(message, (timeout.output or b"").decode(errors="replace"), transient=True) from None
        if status:
            os.stat(folder / "build.ninja")  # if the folder was deleted under us, report that instead
            raise _failure(spec, status, plan.with_real_paths(output), folder)
        return Built((folder / LIBRARY).read_bytes(), _headers(plan, tools, folder))
