"""Runs NVRTC or nvcc on one translation unit of device code."""

import contextlib
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from ..specs import device_flags
from ..specs.flags import SEARCH_OPTIONS, values_of
from ..specs.folders import python_folder, torch_folders
from ..specs.interface import Interface
from ..specs.spec import CUBIN, DEVICE_FLAGS, INCLUDE_DIR, BuiltinSpec
from . import diagnostics, nvrtc, process
from .outcome import Compiled, Status
from .toolchain import Cuda, nvrtc_header_dirs, wheel_header_dirs
from .workspace import PLAIN, Workspace

_REPORT = "--ptxas-options=-v"  # of registers and spills
_PLAIN_FOR_NVRTC = re.compile(r'[^"\\\n]+')
_STANDARD_HEADERS = INCLUDE_DIR / "jit_kernel" / "nvrtc"
# What torch.utils.cpp_extension would define, and what lets a CPU build of torch serve.
_FOR_TORCH = """\
#define TORCH_EXTENSION_NAME extension
#define TORCH_API_INCLUDE_EXTENSION_H
#define C10_CUDA_NO_CMAKE_CONFIGURE_FILE
"""


class Way(Enum):
    """How device code is compiled. A user's is tried in this order."""

    REDUCED = auto()  # by NVRTC, after the scanner has made it what nvcc would see
    NVCC = auto()
    PLAIN = auto()  # by NVRTC as it is: our own kernels, and sources that are written for NVRTC alone


@dataclass
class DeviceBuild:
    compiled: Compiled
    interface: Interface | None = None
    headers: set[str] = field(default_factory=set)  # that the scanner read
    reason: str | None = None  # what the scanner finds wrong with the source
    is_final: bool = False  # whether every other way would fail too
    may_be_plain: bool = False  # whether `Way.PLAIN` may follow, since the scanner had no doubt of the source's meaning


class DeviceCompiler:
    """Its methods raise `subprocess.TimeoutExpired` past the deadline."""

    def __init__(self, space: Workspace, compiler: Cuda, deadline: float) -> None:
        self.space, self.version, self.deadline = space, compiler.version, deadline
        self._compiler, self._is_nvrtc = compiler, compiler.kind == "NVRTC"
        self._plain = _PLAIN_FOR_NVRTC if self._is_nvrtc else PLAIN
        self.header_folders = tuple(map(str, nvrtc_header_dirs(compiler) if self._is_nvrtc else compiler.include_dirs))

    def include(self, file: Path) -> str:
        return self.space.include(file, self._plain)

    def sources(self) -> str:
        """Returns the lines that include the spec's device code."""
        spec = self.space.spec
        files = [*map(Path, values_of(spec.cuda_flags, "-include")), *spec.device.files]
        return "".join(self.space.includes(files, spec.device.texts, "cu", self._plain))

    def compile_builtin(self) -> DeviceBuild:
        text = self.space.preamble(self.space.spec.cuda_options) + self.sources()
        return DeviceBuild(self.with_nvrtc(text) if self._is_nvrtc else self.with_nvcc(text))

    def _flags(self, given: list[str], more: Sequence[str]) -> list[str]:
        """NVRTC refuses an option that is there twice."""
        ours = [] if any(flag.startswith("-std=") for flag in given) else DEVICE_FLAGS
        if "-G" in more:
            given = [flag for flag in given if not re.match(r"-lineinfo|--generate-line|--ptxas-options|--?dopt", flag)]
        return list(dict.fromkeys([*ours, _REPORT, *more, *given]))

    def with_nvrtc(self, text: str, more: Sequence[str] = (), first_folders: Iterable[str] = ()) -> Compiled:
        space, compiler = self.space, self._compiler
        spec = space.spec
        given = values_of(spec.cuda_options, *SEARCH_OPTIONS)
        search = (".", *first_folders, *given, *self.header_folders, str(_STANDARD_HEADERS))
        target = f"{'compute' if isinstance(spec, BuiltinSpec) and spec.ptx_only else 'sm'}_{spec.arch}"
        words = [f"-arch={target}", *(f"-I{space.spell(folder, self._plain)}" for folder in search)]
        if compiler.version >= (12, 9):
            words.append("--no-cache")  # for a cache of its own it would start the CUDA driver
        words += self._flags(device_flags.for_nvrtc(space.cuda_options_for(compiler)), more)
        unit, names = (
            space.write("device.cu", text),
            [f"{each}::jit_kernel_get()" for each in re.findall(r"jit_kernel_entry_\d+", text)],
        )
        return nvrtc.compile_unit(compiler.path, space.folder, unit, words, self.deadline - time.monotonic(), names)

    def with_nvcc(self, text: str, more: Sequence[str] = (), *, with_torch: bool = False) -> Compiled:
        space, compiler, system = self.space, self._compiler, []
        if with_torch:
            text, more = _FOR_TORCH + text, [*more, "--expt-relaxed-constexpr"]
            cuda = map(str, (*compiler.include_dirs, *wheel_header_dirs(compiler)))  # so that a wheel's hide none
            system = [*cuda, *torch_folders(), python_folder()]
        words = self._flags(device_flags.for_nvcc(space.cuda_options_for(compiler)), more)
        cubin, kept = space.folder / CUBIN, space.folder / "kept"
        cubin.unlink(missing_ok=True)
        kept.mkdir(exist_ok=True)
        command = space.nvcc_command(compiler, ["-cubin", "--keep", "--keep-dir=kept"], words)
        command += [
            *space.folder_flags(space.spec.cuda_options, for_nvcc=True, system=system),
            "-MMD",
            "-MF",
            "device.cu.d",
            "-o",
            CUBIN,
        ]
        command += [*words, space.write("device.cu", text)]
        status, log = process.run(command, self.deadline - time.monotonic(), cwd=space.folder)
        with contextlib.suppress(FileNotFoundError):  # where SIGCHLD is ignored, as under Ray, every status reads as 0
            if not status:
                return Compiled(Status.BUILT, log, cubin.read_bytes(), (kept / "device.ptx").read_bytes())
        return Compiled(diagnostics.status_of_failure(status, log), log)
