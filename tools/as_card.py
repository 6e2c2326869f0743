"""A pytest plugin that runs an older card's code on the GPU that is there. `tools.gpu_check --as-card` loads it.

Device code is compiled to that card's PTX, which is then assembled for the real GPU. Host code is told that it has that
card, so it asks for no PDL and no clusters. Neither that card's machine code nor its driver is tested. Processes that a
test starts see the real GPU, and so do the kernels of an installed package, which ask CUDA themselves.
"""

import contextlib
import re
from dataclasses import replace

import pytest
import torch

from jit_kernel.compiler import images, nvrtc
from jit_kernel.compiler.workspace import Workspace
from jit_kernel.cuda_source.tokens import NeedsNvcc
from jit_kernel.loader.lazy_kernels import LazyKernels
from jit_kernel.torch_bridge import gpu


def pretend(card: str, patch: pytest.MonkeyPatch) -> None:
    real = "{}{}".format(*torch.cuda.get_device_capability())
    compile_unit, nvcc_command, device_arch = nvrtc.compile_unit, Workspace.nvcc_command, gpu.device_arch
    fat_binary, cached_images = images._fat_binary, LazyKernels.cached_images

    def by_nvrtc(library, folder, unit, options, *rest):
        if f"-arch=sm_{card}" in options:
            options = [*options, f"--ptxas-options=--gpu-name=sm_{real}"]
        done = compile_unit(library, folder, unit, options, *rest)
        return replace(done, log=re.sub(r"(?m)^.*'gpu-name'.*\n?", "", done.log))  # ptxas notes the second name

    def by_nvcc(*args):
        return [word.replace(f"code=sm_{card}", f"code=sm_{real}") for word in nvcc_command(*args)]

    def arch_of(device=None):
        return device_arch(device) if gpu.device_index(device) in gpu.EMULATED else card

    def for_real_gpu(halves):
        return fat_binary([half._replace(arch=real) if half.arch == card else half for half in halves])

    def built_here(kernels):
        """The process that would build a kernel at its first launch does not have this plugin."""
        for unit in kernels.units(kernels.spec) if card in kernels.archs else ():
            if unit.rows:
                with contextlib.suppress(NeedsNvcc):  # which the launch then says
                    unit.build(-1)
        return cached_images(kernels)

    patch.setattr(images, "_fat_binary", for_real_gpu)
    patch.setattr(LazyKernels, "cached_images", built_here)
    patch.setattr(nvrtc, "compile_unit", by_nvrtc)
    patch.setattr(Workspace, "nvcc_command", by_nvcc)
    patch.setattr(gpu, "device_arch", arch_of)


def pytest_addoption(parser):
    parser.addoption("--as-card", choices=["75", "80", "89"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_card"):
        pytest.skip("would see the real GPU")


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    pretend(config.getoption("--as-card"), patch)
