"""A GPU made of the CPU: the real kernels, launchers and native call path run on CPU tensors.

Device code is compiled by the C++ compiler against cuda.h and a twin of device/ptx.cuh, and driver.cc stands in for
the CUDA driver. That says nothing of PTX, clusters, PDL, streams, graphs, races or speed.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from jit_kernel.jit import probes, resolve
from jit_kernel.jit.build import run, toolchain
from jit_kernel.jit.build.spec import INCLUDE_DIR
from jit_kernel.jit.build.workspace import Workspace
from jit_kernel.jit.template import KERNELS
from jit_kernel.once import cache_once
from jit_kernel.ops.builtin_kernel import BuiltinKernel
from jit_kernel.ops.op import OPS, PRIVATE_OPS
from jit_kernel.runtime import gpu

HERE = Path(__file__).parent
ARCH = "91"  # no real GPU's, so its cache entries stay apart; launchers take it for a Hopper
H100_KILOHERTZ, H200_KILOHERTZ = 2_619_000, 3_750_000

_FLAGS = ["-std=c++20", "-fPIC", "-shared", "-w"]
# As sm_80, which has no PDL and converts to float8 in software.
_DEVICE_FLAGS = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-D__CUDA_ARCH__=800"]


class State(ctypes.Structure):
    _fields_ = (
        ("launches", ctypes.c_long),
        ("kernel", ctypes.c_char * 128),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("pdl", ctypes.c_uint),
        ("context", ctypes.c_void_p),
        ("memory_kilohertz", ctypes.c_int),
        ("hold", ctypes.c_int),
        ("refused_clusters", ctypes.c_long),
    )


def _cxx(*words, cwd):
    result = subprocess.run(
        [*toolchain.find_cxx().command, *_FLAGS, *map(str, words)], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def has_real_driver():
    """The process can have only one libcuda.so.1. Ask before `driver` loads ours."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@functools.cache
def driver():
    assert not has_real_driver()
    gpu.available()  # so that a CUDA build of torch has given up before it could find ours
    with tempfile.TemporaryDirectory() as folder:
        _cxx(
            "-O2",
            f"-I{INCLUDE_DIR}",
            "-Wl,-soname,libcuda.so.1",
            HERE / "driver.cc",
            "-o",
            "driver.so",
            "-ldl",
            cwd=folder,
        )
        return ctypes.CDLL(f"{folder}/driver.so")


def _build(spec, tools, scratch, keep_source=None):
    if spec.arch != ARCH:
        return run.build(spec, tools, scratch, keep_source)
    space = Workspace(spec, tools, scratch)
    preamble, interface = space.preamble(cuda=True) + "#include <stdint.h>\n", None
    lines = space.includes(spec.device_files, spec.device_sources, "cu")
    source = space.include(HERE / "cuda.h") + preamble + "".join(lines)
    flags = [*_DEVICE_FLAGS, f"-I{HERE / 'include'}", *space.folder_flags(cuda=True), space.write("unit.cc", source)]
    if spec.entry:
        entries, real = [("entry", 1024, spec.entry)], replace(spec, arch="90")
        interface = run.build(real, toolchain.find_toolchain(real), scratch).interface
        interface.entries[spec.entry] = interface.entries[spec.entry]._replace(symbol="entry")
    else:
        found = re.findall(r"__launch_bounds__\(([^,]+),.*?\) (\w+)\(const", _cxx("-E", *flags, cwd=scratch))
        entries = [(name, threads, name) for threads, name in found]
    exports = "".join(f"EMULATE({name}, {threads}, {function})\n" for name, threads, function in entries)
    space.write("unit.cc", f"{source}namespace jk {{\n{exports}}}\n")
    _cxx("-D__global__=", "-D__launch_bounds__(...)=", *flags, "-o", "module.so", cwd=scratch)
    return run.Built((scratch / "module.so").read_bytes(), set(), "", tools, [], b"", interface)


def _find_toolchain(spec, **options):
    if spec.arch != ARCH:
        return toolchain.find_toolchain(spec, **options)
    return toolchain.Toolchain(None, toolchain.find_cxx(), None, None)


def activate(patch, memory_kilohertz=H100_KILOHERTZ):
    """Until the `pytest.MonkeyPatch` is undone, CPU tensors count as being on GPU 0. Returns the driver's `State`."""
    state = State.in_dll(driver(), "state")
    state.memory_kilohertz = memory_kilohertz
    patch.setattr(resolve, "build", _build)
    patch.setattr(resolve, "find_toolchain", _find_toolchain)
    patch.setattr(gpu, "DLPACK_DEVICE_TYPE", 1)
    patch.setattr(gpu, "index_of", lambda tensor: 0 if tensor.is_cpu else None)
    patch.setattr(gpu, "device_index", lambda device=None: 0)
    patch.setattr(gpu, "device_arch", lambda device=None: ARCH)
    # What probes, ops and launchers learn here must not mix with what they know outside the emulation.
    patch.setattr(probes, "gpu", SimpleNamespace(available=lambda: True, device_index=lambda: ARCH))
    for op in (*OPS.values(), *PRIVATE_OPS.values()):
        patch.setitem(op.routes, False, op.routes[False])
        patch.setattr(op, "_run", op._run)
        patch.setattr(op, "_accept", None)
    for kernel in KERNELS.values():
        if isinstance(kernel, BuiltinKernel):
            patch.setattr(kernel, "_launcher", cache_once(kernel._new_launcher))
    return state
