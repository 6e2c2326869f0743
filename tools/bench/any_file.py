"""A torch extension's first call beside `load_inline`, and the host time of the richer kinds of argument."""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import jit_kernel as jk

from . import timing
from .extensions import arch_for_torch
from .peers import OURS
from .processes import in_new_process

EXTENSION = Path(__file__).parents[2] / "examples" / "torch_extension" / "bias_gelu.cu"
_ARGUMENTS = """
#include <cuda.h>
struct Params { const float* x; float* out; int n; float cap; };
__global__ void plain(const float* x, float* out, int n, float cap) {}
__global__ void from_dict(Params p) {}
__global__ void from_map(const __grid_constant__ CUtensorMap x, float* out, int n, float cap) {}
"""


def _first_call(name: str, cache: str) -> float:
    from torch.utils.cpp_extension import load_inline

    os.environ.update(JIT_KERNEL_CACHE_DIR=cache, TORCH_EXTENSIONS_DIR=cache, TORCH_CUDA_ARCH_LIST=arch_for_torch())
    os.environ.update(JIT_KERNEL_READONLY_CACHE_DIRS="")
    x, bias = torch.randn(4, 256).cuda(), torch.randn(256).cuda()

    def ours() -> torch.Tensor:
        jk.Module(EXTENSION).kernel("bias_gelu_kernel")[4, 256](x, bias, out := torch.empty_like(x), 1024, 256)
        return out

    def theirs() -> torch.Tensor:
        """It is told to add no header of its own, which spares it a second compile of torch's."""
        return load_inline("bias_gelu", "", EXTENSION.read_text(), no_implicit_headers=True).bias_gelu(x, bias)

    seconds, out = timing.first_call(ours if name == OURS else theirs)
    torch.testing.assert_close(out, torch.nn.functional.gelu(x + bias))
    return seconds


def _host_times() -> dict[str, float]:
    plain, from_dict, from_map = map(jk.Module(source=_ARGUMENTS).kernel, ("plain", "from_dict", "from_map"))
    x, out = torch.zeros(2, 32, 32, device="cuda")
    kept = jk.TensorMap(x, (8, 32))
    calls = {
        "Plain arguments": lambda: plain[4, 256](x, out, 1024, 30.0),
        "A dict": lambda: from_dict[4, 256]({"x": x, "out": out, "n": 1024, "cap": 30.0}),
        "A tensor map that is kept": lambda: from_map[4, 256](kept, out, 1024, 30.0),
        "A tensor map made for each launch": lambda: from_map[4, 256](jk.TensorMap(x, (8, 32)), out, 1024, 30.0),
    }
    for call in calls.values():
        call()
    return timing.host_microseconds(calls)


def run() -> dict[str, Any]:
    first_calls = {}
    for name, repeats in ((OURS, 5), ("load_inline", 1)):
        times = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as cache:
                times.append([in_new_process(_first_call, name, cache) for _ in ("cold", "warm")])
        first_calls[name] = dict(
            zip(("cold_s", "warm_s"), map(statistics.median, zip(*times, strict=True)), strict=True)
        )
    return {"first_call": first_calls, "host_us": in_new_process(_host_times)}
