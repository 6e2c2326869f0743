"""Runs NVRTC or nvcc on one translation unit of device code."""

import contextlib
import re
import sysconfig
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..specs import flags
from ..specs.folders import torch_folders
from ..specs.interface import Interface
from ..specs.spec import CUBIN, DEVICE_FLAGS, INCLUDE_DIR, SEARCH_OPTIONS
from . import nvrtc, process
from .nvrtc import Compiled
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


@dataclass
class DeviceBuild:
    log: str
    cubin: bytes | None = None  # None if it failed
    ptx: bytes = b""
    interface: Interface | None = None
    headers: set[str] = field(default_factory=set)  # that the scanner read
    reason: str | None = None  # what the scanner finds wrong with the source
    is_final: bool = False  # whether nvcc could only fail too


class DeviceCompiler:
    """Its methods raise `subprocess.TimeoutExpired` past the deadline."""

    def __init__(self, space: Workspace, compiler: Cuda, deadline: float) -> None:
        self.space, self.version, self.is_nvrtc = space, compiler.version, compiler.kind == "NVRTC"
        self._compiler, self._deadline = compiler, deadline
        self._plain = _PLAIN_FOR_NVRTC if self.is_nvrtc else PLAIN

    def include(self, file: Path) -> str:
        return self.space.include(file, self._plain)

    def sources(self) -> str:
        """The lines that include them."""
        spec = self.space.spec
        forced = [Path(value) for option, value in spec.options(cuda=True) if option == "-include"]
        return "".join(self.space.includes([*forced, *spec.device_files], spec.device_sources, "cu", self._plain))

    def compile_builtin(self) -> DeviceBuild:
        text = self.space.preamble(cuda=True) + self.sources()
        return DeviceBuild(*(self.with_nvrtc(text) if self.is_nvrtc else self.with_nvcc(text)))

    def _flags(self, given: list[str], more: Sequence[str]) -> list[str]:
        """NVRTC refuses an option that is there twice."""
        ours = [] if any(flag.startswith("-std=") for flag in given) else DEVICE_FLAGS
        if "-G" in more:
            given = [flag for flag in given if not re.match(r"-lineinfo|--generate-line|--ptxas-options|--?dopt", flag)]
        return list(dict.fromkeys([*ours, _REPORT, *more, *given]))

    def with_nvrtc(self, text: str, more: Sequence[str] = (), first_folders: Iterable[str] = ()) -> Compiled:
        space, compiler = self.space, self._compiler
        given = (value for option, value in space.spec.options(cuda=True) if option in SEARCH_OPTIONS)
        search = (".", *first_folders, *given, *map(str, (*nvrtc_header_dirs(compiler), _STANDARD_HEADERS)))
        target = f"{'compute' if space.spec.ptx_only else 'sm'}_{space.spec.arch}"
        words = [f"-arch={target}", *(f"-I{space.spell(folder, self._plain)}" for folder in search)]
        if compiler.version >= (12, 9):
            words.append("--no-cache")  # for a cache of its own it would start the CUDA driver
        words += self._flags(flags.for_nvrtc(space.other_flags(compiler)), more)
        unit = space.write("device.cu", text)
        result = nvrtc.compile_unit(compiler.path, space.folder, unit, words, self._deadline - time.monotonic())
        return result._replace(log=re.sub(r"(?m)^\./", "", result.log))

    def with_nvcc(self, text: str, more: Sequence[str] = (), *, with_torch: bool = False) -> Compiled:
        space, compiler, system = self.space, self._compiler, []
        if with_torch:
            text, more = _FOR_TORCH + text, [*more, "--expt-relaxed-constexpr"]
            cuda = map(str, (*compiler.include_dirs, *wheel_header_dirs(compiler)))  # so that a wheel's hide none
            system = [*cuda, *torch_folders(), sysconfig.get_path("include")]
        words = self._flags(flags.for_nvcc(space.other_flags(compiler)), more)
        cubin, kept = space.folder / CUBIN, space.folder / "kept"
        cubin.unlink(missing_ok=True)
        kept.mkdir(exist_ok=True)
        command = space.nvcc_command(compiler, ["-cubin", "--keep", "--keep-dir=kept"], words)
        command += [*space.folder_flags(cuda=True, system=system), "-MMD", "-MF", "device.cu.d", "-o", CUBIN]
        command += [*words, space.write("device.cu", text)]
        status, log = process.run(command, self._deadline - time.monotonic(), cwd=space.folder)
        with contextlib.suppress(FileNotFoundError):  # where SIGCHLD is ignored, as under Ray, every status reads as 0
            if not status:
                return Compiled(log, cubin.read_bytes(), (kept / "device.ptx").read_bytes())
        return Compiled(log + ("\nKilled\n" if status < 0 or status == 137 else ""))
