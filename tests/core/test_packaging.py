"""The wheel, built from the sdist and installed away from the checkout."""

import os
import subprocess
import sys
import venv
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import jit_kernel as jk
from jit_kernel.specs.spec import INCLUDE_DIR

from ..conftest import ROOT

FILTERS = ["--head-dim", "64", "--dtype", "float16", "--where", "interleave=0", "function=gelu"]


@pytest.fixture
def run(tmp_path, cache):
    def run(*command, **changes):
        environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CXX")} | changes
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def install(run, folder, **build_environment):
    """Gives the wheel and the command."""
    pytest.importorskip("hatchling", reason="needs hatchling to build the wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT, **build_environment)
    [wheel] = (folder / "dist").glob("*.whl")
    # It borrows our dependencies, ninja among them, but not the .pth file that points at the checkout.
    venv.create(folder / "env")
    python = folder / "env" / "bin" / "python"
    [packages] = (folder / "env").glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    assert str(packages) in run(python, "-c", "from jit_kernel.specs.spec import INCLUDE_DIR; print(INCLUDE_DIR)")
    return wheel, python.with_name("jit-kernel")


def test_the_wheel_prewarms_and_runs_the_demo_with_an_empty_path(run, tmp_path):
    wheel, command = install(run, tmp_path)
    sources = {
        f"jit_kernel/include/{file.relative_to(INCLUDE_DIR)}" for file in INCLUDE_DIR.rglob("*") if file.is_file()
    }
    assert sources | {"jit_kernel/py.typed", "jit_kernel/compiler/plan.py"} <= set(zipfile.ZipFile(wheel).namelist())
    assert "-py3-none-linux_" in wheel.name
    plugin = (
        "from importlib.metadata import entry_points as e; print(e(group='sglang.srt.plugins')['jit_kernel'].load()())"
    )
    assert run(command.with_name("python"), "-c", plugin) == "None\n"
    assert "ok      host runtime     prebuilt" in run(command, "doctor", PATH="")
    assert " built in " in run(
        command, "prewarm", "fused_qk_norm_rope", "gelu_and_mul", "--arch", "90", *FILTERS, PATH=""
    )
    assert "cold load" in run(command, "demo", PATH="")


@pytest.mark.slow
def test_an_install_with_no_compiler_runs_the_torch_versions_and_serves_from_a_cache(run, tmp_path):
    wheel, command = install(run, tmp_path, PATH="")
    assert wheel.name.endswith("-py3-none-any.whl")
    code = "import torch, jit_kernel as jk; print(jk.gelu_quick(torch.zeros(1)).item())"
    assert run(command.with_name("python"), "-c", code, PATH="") == "0.0\n"
    jk.prewarm("upload", arch=90)
    assert "1 cached" in run(command, "prewarm", "upload", "--arch", "90", "--check", PATH="")
    assert "ok      host runtime     prebuilt or cached" in run(command, "doctor", PATH="")


def test_ngc_builds_of_torch_are_accepted():
    [torch] = (Requirement(line) for line in metadata.requires("jit-kernel") if line.startswith("torch"))
    assert "2.10.0a0+b558c986e8.nv25.11" in torch.specifier and "2.9.1" not in torch.specifier
