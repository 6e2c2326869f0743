"""`testing.bench`. How fast anything is belongs to the benchmark."""

import re

import pytest
import torch

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.torch_bridge import gpu


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        (torch.ones(1), {}, "takes a function"),
        (print, {"bytes": 0}, "bytes must be"),
        (print, {"flops": "1"}, "flops must be"),
    ],
)
def test_bad_arguments(call, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        testing.bench(call, **options)


def test_an_emulated_kernel_is_not_timed(emulated, monkeypatch):
    monkeypatch.setattr(gpu, "available", lambda: False)
    with pytest.raises(jk.ToolchainError, match="no NVIDIA GPU"):
        testing.bench(lambda: None)


@pytest.mark.gpu
def test_the_result_is_one_line():
    x = torch.ones(1 << 25, device="cuda")
    timing = testing.bench(x.neg_, bytes=2 * x.nbytes, flops=x.numel())
    line = r"[\d.]+ µs on the GPU, [\d.]+ µs on the host, \w+ GB/s \(\w+% of the copy rate\), \S+ TFLOP/s"
    assert re.fullmatch(line, str(timing)) and timing.host_microseconds > 0
