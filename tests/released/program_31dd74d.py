"""Run by the release at commit 31dd74d, this wrote stored_31dd74d/. Neither ever changes."""

import torch

import jit_kernel as jk

COUNTER = """
struct Step { int by; float scale; };
__device__ int total = 5;
template <class T> __global__ void add(T* out, Step step) { *out = total += step.by; }
__global__ void reset() { total = 0; }
"""
FILL = "__global__ void fill(JIT_DTYPE* out, int value) { *out = value + OFFSET; }"


def declared():
    flags = ["-DOFFSET=2", "-O3", "-Xcompiler", "-fPIC", "-gencode arch=compute_80,code=sm_80"]
    module = jk.Module(source=COUNTER)
    module.kernel("add<int>")
    return module, jk.Kernel("fill", source=FILL, axes={"dtype": [torch.int32]}, extra_cuda_cflags=flags)


def run_emulated():
    module, fill = declared()
    out = torch.zeros(3, dtype=torch.int32)
    module.kernel("add")[1, 1](out, {"by": 2, "scale": 1.0})
    out[1] = module.symbol("total", device="cpu")
    fill[1, 1](out[2:], 7, dtype=torch.int32)
    return out.tolist()


def load_for_sm_90():
    module, fill = declared()
    return module.kernel("reset").load(arch=90), fill.load(arch=90, dtype=torch.int32)


def tuned_cost():
    @jk.autotune(configs=[{"cost": 3}, {"cost": 2}, {"cost": 1}], key=lambda x: len(x))
    def spend_again(x, *, cost):
        return cost

    return spend_again(torch.ones(2))
