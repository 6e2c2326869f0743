"""Compiles a spec's device code to a cubin."""

import re
from pathlib import Path

from . import nvrtc, process
from .spec import DEVICE_FLAGS, INCLUDE_DIR, SEARCH_OPTIONS, SIGNATURE
from .toolchain import Cuda, nvrtc_header_dirs
from .workspace import PLAIN, Workspace

CUBIN = "device.cubin"

_FLAGS = (*DEVICE_FLAGS, "--ptxas-options=-v")  # which reports registers and spills
_PLAIN_FOR_NVRTC = re.compile(r'[^"\\\n]+')
_STANDARD_HEADERS = INCLUDE_DIR / "jit_kernel" / "nvrtc"


def _includes(space: Workspace, plain: re.Pattern[str] = PLAIN) -> str:
    lines = space.includes(space.spec.device_files, space.spec.device_sources, "cu", plain)
    return "".join([*lines, space.include(SIGNATURE, plain)] if space.spec.entry else lines)


def _with_nvrtc(space: Workspace, compiler: Cuda, timeout: float) -> tuple[int, str]:
    spec, plain = space.spec, _PLAIN_FOR_NVRTC
    unit = space.write("device.cu", space.preamble(cuda=True, plain=plain) + _includes(space, plain))
    given = [Path(value) for option, value in spec.options(cuda=True) if option in SEARCH_OPTIONS]
    folders = (*given, *nvrtc_header_dirs(compiler), _STANDARD_HEADERS)
    flags = [f"-arch=sm_{spec.arch}", *_FLAGS, "-I.", *(f"-I{space.spell(folder, plain)}" for folder in folders)]
    if compiler.version >= (12, 9):
        flags.append("--no-cache")  # for a cache of its own it would start the CUDA driver
    result = nvrtc.compile_unit(compiler.path, space.folder, unit, [*flags, *space.other_flags(compiler)], timeout)
    if result.cubin is not None:
        (space.folder / CUBIN).write_bytes(result.cubin)
    return int(result.cubin is None), re.sub(r"(?m)^\./", "", result.log)


def compile_device_code(space: Workspace, compiler: Cuda, timeout: float) -> tuple[int, str]:
    """Writes CUBIN. Returns an exit status and the compiler's output."""
    if compiler.kind == "NVRTC":
        return _with_nvrtc(space, compiler, timeout)
    command = space.nvcc_command(compiler, space.write("device.cu", _includes(space)), CUBIN, ["-cubin", *_FLAGS])
    return process.run(command, timeout, cwd=space.folder)
