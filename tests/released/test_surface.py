"""Everything that the releases documented is still there. New things may only come after it."""

import dataclasses
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.cli import main
from jit_kernel.torch_bridge import gpu

from .surface import surface

HERE = Path(__file__).parent
RELEASED, NOW = json.loads((HERE / "surface.json").read_text()), surface()


@pytest.mark.parametrize("name", RELEASED["callables"])
def test_parameters_keep_their_names_places_and_defaults(name):
    released, now = RELEASED["callables"][name], {each[0]: each for each in NOW["callables"][name]}
    by_place = [each[0] for each in released if each[1] != "KEYWORD_ONLY"]
    assert [key for key, kind, _ in now.values() if kind != "KEYWORD_ONLY"][: len(by_place)] == by_place
    for key, kind, default in released:
        _, kind_now, default_now = now.pop(key)
        assert kind_now in (kind, "POSITIONAL_OR_KEYWORD") and default in (None, default_now), key
    assert all(default is not None for _, _, default in now.values()), "a new parameter needs a default"


def test_the_documented_attributes(emulated):
    with jk.explain() as seen:
        report = jk.patch(torch.nn.RMSNorm(8, eps=1e-6))
    assert (seen.ran, seen.stock, seen.graph_steps, report.replaced, report.left) == ({}, {}, 0, {"": "rmsnorm"}, {})
    module = jk.Module(source="__global__ void k() {}")
    loaded = module.kernel("k").load()
    assert module.kernel_names == ["k"] and ".entry" in loaded.ptx and loaded.cubin and loaded.occupancy(32)
    assert loaded.registers and (loaded.spills, loaded.shared_bytes) == (0, 0)
    assert issubclass(testing.KernelFault, Exception) and testing.kernel_device
    assert {"gpu_microseconds", "host_microseconds", "bytes_per_second", "share_of_copy_rate", "flops_per_second"} <= {
        field.name for field in dataclasses.fields(inspect.signature(testing.bench).return_annotation)
    }


def test_flags_and_settings():
    assert set(RELEASED["flags"]) <= set(NOW["flags"]) and set(RELEASED["settings"]) <= set(NOW["settings"])


def test_kernels_keep_their_names_axes_and_values(capsys, cache):
    assert main(["list", "--json"]) == 0
    now = json.loads(capsys.readouterr().out)
    for name, axes in json.loads((HERE / "axes.json").read_text()).items():
        assert all(set(values) <= set(now[name]["axes"][axis]) for axis, values in axes.items())


def test_errors_keep_their_bases():
    assert all(issubclass(error, jk.JitKernelError) for error in (jk.CacheError, jk.CompileError, jk.ToolchainError))
    assert issubclass(jk.JitKernelError, RuntimeError) and jk.CacheError("", transient=True).transient


def test_the_kernel_of_the_released_tutorial(real_device, cache):
    example = HERE / "own_kernel" / "softcap.py"
    prewarm = [sys.executable, "-m", "jit_kernel", "prewarm", "softcap", "--import", example, "--arch", "90"]
    assert "4 built" in subprocess.check_output(prewarm, text=True)
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert printed.strip() == ("ran the kernel" if gpu.available() else "ran the torch fallback")


def test_the_released_cpp_names(cache):
    module = jk.load_jit(
        "names",
        device_files=["jit_kernel/device/entry.cuh"],
        arch=90,
        cpp_sources=["""
            #include <jit_kernel/host/launch.h>
            void run(const jk::Tensor& x, jk::OptionalTensor, jk::i64 n, jk::OptionalInt, double, bool, jk::Pdl pdl) {
              static jk::Entry entry{"absent"};
              JK_REQUIRE(n > 0);
              if (n == 1) jk::fail("TypeError", "got %d", 1);
              jk::launch(entry, x.device, {n, 32}, n, pdl);
            }
            JK_EXPORT(run, run)"""],
    )  # fmt: skip
    for n, error, words in (
        (0, ValueError, "expected n > 0"),
        (1, TypeError, "got 1"),
        (2, RuntimeError, "on an NVIDIA GPU"),
    ):
        with pytest.raises(error, match=words):
            module.run(torch.zeros(1), None, n, None, 0.5, True, None)
    freed = torch.zeros(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        module.run(freed, None, 2, None, 0.5, True, None)
