"""Runs each case emulated and on the GPU, and there beside nvcc's build."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.kernels.autotune.checking import difference
from jit_kernel.torch_bridge import gpu

from .cases import CASES, Case
from .files import File

_SMALL, _LARGE = 2, 1024
_SLOWEST = 1.05


def _build(file: File, expression: str, compiler: str, arch: str) -> None:
    file.module(compiler).kernel(expression).load(arch=arch)


def _run(kernel: jk.Kernel, case: Case, size: int, device: str) -> tuple[list[Tensor], Callable[[], Any]]:
    """Every tensor after one launch, and that launch."""
    torch.manual_seed(0)
    shape, arguments = case.make(size)
    arguments = tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments)
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    before, launch = [each.clone() for each in tensors], functools.partial(kernel[shape], *arguments)
    with testing.emulate() if device == "cpu" else contextlib.nullcontext():
        launch()
    if all(map(torch.equal, before, tensors)):
        raise ValueError(f"the case of {case.kernel} changes nothing")
    return [each.cpu() for each in tensors], launch


def _verdict(ours: list[Tensor], theirs: list[Tensor]) -> str:
    if all(map(torch.equal, ours, theirs)):
        return "the same bits"
    fault = next(filter(None, map(difference, ours, theirs)), None)
    return f"DIFFERENT: {fault}" if fault else "the same within rounding"


def _check(file: File, case: Case) -> bool:
    ours = file.module("nvrtc").kernel(case.kernel)
    emulated = _run(ours, case, _SMALL, "cpu")[0]
    if not gpu.available():
        print(f"{file}: {case.kernel[:40]}: emulated with no fault; there is no GPU to compare with", flush=True)
        return True
    theirs = file.module("nvcc").kernel(case.kernel)
    (our_results, our_launch), (their_results, their_launch) = (_run(k, case, _LARGE, "cuda") for k in (ours, theirs))
    beside_nvcc, beside_gpu = (
        _verdict(our_results, their_results),
        _verdict(emulated, _run(ours, case, _SMALL, "cuda")[0]),
    )
    rounds = [[testing.bench(each).gpu_microseconds for each in (our_launch, their_launch)] for _ in range(3)]
    time, their_time = map(statistics.median, zip(*rounds, strict=True))
    speed = f"{time:.1f} µs, {time / their_time:.3f} of nvcc's"
    print(f"{file}: {case.kernel[:40]}: {speed}; beside nvcc {beside_nvcc}; emulated {beside_gpu}", flush=True)
    return time <= _SLOWEST * their_time and "DIFFERENT" not in beside_nvcc + beside_gpu


def run(files: list[File], pool: Executor) -> bool:
    cases = [(file, case) for file in files for case in CASES if case.file == str(file)]
    if gpu.available():
        jobs = [(file, case.kernel, name, gpu.device_arch()) for name in ("nvcc", "nvrtc") for file, case in cases]
        for job in [pool.submit(_build, *each) for each in jobs]:
            job.result()
    passed = sum(_check(file, case) for file, case in cases)
    print(f"{passed} of {len(cases)} launches pass.")
    return passed == len(cases)
