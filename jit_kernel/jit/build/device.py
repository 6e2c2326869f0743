"""The command that compiles a spec's device code to a cubin."""

import os
import re
import sys
from pathlib import Path

from . import nvrtc_main, nvrtc_thread
from .spec import DEVICE_FLAGS, INCLUDE_DIR, SEARCH_OPTIONS, SIGNATURE
from .toolchain import Cuda, nvrtc_header_dirs
from .workspace import PLAIN, Workspace

CUBIN = "device.cubin"

_FLAGS = (*DEVICE_FLAGS, "--ptxas-options=-v")  # which reports registers and spills
_PLAIN_FOR_NVRTC = re.compile(r'[^"\\\n]+')
_STANDARD_HEADERS = INCLUDE_DIR / "jit_kernel" / "nvrtc"


def _interpreter() -> str | None:
    """Under uWSGI `sys.executable` is the server, and after an upgrade it may be gone."""
    installed = os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    for path in (sys.executable or "", installed):
        if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
            return path
    return None


def _includes(space: Workspace, plain: re.Pattern[str] = PLAIN) -> str:
    lines = space.includes(space.spec.device_files, space.spec.device_sources, "cu", plain)
    return "".join([*lines, space.include(SIGNATURE, plain)] if space.spec.entry else lines)


def _nvrtc_arguments(space: Workspace, nvrtc: Cuda, base: str) -> list[str]:
    """The arguments of `nvrtc_main`, with `base` before paths in the build folder."""
    spec, plain = space.spec, _PLAIN_FOR_NVRTC
    unit = space.write("device.cu", space.preamble(cuda=True, plain=plain) + _includes(space, plain))
    given = [Path(value) for option, value in spec.options(cuda=True) if option in SEARCH_OPTIONS]
    spelled = [".", *(space.spell(folder, plain) for folder in (*given, *nvrtc_header_dirs(nvrtc), _STANDARD_HEADERS))]
    flags = [f"-arch=sm_{spec.arch}", *_FLAGS, *(f"-I{os.path.join(base, folder)}" for folder in spelled)]
    if nvrtc.version >= (12, 9):
        flags.append("--no-cache")  # for a cache of its own it would start the CUDA driver
    return [str(nvrtc.path), os.path.join(base, unit), os.path.join(base, CUBIN), *flags, *space.other_flags(nvrtc)]


def device_command(space: Workspace, compiler: Cuda) -> list[str] | None:
    """None if NVRTC is to run in this process, or has no interpreter to run in: see `compile_here`."""
    if compiler.kind == "nvcc":
        return space.nvcc_command(compiler, space.write("device.cu", _includes(space)), CUBIN, ["-cubin", *_FLAGS])
    if (space.spec.in_process and nvrtc_thread.is_usable()) or not (python := _interpreter()):
        return None
    return [python, "-I", "-S", "-B", str(Path(nvrtc_main.__file__).absolute()), *_nvrtc_arguments(space, compiler, "")]


def compile_here(space: Workspace, nvrtc: Cuda, timeout: float) -> tuple[int, str]:
    status, log = nvrtc_thread.run(_nvrtc_arguments(space, nvrtc, str(space.folder)), timeout)
    return status, log.replace(f"{space.folder}/./", "").replace(f"{space.folder}/", "")
