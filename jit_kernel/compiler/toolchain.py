"""Finds the compilers, and says what to install when they are missing or unfit."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from .. import arch as archs
from .. import settings
from ..errors import ToolchainError
from ..once import cache_once, no_fork
from ..specs.folders import torch_cuda_version
from ..specs.spec import LibrarySpec, Spec
from . import nvrtc, process

SYSTEM_TOOLKIT = Path("/usr/local/cuda")
_OLDEST_CUDA = (12, 0)  # the first with C++20
_OLDEST_NVRTC = (12, 1)  # the first with st.async, which the norms use
# The first CUDA version with each architecture, and the first without it.
_CUDA_FOR_ARCH = {
    **dict.fromkeys((50, 52, 53, 60, 61, 62, 70, 72), (_OLDEST_CUDA, (13, 0))),
    **dict.fromkeys((75, 80, 86, 87, 89, 90), (_OLDEST_CUDA, None)),
    **dict.fromkeys((100, 120), ((12, 8), None)),
    **dict.fromkeys((103, 121), ((12, 9), None)),
    **dict.fromkeys((88, 110), ((13, 0), None)),
    101: ((12, 8), (13, 0)),
}
INSTALL_HEADERS = (
    "`pip install nvidia-cuda-runtime nvidia-cuda-crt 'nvidia-cuda-cccl<13.2'` (for CUDA 12, nvidia-cuda-runtime-cu12, "
    "nvidia-cuda-nvcc-cu12 and nvidia-cuda-cccl-cu12), or set CUDA_HOME to a toolkit"
)
_INSTALL = {
    "NVRTC": "install a CUDA build of torch, or `pip install nvidia-cuda-nvrtc` (nvidia-cuda-nvrtc-cu12 for CUDA 12)",
    "nvcc": "install the CUDA toolkit and set CUDA_HOME, or put its nvcc on PATH",
}


@dataclass(frozen=True)
class Cxx:
    command: tuple[str, ...]
    identity: str


@dataclass(frozen=True)
class Cuda:
    """NVRTC or nvcc, with the headers and libraries of the same installation."""

    kind: str
    path: Path
    version: tuple[int, int]
    build: str
    include_dirs: tuple[Path, ...]
    library_dirs: tuple[Path, ...] = ()

    @property
    def identity(self) -> str:
        return f"{self.kind} {self.version[0]}.{self.version[1]} ({self.build})"

    def unfit(self, arch: str) -> str | None:
        number = archs.arch_number(arch)
        needed, dropped = _CUDA_FOR_ARCH.get(number, (_OLDEST_CUDA, None))
        needed = max(needed, (12, 9)) if arch.endswith("f") else needed
        needed = max(needed, _OLDEST_NVRTC) if self.kind == "NVRTC" else needed
        if self.version < needed:
            return f"{self.identity} is too old for sm_{arch}, which needs CUDA {needed[0]}.{needed[1]} or later"
        if (dropped and self.version >= dropped) or (number not in _CUDA_FOR_ARCH and number not in self._targets()):
            return f"{self.identity} does not support sm_{arch}"
        return driver_objection(self.identity, self.version[0])

    def _targets(self) -> list[int]:
        """Asked only about an architecture that we do not know, since it takes a while."""
        if self.kind == "nvcc":
            return [int(number) for number in re.findall(r"sm_(\d+)", _output(str(self.path), "--list-gpu-code"))]
        return nvrtc.architectures(self.path)


@dataclass(frozen=True)
class Toolchain:
    ninja: str | None  # a cubin needs neither of these
    cxx: Cxx | None
    nvcc: Cuda | None  # for `cuda_files`, unless `nvrtc` builds their kernels
    device: Cuda | None  # for `device_files`
    split_compile: bool = True  # whether a kernel that asks for it may be compiled on several threads
    nvrtc: Cuda | None = None

    def start(self) -> None:
        """Has NVRTC's process load while the caller prepares the build."""
        for compiler in (each for each in self.cuda_compilers if each.kind == "NVRTC"):
            nvrtc.start(compiler.path)

    @property
    def cuda_include_dirs(self) -> list[Path]:
        """The folders of CUDA's headers for host code."""
        if self.nvrtc:
            return host_header_dirs(self.nvrtc)
        return [*self.nvcc.include_dirs, *wheel_header_dirs(self.nvcc)] if self.nvcc else []

    @property
    def cuda_compilers(self) -> list[Cuda]:
        return list(dict.fromkeys(compiler for compiler in (self.device, self.nvrtc, self.nvcc) if compiler))

    @property
    def identity(self) -> str:
        return ", ".join(compiler.identity for compiler in (*self.cuda_compilers, self.cxx) if compiler)

    @property
    def cuda_major(self) -> int:
        return max((compiler.version[0] for compiler in self.cuda_compilers), default=0)


def driver_objection(compiler: str, cuda_major: int) -> str | None:
    """Why this machine's driver cannot run code from a compiler of that CUDA version."""
    driver = archs.driver_version() if cuda_major else None
    if driver and cuda_major > driver[0]:
        return f"{compiler} is newer than the driver, which runs CUDA {driver[0]}.{driver[1]}; update the driver"
    return None


@cache_once
def _ask(command: tuple[str, ...], _installed_ns: int) -> str:
    try:
        status, output = process.run(command, min(settings.compile_timeout(), 60))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"`{shlex.join(command)}` did not answer: {error}", transient=True) from None
    if status:
        said = "; ".join(output.strip().splitlines())[:300].rstrip(".")
        raise ToolchainError(f"`{shlex.join(command)}` failed with status {status}: {said}")
    return output


def _output(*command: str) -> str:
    return _ask(command, os.stat(command[0]).st_ctime_ns)


def find_cxx() -> Cxx:
    chosen = settings.cxx()
    for program, *rest in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(program):
            command = (os.path.abspath(path), *rest)
            return Cxx(command, _output(*command, "--version").partition("\n")[0].strip())
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "no C++ compiler is on PATH"
    raise ToolchainError(f"{missing}; install g++ 11 or later (`apt install g++`) or set CXX to one")


def find_ninja() -> str:
    # The package's program is off PATH if its environment is not activated, or is one that ours inherits from.
    candidates = []
    with no_fork, contextlib.suppress(metadata.PackageNotFoundError):
        candidates += [str(file.locate()) for file in metadata.files("ninja") or [] if file.name == "ninja"]
    for candidate in (*candidates, os.path.join(os.path.dirname(sys.executable), "ninja"), "ninja"):
        if path := shutil.which(candidate):
            return os.path.abspath(path)
    raise ToolchainError("ninja was not found; `pip install ninja`")


def _wheel_roots() -> list[Path]:
    return [Path(entry, "nvidia").absolute() for entry in sys.path if os.path.isdir(os.path.join(entry, "nvidia"))]


def _wheel_folders() -> list[Path]:
    """Lists the folders in which NVIDIA's wheels put the compilers."""
    return [
        folder for root in _wheel_roots() for name in ("cu[0-9]*", "cuda_nvrtc") for folder in sorted(root.glob(name))
    ]


def _nvrtc_in(root: Path) -> Iterator[Cuda]:
    for builtins in sorted(root.glob("lib*/libnvrtc-builtins.so.*")):
        match = re.fullmatch(r"libnvrtc-builtins\.so\.(\d+)\.(\d+)", builtins.name)
        if match and (library := builtins.with_name(f"libnvrtc.so.{match[1]}")).is_file():
            # The size tells patch releases apart without loading 100 MB of library.
            build = f"{library.stat().st_size} bytes"
            yield Cuda("NVRTC", library, (int(match[1]), int(match[2])), build, (root / "include",))


def _toolkit_folders() -> list[Path]:
    return [root for root in (settings.cuda_home(), Path(sys.prefix), SYSTEM_TOOLKIT) if root]


def find_program(name: str) -> str | None:
    """Finds one of the toolkit's programs."""
    folders = (str(root / "bin") for root in (*_toolkit_folders(), *_wheel_folders()))
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(folders))


def _nvrtcs() -> list[Cuda]:
    wheels = [found for root in _wheel_folders() for found in _nvrtc_in(root)]
    wheels.sort(key=lambda found: not torch_cuda_version().startswith(f"{found.version[0]}."))
    return wheels + [found for root in _toolkit_folders() for found in _nvrtc_in(root)]


def _runtime_major(include: Path) -> int | None:
    with contextlib.suppress(OSError), open(include / "cuda_runtime_api.h", "rb") as file:
        if found := re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", file.read(1 << 15)):
            return int(found[1]) // 1000
    return None


def nvrtc_header_dirs(compiler: Cuda) -> list[Path]:
    """CUDA's headers and CCCL: from beside this NVRTC, then from a toolkit of its major version."""
    [own] = compiler.include_dirs
    # CUDA 12's wheels have a folder each.
    siblings = ("cuda_runtime", "cuda_nvcc", "cuda_cccl", "curand") if own.parent.name == "cuda_nvrtc" else ()
    folders = [own, *(own.parents[1] / name / "include" for name in siblings)]
    toolkits = (folder for root in _toolkit_folders() for folder in (root / "include", *root.glob("targets/*/include")))
    folders += itertools.islice((folder for folder in toolkits if _runtime_major(folder) == compiler.version[0]), 1)
    return [path for folder in dict.fromkeys(folders) for path in (folder, folder / "cccl") if path.is_dir()]


def wheel_header_dirs(compiler: Cuda) -> list[Path]:
    """Finds cuBLAS's headers and the like in NVIDIA's wheels, since torch's need them and a toolkit may lack them."""
    if any((folder / "cublas_v2.h").is_file() for folder in compiler.include_dirs):
        return []
    names = ["cublas", "cusparse", "cusolver", "curand"] if compiler.version[0] == 12 else [f"cu{compiler.version[0]}"]
    return [folder for root in _wheel_roots() for name in names if (folder := root / name / "include").is_dir()]


def host_header_dirs(compiler: Cuda) -> list[Path]:
    """Lists the folders of CUDA's headers for host code whose kernels this NVRTC builds."""
    return [*nvrtc_header_dirs(compiler), *wheel_header_dirs(compiler)]


def _describe_nvcc(path: Path) -> Cuda:
    # nvcc looks for its toolkit beside the name it is called by; a link to ccache must stay as it is.
    if path.resolve().name == "nvcc":
        path = path.resolve()
    version = re.search(r"release (\d+)\.(\d+), (V\S+)", _output(str(path), "--version"))
    if not version:
        raise ToolchainError(f"{path} does not report a CUDA release")
    # Only nvcc itself knows what toolkit a wrapper script leads to.
    here = re.search(r"^#\$ _HERE_=(.+)$", _output(str(path), "--dryrun", "-E", "-x", "cu", os.devnull), re.MULTILINE)
    root = Path(here[1]).resolve().parent if here else path.parent.parent
    roots = (root, *sorted(root.glob("targets/*")))
    includes = tuple(folder for base in roots for folder in base.glob("include"))
    libraries = tuple(folder for base in roots for folder in sorted(base.glob("lib*")) if folder.is_dir())
    return Cuda("nvcc", path, (int(version[1]), int(version[2])), version[3], includes, libraries)


def _nvcc_paths() -> list[Path]:
    if home := settings.cuda_home():
        return [home / "bin" / "nvcc"]
    on_path = shutil.which("nvcc")
    others = [root / "bin" / "nvcc" for root in (*_wheel_folders(), SYSTEM_TOOLKIT)]
    return ([Path(on_path).absolute()] if on_path else []) + [path for path in others if path.is_file()]


def _candidates(kind: str, objections: list[str]) -> Iterator[Cuda]:
    if kind == "NVRTC":
        yield from _nvrtcs()
        return
    for path in _nvcc_paths():
        if not path.is_file():
            objections.append(f"CUDA_HOME is set, but {path} does not exist")
            continue
        try:
            yield _describe_nvcc(path)
        except ToolchainError as error:
            if error.transient:
                raise
            objections.append(str(error))


def find_cuda(arch: str, *kinds: str) -> Cuda:
    """The first compiler of these kinds that suits both the architecture and the driver."""
    objections: list[str] = []
    for kind in kinds:
        for compiler in _candidates(kind, objections):
            objection = compiler.unfit(arch)
            if not objection:
                return compiler
            objections.append(objection)
    problem = "; ".join(dict.fromkeys(objections)) or "none was found"
    raise ToolchainError(f"no usable {' or '.join(kinds)} for sm_{arch}: {problem}. To get one, {_INSTALL[kinds[0]]}")


def device_compiler_kinds(choice: str | None = None) -> tuple[str, ...]:
    return {"auto": ("NVRTC", "nvcc"), "nvrtc": ("NVRTC",), "nvcc": ("nvcc",)}[choice or settings.compiler()]


def cuda_version_for(spec: Spec) -> tuple[int, int]:
    """Returns the version that would build its device code, or a usual one where there is no compiler."""
    try:
        return find_cuda(str(spec.arch), *device_compiler_kinds(spec.compiler)).version
    except ToolchainError:
        return 13, 0


def has_host_headers(compiler: Cuda) -> bool:
    """Whether the C++ compiler can read cuda_runtime.h as it comes with this NVRTC. A CUDA torch lacks a part."""
    folders = nvrtc_header_dirs(compiler)
    return all(any((folder / name).is_file() for folder in folders) for name in ("cuda_runtime.h", "crt/host_config.h"))


def _for_cuda_files(spec: LibrarySpec) -> Cuda:
    assert spec.arch
    kinds = ("NVRTC",) if spec.emulated else device_compiler_kinds(spec.compiler)
    found = find_cuda(spec.arch, *(reversed(kinds) if spec.prefers_nvcc else kinds))
    if found.kind == "nvcc" or has_host_headers(found):
        return found
    with contextlib.suppress(ToolchainError):
        if "nvcc" in kinds:
            return find_cuda(spec.arch, "nvcc")
    raise ToolchainError(f"CUDA's headers for host code were not found; {INSTALL_HEADERS}")


def find_toolchain(spec: Spec) -> Toolchain:
    """Finds the tools that `spec` needs, and no others."""
    is_library = isinstance(spec, LibrarySpec)
    cxx = find_cxx() if is_library else None
    cuda = _for_cuda_files(spec) if spec.arch and isinstance(spec, LibrarySpec) and spec.calls_cuda else None
    device = None
    if spec.arch and spec.device:
        device = cuda or find_cuda(spec.arch, *device_compiler_kinds(spec.compiler))
    if device and device.kind == "nvcc":  # which preprocesses with it
        cxx = cxx or find_cxx()
    tools = Toolchain(find_ninja() if is_library else None, cxx, None, device)
    return replace(tools, nvcc=cuda) if cuda and cuda.kind == "nvcc" else replace(tools, nvrtc=cuda)


def buildable_arch(spec: Spec) -> str | None:
    """An earlier target whose code runs on the spec's GPU, if the compilers are too old for its own but have that."""
    compatible = archs.compatible_archs(spec.arch) if spec.arch else []
    others = [arch for arch in compatible if arch.isdigit() and int(arch) in _CUDA_FOR_ARCH]
    for arch in (spec.arch, *others) if others else ():
        with contextlib.suppress(ToolchainError):
            find_toolchain(replace(spec, arch=arch))
            return None if arch == spec.arch else arch
    return None
