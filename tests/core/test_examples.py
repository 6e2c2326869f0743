"""The examples of users' kernels: each checks itself against torch, on a GPU or emulated."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import jit_kernel as jk
from jit_kernel.torch_bridge import gpu

from ..conftest import ROOT

FOLDER = ROOT / "examples" / "own_kernel"
ONLY_ON_HOPPER = ("cluster_sum", "tma_matmul")


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, marks=[pytest.mark.real_card] * (file.stem in ONLY_ON_HOPPER))
        for file in sorted({*FOLDER.parent.glob("*/*.py")} - {FOLDER.parent / "package" / "setup.py"})
    ],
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


@pytest.mark.real_card
def test_a_prebuilt_package_holds_only_its_entries_and_passes_its_tests_with_no_compiler(real_device, tmp_path):
    first = shutil.copytree(ROOT / "examples" / "prebuilt", tmp_path / "first")

    def run(folder, *words, **settings):
        environment = os.environ | {f"JIT_KERNEL_{name}": str(value) for name, value in settings.items()}
        subprocess.run([sys.executable, "-m", *words], cwd=folder, env=environment, check=True)

    arch = gpu.device_arch() if gpu.available() else "80"
    prewarm = "jit_kernel", "prewarm", "--import", "softcap", "--no-builtin", "--arch", arch
    run(first, *prewarm, CACHE_DIR="softcap/prebuilt")
    run(first, *prewarm, CACHE_DIR=tmp_path / "copied")  # though the package's read-only cache has them all
    for cache in (first / "softcap" / "prebuilt", tmp_path / "copied"):
        folders = {path.parent for path in cache.rglob("*") if path.is_file()}
        assert len(folders) == 4 and all(each.name.startswith("softcap") for each in folders), folders
    run(first.rename(tmp_path / "moved"), "pytest", "-q", CACHE_DIR=tmp_path / "empty", NO_COMPILE=1)
