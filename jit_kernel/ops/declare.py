"""Declares a built-in kernel from its folder under include/jit_kernel/ops."""

from collections.abc import Iterable

from ..kernel import AxisValue, Kernel

BOTH = (False, True)


def builtin_kernel(name: str, **axes: Iterable[AxisValue]) -> Kernel:
    return Kernel(
        name,
        device_files=[f"jit_kernel/ops/{name}/kernel.cuh"],
        cpp_files=[f"jit_kernel/ops/{name}/launch.cc"],
        axes=axes,
        # Launchers run no faster at -O2, and every first call waits for their compile.
        extra_cflags=["-O1"],
        # The kernels fuse by hand. Left to the compiler, a kernel's forms could round differently.
        # NVRTC starts sooner without its declarations of textures and the runtime API.
        # Compiling the forms side by side cuts a first call by up to a third.
        extra_cuda_cflags=["--fmad=false", "--minimal", "--split-compile=4"],
    )
