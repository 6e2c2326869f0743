"""Run by the release at commit 6e1d4b8, this wrote the cache and the record in stored/. None of them ever changes."""

import torch

import jit_kernel as jk


def kernels():
    source = "__global__ void fill(JIT_DTYPE* out, int value) { *out = value; }"
    fill = jk.Kernel("fill", source=source, axes={"dtype": [torch.int32]}).load(arch=90, dtype=torch.int32)
    source = "struct Pair { int a, b; }; __global__ void pair(int* out, Pair p) { *out = p.a * p.b; }"
    return fill, jk.Kernel("pair", source=source).load(arch=90)


def tuned_cost():
    @jk.autotune(configs=[{"cost": 3}, {"cost": 1}, {"cost": 2}], key=lambda x: (x.dtype, len(x)))
    def spend(x, *, cost):
        return cost

    return spend(torch.ones(2))
