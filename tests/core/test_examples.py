"""The examples of users' kernels: compiled everywhere, and run against torch on a GPU."""

import runpy

import pytest
import torch

import jit_kernel as jk
from jit_kernel.jit.build import toolchain
from jit_kernel.runtime import gpu

from ..conftest import ROOT

FOLDER = ROOT / "examples" / "own_kernel"


@pytest.mark.parametrize("name", ["softcap", "softmax", "cluster_sum"])
def test_example(name, real_device, capsys, caplog):
    compiler = toolchain.find_cuda("90", *toolchain.device_compiler_kinds())
    folders = toolchain.nvrtc_header_dirs(compiler) if compiler.kind == "NVRTC" else None
    if name != "softcap" and folders is not None and not any((folder / "cub").is_dir() for folder in folders):
        pytest.skip("needs CCCL")
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    runs = gpu.available() and (name != "cluster_sum" or gpu.device_arch() == "90")
    assert (capsys.readouterr().out == "ran the kernel\n") == runs and "warning" not in caplog.text


def test_softcap_is_prewarmed_and_compiles_whole(kernel_device):
    example = runpy.run_path(str(FOLDER / "softcap.py"), run_name="__main__")
    assert len(jk.prewarm("softcap", arch=90)) == 4
    x = 50 * torch.randn(1001, 7, device=kernel_device).T
    compiled = torch.compile(lambda x: example["softcap"](x, 30.0) + 1, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), 30 * torch.tanh(x / 30) + 1)
