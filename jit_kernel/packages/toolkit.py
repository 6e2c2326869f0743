"""A temporary folder that a build takes for CUDA's toolkit: headers, libraries, and a stand-in for nvcc.

Its libcudart is include/jit_kernel/host_half/package.cc. So whoever links the objects also links what they need.
"""

import contextlib
import json
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

from .. import settings
from ..compiler import process
from ..compiler.halves import MAY_TAKE_KERNEL
from ..compiler.nvrtc import interpreter
from ..compiler.toolchain import (
    INSTALL_HEADERS,
    Cuda,
    find_cuda,
    find_cxx,
    find_program,
    has_host_headers,
    host_header_dirs,
)
from ..errors import CompileError, ToolchainError
from ..loader import embedded
from ..loader.bare import bare_command
from ..specs.spec import HOST_HALF_DIR
from ..torch_bridge import gpu
from . import nvcc
from .objects import HOST_ARCH

_PROGRAMS = ("ptxas", "cuobjdump", "nvdisasm")
_WITHOUT_A_GPU = "8.0;9.0+PTX"  # torch insists on a list, which matters only for files that go to nvcc


@dataclass(frozen=True)
class StandInToolkit:
    home: Path

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that lead a build here."""
        stand_in = str(self.home / "bin" / "nvcc")
        found = dict.fromkeys(("CUDA_HOME", "CUDA_PATH"), str(self.home))
        found |= dict.fromkeys(("PYTORCH_NVCC", "CUDACXX"), stand_in)
        found["PATH"] = f"{self.home / 'bin'}:{settings.variable('PATH')}"
        if not (settings.variable("TORCH_CUDA_ARCH_LIST") or gpu.available()):
            found["TORCH_CUDA_ARCH_LIST"] = _WITHOUT_A_GPU
        return found

    def summary(self) -> str:
        outcomes = dict(map(json.loads, (self.home / nvcc.OUTCOMES).read_text(encoding="utf-8").splitlines()))
        by_nvcc = [f"\n  {name}: {reason}" for name, reason in outcomes.items() if reason]
        lazy = len(outcomes) - len(by_nvcc)
        return f"jit-kernel: CUDA files: {lazy} lazy, {len(by_nvcc)} built by nvcc{''.join(by_nvcc)}"


def _link_all(folder: Path, named: Iterable[tuple[str, Path]]) -> None:
    """The first of a name wins."""
    folder.mkdir()
    for name, target in named:
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(target)


def _write_runtime(home: Path, real: Path) -> None:
    with open(real, "rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()  # type: ignore[union-attr]
        defined = {each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"}
    names = sorted(filter(re.compile(r"(__)?cuda[A-Z]\w+").fullmatch, defined))
    lines = (f"{'TAKES_KERNEL' if MAY_TAKE_KERNEL.fullmatch(name) else 'PLAIN'}({name})\n" for name in names)
    (home / "functions.h").write_text("".join(lines), encoding="utf-8")
    words = ["-c", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-w", "-I.", "-Iinclude", "-o", "lib64/lazy.o"]
    words += [f"-DFORMAT={embedded.FORMAT}", f'-DRUNTIME="{real.name}"', str(HOST_HALF_DIR / "package.cc")]
    status, log = process.run([*find_cxx().command, *words], settings.compile_timeout(), cwd=home)
    if status:
        raise CompileError(f"the stand-in for CUDA's runtime does not compile:\n{log}")
    for name in ("libcudart.so", "libcudart_static.a"):  # linker scripts
        (home / "lib64" / name).write_text("INPUT(lazy.o -ldl -lstdc++)\n", encoding="utf-8")


def _fill(home: Path, compiler: Cuda) -> None:
    headers = host_header_dirs(compiler)
    beside = (folder for each in headers for folder in sorted(each.parent.glob("lib*")))
    libraries = [file for folder in beside for file in sorted(folder.glob("*"))]
    runtime = next((each for each in libraries if each.name == f"libcudart.so.{compiler.version[0]}"), None)
    if not (runtime and has_host_headers(compiler)):
        raise ToolchainError(f"CUDA's runtime or its headers for host code were not found; {INSTALL_HEADERS}")
    _link_all(home / "include", ((each.name, each) for folder in headers for each in folder.iterdir()))
    # NVIDIA's wheels have their libraries only under versioned names.
    others = (each for each in libraries if not each.name.startswith("libcudart"))
    _link_all(home / "lib64", ((re.sub(r"\.so\.[\d.]+$", ".so", each.name), each) for each in others))
    (home / "lib").symlink_to("lib64")
    _link_all(home / "bin", ((name, Path(path)) for name in _PROGRAMS if (path := find_program(name))))
    command = shlex.join([*bare_command(interpreter(), nvcc.__name__), str(home)])
    (stand_in := home / "bin" / "nvcc").write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
    stand_in.chmod(0o755)
    (home / nvcc.OUTCOMES).touch()
    _write_runtime(home, runtime)


@contextlib.contextmanager
def stand_in_toolkit(*, uses_cache: bool = False) -> Iterator[StandInToolkit]:
    """Unless `uses_cache`, the precompiled headers go with the folder, so that an install leaves nothing behind."""
    if (outer := settings.cuda_home()) and (outer / nvcc.SETTINGS).exists():
        yield StandInToolkit(outer)
        return
    with tempfile.TemporaryDirectory(prefix="jit-kernel-toolkit-") as folder:
        _fill(home := Path(folder), find_cuda(HOST_ARCH, "NVRTC"))
        own = {name: settings.variable(name) for name in ("CUDA_HOME", "PATH")}
        own |= {} if uses_cache else {"JIT_KERNEL_CACHE_DIR": str(home / "cache")}
        (home / nvcc.SETTINGS).write_text(json.dumps(own), encoding="utf-8")
        yield StandInToolkit(home)
