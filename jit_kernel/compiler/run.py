"""Runs a build, and turns its failure into an error that names the cause."""

import contextlib
import logging
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import settings
from ..errors import CompileError, ToolchainError, is_transient
from ..specs.folders import torch_folders
from ..specs.interface import Interface
from ..specs.spec import CUBIN, INCLUDE_DIR, LIBRARY, Spec
from . import diagnostics, process
from .device import DeviceBuild, DeviceCompiler
from .plan import Plan
from .toolchain import Toolchain, device_compiler_kinds, find_toolchain, nvrtc_header_dirs
from .workspace import SHELL_SPECIAL, KeepSource, Workspace

log = logging.getLogger("jit_kernel")

UNITS_AT_A_TIME = 4  # of one library

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_LOW_DISK = 1 << 20
_MARKER = "started"


class BuildFailure(CompileError):
    """A `CompileError` with the compilers' whole output, for whoever can keep a log."""

    def __init__(self, message: str, output: str, *, transient: bool = False) -> None:
        super().__init__(message, transient=transient)
        self.output = output
        self.may_suit_nvcc = False
        self.is_in_source = True  # as opposed to the headers of torch or CUDA, or code of ours


@dataclass(frozen=True)
class Built:
    binary: bytes
    headers: set[str]  # real paths of what was read, the toolchain's own files aside
    output: str
    tools: Toolchain
    warnings: list[str]
    ptx: bytes = b""
    interface: Interface | None = None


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


def _foreign_places(tools: Toolchain) -> tuple[str, ...]:
    """How a diagnostic starts that is about no source of the user's."""
    toolkits = [str(include.parent) for compiler in tools.cuda_compilers for include in compiler.include_dirs]
    toolkits += [
        str(folder) for each in tools.cuda_compilers if each.kind == "NVRTC" for folder in nvrtc_header_dirs(each)
    ]
    ours = (f"{INCLUDE_DIR}/jit_kernel/{name}" for name in ("standard", "nvrtc", "device/signature.cuh"))
    return (*toolkits, *ours, *torch_folders(), "the entry point", "At end of source", "device.cu", "<cmath>")


def _failure(space: Workspace, status: int, output: str, reason: str | None = None) -> BuildFailure:
    """`reason` is the scanner's. It serves unless the compiler blames a line of the user's."""
    os.stat(space.folder / _MARKER)  # if the folder was deleted under us, report that instead
    title, printed, disk = space.spec.title, diagnostics.without_commands(output), os.statvfs(space.folder)
    if _DISK_FULL.search(output) or (disk.f_blocks and disk.f_bavail * disk.f_frsize < _LOW_DISK):
        return BuildFailure(f"no space left on the disk of {space.folder} to build {title}", output, transient=True)
    if diagnostics.was_killed(printed) or status < 0 or status == 137:
        return BuildFailure(
            f"the compiler was killed or ran out of memory while building {title}", output, transient=True
        )
    error = diagnostics.first_error(printed)
    is_in_source = bool(error) and not error.startswith(_foreign_places(space.tools))
    failure = BuildFailure(
        f"{error if is_in_source else reason or error}\nwhile building {title}", output or reason or ""
    )
    failure.is_in_source = is_in_source or bool(reason)
    return failure


def _headers(space: Workspace, scanned: set[str]) -> set[str]:
    names = set(scanned)
    for depfile in space.folder.glob("*.d"):
        text = os.fsdecode(depfile.read_bytes()).replace("\\\n", " ").partition(":")[2]
        names.update(re.sub(r"\\([ #:])", r"\1", name).replace("$$", "$") for name in re.findall(r"(?:\\ |\S)+", text))
    toolkits = (include for compiler in space.tools.cuda_compilers for include in compiler.include_dirs)
    prefixes = tuple(os.path.realpath(path) + os.sep for path in (space.folder, *toolkits))
    paths = {os.path.realpath(space.folder / space.with_real_paths(name)) for name in names}
    if not space.spec.builtin and space.spec.has_device_code:  # what a source includes of ours, the key has already
        prefixes += (os.path.realpath(INCLUDE_DIR) + os.sep,)
    return {path for path in paths if not path.startswith(prefixes) and os.path.isfile(path)} - space.kept_sources


def _device_code(compiler: DeviceCompiler) -> DeviceBuild:
    if compiler.space.spec.builtin:
        return compiler.compile_builtin()
    from .user_code import UserCode  # only this needs the scanner, which takes a while to import

    return UserCode(compiler).build()


def _compile(space: Workspace, deadline: float) -> Built:
    tools, built = space.tools, Built(b"", set(), "", space.tools, [])
    if tools.device:
        device = _device_code(DeviceCompiler(space, tools.device, deadline))
        output = space.with_real_paths(device.log)
        if device.cubin is None:
            failure = _failure(space, 1, output, device.reason)
            is_settled = failure.transient or device.is_final or diagnostics.is_crash(output)
            failure.may_suit_nvcc = tools.device.kind == "NVRTC" and not (is_settled or space.spec.builtin)
            raise failure
        built = Built(device.cubin, device.headers, output, tools, [], device.ptx, device.interface)
    if not space.spec.is_cubin:
        assert tools.ninja
        (space.folder / CUBIN).write_bytes(built.binary)
        Plan(space).write()
        status, more = process.run([tools.ninja, f"-j{UNITS_AT_A_TIME}"], deadline - time.monotonic(), cwd=space.folder)
        output, library = built.output + space.with_real_paths(more), space.folder / LIBRARY
        # Where SIGCHLD is ignored, as under Ray, every exit status reads as 0.
        if status or not library.exists() or "ninja: build stopped" in output:
            raise _failure(space, status, output)
        built = Built(library.read_bytes(), built.headers, output, tools, [])
    warnings = diagnostics.warnings(built.output, _foreign_places(tools))
    return replace(built, headers=_headers(space, built.headers), warnings=warnings)


def _build_with(tools: Toolchain, spec: Spec, scratch: Path, keep_source: KeepSource | None) -> Built:
    limit = settings.compile_timeout()
    with _working_folder(tools, scratch) as folder:
        space = Workspace(spec, tools, folder, keep_source)
        space.write(_MARKER, "")
        try:
            return _compile(space, time.monotonic() + limit)
        except subprocess.TimeoutExpired as timeout:
            message = f"building {spec.title} took over {limit:g} s (JIT_KERNEL_COMPILE_TIMEOUT) and was stopped"
            raise BuildFailure(message, (timeout.output or b"").decode(errors="replace"), transient=True) from None


def build(spec: Spec, tools: Toolchain, scratch: Path, keep_source: KeepSource | None = None) -> Built:
    """Compile in the empty folder `scratch`. Device code that NVRTC cannot take goes to nvcc, if that is allowed."""
    try:
        return _build_with(tools, spec, scratch, keep_source)
    except BuildFailure as failure:
        if not (failure.may_suit_nvcc and "nvcc" in device_compiler_kinds(spec.compiler)):
            raise
        first = failure
    try:
        (scratch / "nvcc").mkdir()
        built = _build_with(find_toolchain(replace(spec, compiler="nvcc")), spec, scratch / "nvcc", keep_source)
    except (ToolchainError, ValueError) as error:
        message = f"{first}\nIf the source is right, it needs nvcc, but: {error}"
        raise BuildFailure(message, first.output, transient=is_transient(error)) from None
    except BuildFailure as second:
        if second.is_in_source:
            raise
        cause = str(second).partition("\n")[0]
        raise BuildFailure(f"{first}\nnvcc fails too: {cause}", first.output + second.output) from None
    log.warning("%s is built by nvcc, because NVRTC cannot take it: %s", spec.title, str(first).partition("\n")[0])
    return built
