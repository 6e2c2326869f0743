"""The command that compiles a spec's device code to a cubin."""

import os
import re
import sys
from pathlib import Path

from . import nvrtc_main, nvrtc_thread
from .spec import DEVICE_FLAGS, INCLUDE_DIR, SIGNATURE
from .toolchain import Cuda, nvrtc_header_dirs
from .workspace import Workspace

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


def _nvrtc_arguments(space: Workspace, nvrtc: Cuda, base: str) -> list[str]:
    """The arguments of `nvrtc_main`, with `base` before paths in the build folder."""
    spec, plain = space.spec, _PLAIN_FOR_NVRTC
    lines = space.includes(spec.device_files, spec.device_sources, "cu", plain)
    lines += [space.include(SIGNATURE, plain)] * bool(spec.entry)
    unit = space.write("device.cu", space.preamble(cuda=True, plain=plain) + "".join(lines))
    folders = [
        value for option, value in spec.options(cuda=True) if option in ("-I", "-isystem", "-iquote", "-idirafter")
    ]
    spelled = [
        ".",
        *(space.spell(str(folder), plain) for folder in (*folders, *nvrtc_header_dirs(nvrtc), _STANDARD_HEADERS)),
    ]
    flags = [f"-arch=sm_{spec.arch}", *_FLAGS, *(f"-I{os.path.join(base, folder)}" for folder in spelled)]
    if nvrtc.version >= (12, 9):
        flags.append("--no-cache")  # for a cache of its own it would start the CUDA driver
    return [str(nvrtc.path), os.path.join(base, unit), os.path.join(base, CUBIN), *flags, *space.other_flags(nvrtc)]


def device_command(space: Workspace, compiler: Cuda) -> list[str] | None:
    """None if NVRTC is to run in this process, or has no interpreter to run in: see `compile_here`."""
    spec = space.spec
    if compiler.kind == "nvcc":
        lines = space.includes(spec.device_files, spec.device_sources, "cu") + [space.include(SIGNATURE)] * bool(
            spec.entry
        )
        return space.nvcc_command(compiler, space.write("device.cu", "".join(lines)), CUBIN, ["-cubin", *_FLAGS])
    if (spec.in_process and nvrtc_thread.is_usable()) or not (python := _interpreter()):
        return None
    return [python, "-I", "-S", "-B", str(Path(nvrtc_main.__file__).absolute()), *_nvrtc_arguments(space, compiler, "")]


def compile_here(space: Workspace, nvrtc: Cuda, timeout: float) -> tuple[int, str]:
    status, log = nvrtc_thread.run(_nvrtc_arguments(space, nvrtc, str(space.folder)), timeout)
    return status, log.replace(f"{space.folder}/./", "").replace(f"{space.folder}/", "")
