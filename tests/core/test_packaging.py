"""The wheel, built from the sdist and installed away from the checkout."""

import os
import subprocess
import sys
import venv
import zipfile

import pytest

from jit_kernel.build.spec import INCLUDE_DIR

from ..conftest import ROOT


def test_the_installed_wheel_prewarms_and_runs_the_demo(tmp_path, cache):
    pytest.importorskip("hatchling", reason="needs hatchling to build the wheel")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    sources = {f"jit_kernel/include/{file.relative_to(INCLUDE_DIR)}" for file in INCLUDE_DIR.rglob("*.*")}
    assert sources | {"jit_kernel/py.typed", "jit_kernel/build/plan.py"} <= set(zipfile.ZipFile(wheel).namelist())

    # It borrows our dependencies, ninja among them, but not the .pth file that points at the checkout.
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))

    assert str(packages) in run(python, "-c", "from jit_kernel.build.spec import INCLUDE_DIR; print(INCLUDE_DIR)")
    command = python.with_name("jit-kernel")
    filters = ["--head-dim", "64", "--dtype", "float16", "--where", "row_size=small", "interleave=0", "function=gelu"]
    assert "13 built" in run(command, "prewarm", "--arch", "90", *filters)
    assert "cold load" in run(command, "demo")
