"""The code paths of cards before Hopper, under emulation. `tools.gpu_check --as-card` runs them on a GPU."""

import subprocess
import sys

import pytest
import torch

import jit_kernel as jk
from jit_kernel.testing.emulation import emulating

from ..ops import test_decode_attention, test_delta_rule, test_matvec, test_sample
from ..watching import Watched
from .harness import Call

SAMPLE = ["rmsnorm", "silu_and_mul", "fused_add_rmsnorm_quant"]


def check_sample(arch):
    with emulating(device := Watched(arch=arch)):
        for seed in range(2):
            for name in SAMPLE:
                Call(name, seed, "cpu").check()
                assert f".target sm_{arch}" in device.ptx
        for tests in (test_decode_attention, test_delta_rule, test_sample):
            tests.check_case(0, "cpu", "dense")
        for seed in range(4):
            test_matvec.check_case(seed, "cpu", "dense")


@pytest.mark.parametrize("arch", ["75", "80"])
def test_a_sample_of_the_ops_is_right(arch):
    """In a new process, since a launcher remembers its device's architecture."""
    subprocess.run([sys.executable, "-c", f"from {__name__} import *; check_sample({arch!r})"], check=True)


def test_a_users_kernel_builds_for_turing():
    kernel = jk.Kernel("one", source='extern "C" __global__ void one(float* x) { x[0] = 1; }')
    assert ".target sm_75" in kernel.load(arch=75).ptx


def test_torchs_bfloat16_on_turing_keeps_host_constructors_from_nvrtc():
    source = """#include <torch/types.h>
    struct P { P(const std::string&) {} at::BFloat16* x; };
    __global__ void k(P p) { *p.x = 1.5f * ASKED; }"""

    def load(asked):
        return jk.Module(source=source.replace("ASKED", asked), compiler="nvrtc").kernel("k").load(arch=75)

    assert ".target sm_75" in load("1").ptx
    with pytest.raises(jk.CompileError, match="string"):  # since the answer may depend on that constructor
        load("std::is_trivially_constructible_v<P, int>")


def test_an_op_refuses_a_card_before_turing():
    with pytest.raises(jk.ToolchainError, match=r"needs sm_75 \(Turing\) or later, got sm_70"):
        jk.prewarm("rmsnorm", arch=70)


def test_patch_leaves_a_model_alone_on_a_card_that_we_cannot_serve(caplog):
    model = torch.nn.Sequential(torch.nn.RMSNorm(64, dtype=torch.float16))
    with emulating(Watched(arch="70")), jk.explain() as seen, torch.no_grad():
        report = jk.patch(model)
        model(torch.ones(2, 64, dtype=torch.float16))
    assert not (report.replaced or seen.ran or seen.stock) and "sm_70" in str(report)
    assert [each.message for each in caplog.records] == [
        "our kernels need sm_75 (Turing) or later, and its GPU is sm_70, so the model is left alone"
    ]
