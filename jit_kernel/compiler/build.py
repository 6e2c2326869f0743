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
from typing import TYPE_CHECKING, Any

from .. import settings
from ..errors import CompileError, ToolchainError, is_transient
from ..ffi import tvm_ffi
from ..once import no_fork
from ..specs.folders import torch_folders
from ..specs.interface import Interface
from ..specs.spec import CUBIN, INCLUDE_DIR, LIBRARY, ExtensionSpec, LibrarySpec, Spec
from . import diagnostics, process
from .device import DeviceBuild, DeviceCompiler, Way
from .outcome import Status
from .plan import NinjaFile, Prebuilt
from .toolchain import Toolchain, device_compiler_kinds, find_cuda, find_toolchain, nvrtc_header_dirs
from .workspace import SHELL_SPECIAL, KeepSource, Workspace

if TYPE_CHECKING:
    from .halves import Halves
    from .host_code import HostCompiler, HostObject, Parts

log = logging.getLogger("jit_kernel")

UNITS_AT_A_TIME = 4  # of one library

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_LOW_DISK = 1 << 20
_MARKER = "started"
_BUILT_BY_NVCC = "%s is built by nvcc, because NVRTC cannot take it: %s"


class BuildFailure(CompileError):
    """A `CompileError` with the compilers' whole output, for whoever can keep a log."""

    def __init__(self, message: str, output: str, *, transient: bool = False) -> None:
        super().__init__(message, transient=transient)
        self.output = output
        self.is_final = True  # as opposed to one that another way of compiling may not have
        self.may_be_plain = False


class _StartOver(Exception):
    """A library has turned out to need nvcc, which cannot join the build as it is."""

    def __init__(self, tools: Toolchain) -> None:
        self.tools = tools


@dataclass(frozen=True)
class Built:
    binary: bytes
    headers: set[str]  # real paths of what was read, the toolchain's own files aside
    output: str
    tools: Toolchain
    warnings: list[str]
    ptx: bytes = b""
    interface: Interface | None = None
    description: dict[str, Any] | None = None  # of an extension


def _is_safe_for_nvcc(folder: Path) -> bool:
    """nvcc pastes its working directory into shell commands."""
    return not SHELL_SPECIAL.search(os.path.realpath(folder))


@contextlib.contextmanager
def _working_folder(tools: Toolchain, folder: Path) -> Iterator[Path]:
    """Gives `folder`, unless nvcc is to run and that is not safe for it."""
    if _is_safe_for_nvcc(folder) or not any(compiler.kind == "nvcc" for compiler in tools.cuda_compilers):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="jit-kernel-") as plain:
        if not _is_safe_for_nvcc(Path(plain)):
            raise ToolchainError(f"nvcc cannot work safely in {folder} or {plain}; set TMPDIR to a plain path")
        yield Path(plain)


def _foreign_places(tools: Toolchain) -> tuple[str, ...]:
    """Says how a diagnostic starts that is about no source of the user's."""
    toolkits = [str(include.parent) for compiler in tools.cuda_compilers for include in compiler.include_dirs]
    toolkits += [
        str(folder) for each in tools.cuda_compilers if each.kind == "NVRTC" for folder in nvrtc_header_dirs(each)
    ]
    ours = (f"{INCLUDE_DIR}/jit_kernel/{name}" for name in ("standard", "nvrtc", "device/signature.cuh"))
    return (*toolkits, *ours, *torch_folders(), "the entry point", "At end of source", "device.cu", "<cmath>")


def _failure(space: Workspace, status: Status, output: str, reason: str | None = None) -> BuildFailure:
    """`reason` is the scanner's. It serves unless the compiler blames a line of the user's."""
    os.stat(space.folder / _MARKER)  # if the folder was deleted under us, report that instead
    title, printed, disk = space.spec.title, diagnostics.without_commands(output), os.statvfs(space.folder)
    if _DISK_FULL.search(output) or (disk.f_blocks and disk.f_bavail * disk.f_frsize < _LOW_DISK):
        return BuildFailure(f"no space left on the disk of {space.folder} to build {title}", output, transient=True)
    if status is Status.KILLED:
        return BuildFailure(
            f"the compiler was killed or ran out of memory while building {title}", output, transient=True
        )
    error = diagnostics.first_error(printed)
    is_in_source = bool(error) and not error.startswith(_foreign_places(space.tools))
    return BuildFailure(f"{error if is_in_source else reason or error}\nwhile building {title}", output or reason or "")


def headers_read(space: Workspace, scanned: set[str]) -> set[str]:
    """Adds those that the compilers report, and leaves out the toolchain's own."""
    names = set(scanned)
    for depfile in space.folder.glob("*.d"):
        text = os.fsdecode(depfile.read_bytes()).replace("\\\n", " ").partition(":")[2]
        names.update(re.sub(r"\\([ #:])", r"\1", name).replace("$$", "$") for name in re.findall(r"(?:\\ |\S)+", text))
    toolkits = (include for compiler in space.tools.cuda_compilers for include in compiler.include_dirs)
    of_tvm_ffi = (tvm_ffi.libinfo.find_dlpack_include_path(),) if scanned else ()
    prefixes = tuple(os.path.realpath(path) + os.sep for path in (space.folder, *toolkits, *of_tvm_ffi))
    paths = {os.path.realpath(space.folder / space.with_real_paths(name)) for name in names}
    if space.spec.has_users_device_code or space.tools.nvrtc:  # what a source includes of ours, the key has already
        prefixes += (os.path.realpath(INCLUDE_DIR) + os.sep,)
    return {path for path in paths if not path.startswith(prefixes) and os.path.isfile(path)} - space.kept_sources


def _device_code(compiler: DeviceCompiler, way: Way) -> DeviceBuild:
    if not compiler.space.spec.has_users_device_code:
        return compiler.compile_builtin()
    with no_fork:
        from .user_code import UserCode  # only this needs the scanner, which takes a while to import

    return UserCode(compiler, way).build()


def _hand_to_nvcc(space: Workspace, failure: BuildFailure) -> None:
    """Adds nvcc to the tools, for a unit that failed without it. Raises if that cannot be."""
    spec, tools = space.spec, space.tools
    assert spec.arch and tools.nvrtc and isinstance(spec, LibrarySpec)
    if failure.transient or "nvcc" not in device_compiler_kinds(spec.compiler):
        raise failure
    if spec.emulated:
        raise _with_nvccs_failure(failure, ToolchainError("a library that nvcc builds cannot run under emulation"))
    try:
        nvcc = tools.nvcc or find_cuda(spec.arch, "nvcc")
    except ToolchainError as error:
        raise _with_nvccs_failure(failure, error) from None
    space.tools = replace(tools, nvcc=nvcc)
    if nvcc.version[0] != tools.nvrtc.version[0]:  # all host code of a library calls one version of CUDA's runtime
        log.warning(_BUILT_BY_NVCC, spec.title, _first_line(failure))
        raise _StartOver(replace(space.tools, nvrtc=None))
    if not _is_safe_for_nvcc(space.folder):
        raise _StartOver(space.tools)


def _halves(space: Workspace, spec: LibrarySpec, parts: "Parts") -> tuple["Halves", list[str]]:
    """Builds what it can with no nvcc. Also returns the reason for each unit that is left to nvcc."""
    with no_fork:
        from .halves import Halves  # with the scanner, which takes a while to import
        from .host_code import HostFailure

    halves, reasons = Halves(space, spec, parts), []
    try:
        halves.build()
    except HostFailure as error:
        raise _failure(space, error.compiled.status, error.compiled.log) from None
    for unit in halves.units:
        if unit.failure:
            failure = _failure(space, unit.failure.status, unit.failure.log, unit.reason)
            if unit.number is None:
                raise failure
            _hand_to_nvcc(space, failure)
            reasons.append(_first_line(failure))
    return halves, reasons


def host_half_alone(
    space: Workspace, spec: LibrarySpec, file: str, parts: "Parts"
) -> tuple["HostCompiler", "HostObject", set[str]]:
    """Builds the host half of a spec's one CUDA unit. Also returns the headers that the scanner read."""
    with no_fork:
        from .halves import Halves, LibraryUnit

    space.write(_MARKER, "")
    halves, unit = Halves(space, spec, parts), LibraryUnit(file, 0)
    try:
        unit.attempt(halves.check_lazily)
    except subprocess.TimeoutExpired as timeout:
        raise _timed_out(spec, timeout) from None
    if unit.failure:
        raise _failure(space, unit.failure.status, unit.failure.log, unit.reason)
    assert unit.host
    return halves.compiler, unit.host, unit.headers


def _timed_out(spec: Spec, timeout: subprocess.TimeoutExpired) -> BuildFailure:
    message = (
        f"building {spec.title} took over {settings.compile_timeout():g} s (JIT_KERNEL_COMPILE_TIMEOUT) and was stopped"
    )
    return BuildFailure(message, (timeout.output or b"").decode(errors="replace"), transient=True)


def _library(space: Workspace, spec: LibrarySpec, built: Built, parts: "Parts") -> Built:
    """`built` has the library's device files."""
    assert space.tools.ninja
    (space.folder / CUBIN).write_bytes(built.binary)
    halves, reasons = (
        _halves(space, spec, parts) if space.tools.nvrtc or isinstance(spec, ExtensionSpec) else (None, [])
    )
    units = [unit for unit in halves.units if not unit.failure] if halves else []
    NinjaFile(space, spec, halves.prebuilt() if halves else Prebuilt()).write()
    jobs = parts.jobs if isinstance(spec, ExtensionSpec) else UNITS_AT_A_TIME
    status, more = process.run([space.tools.ninja, f"-j{jobs}"], settings.compile_timeout(), cwd=space.folder)
    more, library = space.with_real_paths(more), space.folder / LIBRARY
    # Where SIGCHLD is ignored, as under Ray, every exit status reads as 0.
    if status or not library.exists() or "ninja: build stopped" in more:
        raise _failure(space, diagnostics.status_of_failure(status, more), built.output + more)
    for reason in reasons:
        log.warning(_BUILT_BY_NVCC, spec.title, reason)
    headers = built.headers.union(*(unit.headers for unit in units))
    output = "".join([built.output, *(unit.log for unit in units), more])
    description = halves.description() if halves else None
    return Built(library.read_bytes(), headers, output, space.tools, [], description=description)


def _compile(space: Workspace, way: Way, deadline: float, parts: "Parts") -> Built:
    spec, tools = space.spec, space.tools
    built = Built(b"", set(), "", tools, [])
    if tools.device:
        device = _device_code(DeviceCompiler(space, tools.device, deadline), way)
        compiled, output = device.compiled, space.with_real_paths(device.compiled.log)
        if compiled.status is not Status.BUILT:
            failure = _failure(space, compiled.status, output, device.reason)
            failure.is_final = failure.transient or device.is_final or compiled.status is Status.CRASHED
            failure.may_be_plain = device.may_be_plain
            raise failure
        built = Built(compiled.cubin, device.headers, output, tools, [], compiled.ptx, device.interface)
    if isinstance(spec, LibrarySpec):
        built = _library(space, spec, built, parts)
    warnings = diagnostics.warnings(built.output, _foreign_places(built.tools))
    return replace(built, headers=headers_read(space, built.headers), warnings=warnings)


def _build_with(
    tools: Toolchain, spec: Spec, way: Way, scratch: Path, parts: "Parts", keep_source: KeepSource | None
) -> Built:
    limit = settings.compile_timeout()
    scratch.mkdir()
    with _working_folder(tools, scratch) as folder:
        space = Workspace(spec, tools, folder, keep_source)
        space.write(_MARKER, "")
        try:
            return _compile(space, way, time.monotonic() + limit, parts)
        except subprocess.TimeoutExpired as timeout:
            raise _timed_out(spec, timeout) from None
        except _StartOver as again:
            tools = again.tools
    return _build_with(tools, spec, way, scratch / "again", parts, keep_source)


def _ways(spec: Spec, tools: Toolchain) -> list[Way]:
    if not tools.device or tools.device.kind == "nvcc":
        return [Way.NVCC]
    if not spec.has_users_device_code:
        return [Way.PLAIN]
    return [way for way in Way if way is not Way.NVCC or "nvcc" in device_compiler_kinds(spec.compiler)]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _with_nvccs_failure(first: BuildFailure, second: Exception) -> BuildFailure:
    """Either error may be the real one, so the message has both unless they are about the same line."""
    if not isinstance(second, BuildFailure):
        message = f"{first}\nIf the source is right, it needs nvcc, but: {second}"
        return BuildFailure(message, first.output, transient=is_transient(second))
    is_same = _first_line(first).partition(": ")[0] == _first_line(second).partition(": ")[0]
    says_nothing_more = is_same or str(first).startswith("ptxas")  # which knows no line
    message = (
        str(second) if says_nothing_more else f"{first}\nnvcc fails too: {second}".rpartition("\nwhile building")[0]
    )
    return BuildFailure(message, first.output + second.output)


def build(spec: Spec, tools: Toolchain, scratch: Path, parts: "Parts", keep_source: KeepSource | None = None) -> Built:
    """Compiles in the empty folder `scratch`, in the first way that takes the spec's device code."""
    first: BuildFailure | None = None
    for way in _ways(spec, tools):
        if first and way is Way.PLAIN and not first.may_be_plain:
            break
        try:
            takes_over = first and way is Way.NVCC
            own_tools = find_toolchain(replace(spec, compiler="nvcc")) if takes_over else tools
            built = _build_with(own_tools, spec, way, scratch / way.name.lower(), parts, keep_source)
        except (BuildFailure, ToolchainError, ValueError) as error:
            if isinstance(error, BuildFailure) and (error.transient or (error.is_final and not first)):
                raise
            if not first:
                if not isinstance(error, BuildFailure):
                    raise
                first = failure = error
            elif way is Way.NVCC:
                failure = _with_nvccs_failure(first, error)
            continue
        if first and way is Way.NVCC:
            log.warning(_BUILT_BY_NVCC, spec.title, _first_line(first))
        elif first:
            log.warning(
                "%s is built as plain NVRTC code, since read as nvcc's it fails: %s", spec.title, _first_line(first)
            )
        return built
    raise failure
