"""What mypy makes of a user's program."""

import re
import subprocess
import sys

import pytest

from ..conftest import ROOT

PROGRAM = """
import torch
import jit_kernel as jk
from jit_kernel import testing

x = torch.ones(1, 8)
y: torch.Tensor = jk.reference.rmsnorm(x, x[0])
registers: int = jk.Kernel("k", source="").load().registers + jk.Module(source="").kernel("k").load().spills
jk.Kernel("k", source="", cpp_files=["launch.cc"]).load().run(x)
microseconds: float = testing.bench(print).gpu_microseconds
jk.reference.rmsnrom(x)  # wrong
jk.reference.rmsnorm(1, None)  # wrong
jk.rmsnrom(x)  # wrong
jk.Kernel("k", source="").load().registerz  # wrong
jk.patch(None, graph=False).replaced  # wrong
testing.benhc(print)  # wrong
"""


@pytest.mark.slow
def test_mypy_catches_exactly_the_mistakes(tmp_path):
    pytest.importorskip("mypy", reason="needs mypy")
    (file := tmp_path / "program.py").write_text(PROGRAM)
    result = subprocess.run([sys.executable, "-m", "mypy", file], cwd=ROOT, capture_output=True, text=True)
    found = {int(line) for line in re.findall(r"program.py:(\d+): error", result.stdout)}
    assert found == {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, result.stdout
