"""The examples of users' kernels: each checks itself against torch, on a GPU or emulated."""

import runpy

import pytest
import torch

import jit_kernel as jk
from jit_kernel.torch_bridge import gpu

from ..conftest import ROOT

FOLDER = ROOT / "examples" / "own_kernel"
ONLY_ON_HOPPER = ("cluster_sum", "tma_matmul")


@pytest.mark.parametrize(
    "file",
    sorted({*FOLDER.parent.glob("*/*.py")} - {FOLDER.parent / "package" / "setup.py"}),
    ids=lambda file: file.stem,
)
def test_example(file, real_device, capsys, caplog, request):
    if file.stem != "softcap":
        request.getfixturevalue("cccl")
    runpy.run_path(str(file), run_name="__main__")
    wanted = "ran" if gpu.available() else "emulated"
    if file.stem in ONLY_ON_HOPPER and not (gpu.available() and gpu.device_arch() == "90"):
        wanted = "compiled"
    assert capsys.readouterr().out == f"{wanted} the kernel\n"
    assert not [record.message for record in caplog.records if record.name == "jit_kernel"]


def test_softcap_is_prewarmed_and_compiles_whole(kernel_device):
    example = runpy.run_path(str(FOLDER / "softcap.py"), run_name="__main__")
    assert len(jk.prewarm("softcap", arch=90)) == 4
    x = 50 * torch.randn(1001, 7, device=kernel_device).T
    compiled = torch.compile(lambda x: example["softcap"](x, 30.0) + 1, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), 30 * torch.tanh(x / 30) + 1)
