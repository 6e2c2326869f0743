"""A small extension's first result through `load_inline` and `load_jit`, beside their builds with nvcc.

With no GPU, ours runs under emulation, while a build with nvcc is only loaded. torch's builder needs a CUDA torch.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import jit_kernel as jk
from jit_kernel import cpp_extension, testing
from jit_kernel.cache.entry import read_manifest
from jit_kernel.cache.store import Cache

from .processes import in_new_process

_KERNEL = """
template <class T> __global__ void add(T* x, long n) {
  const long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] += T(AMOUNT);
}"""
_FOR_TORCH = """
void run(torch::Tensor x) {
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "run", [&] {
    add<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<scalar_t>(), x.numel());
  });
}"""
_FOR_TVM_FFI = """
void run(tvm::ffi::TensorView x) {
  add<<<(x.numel() + 255) / 256, 256>>>(static_cast<float*>(x.data_ptr()), x.numel());
}"""

Loader = Callable[[bool], Callable[[str], Any]]  # does its imports, and returns a function that loads a kernel


def arch_for_torch() -> str:
    return "{}.{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "9.0"


def keep_only_headers(cache: str) -> None:
    """Leaves what the build of another extension would find: precompiled headers, and our own objects."""
    for entry in Cache(Path(cache)).entries():
        manifest = read_manifest(entry)
        if manifest.kind != "header" and not (manifest.kind == "object" and " " not in manifest.title):
            shutil.rmtree(entry)


def _load_inline(with_nvcc: bool) -> Callable[[str], Any]:
    from torch.utils import cpp_extension as torchs

    load = (torchs if with_nvcc else cpp_extension).load_inline
    return lambda kernel: load("small", "void run(torch::Tensor x);", kernel + _FOR_TORCH, functions=["run"])


def _load_jit(with_nvcc: bool) -> Callable[[str], Any]:
    os.environ["JIT_KERNEL_COMPILER"] = "nvcc" if with_nvcc else "nvrtc"
    options = {"arch": 90} if with_nvcc and not torch.cuda.is_available() else {}
    return lambda kernel: jk.load_jit(
        "small", cuda_sources=[kernel + _FOR_TVM_FFI], cuda_wrappers=[("run", "run")], **options
    )


def _first_result(loader: Loader, with_nvcc: bool, amount: int, cache: str) -> float:
    os.environ.update(JIT_KERNEL_CACHE_DIR=cache, TORCH_EXTENSIONS_DIR=cache, TORCH_CUDA_ARCH_LIST=arch_for_torch())
    os.environ.update(JIT_KERNEL_READONLY_CACHE_DIRS="")
    has_gpu, load = torch.cuda.is_available(), loader(with_nvcc)
    x = torch.zeros(300, device="cuda" if has_gpu else "cpu")
    with contextlib.nullcontext() if has_gpu or with_nvcc else testing.emulate():
        start = time.perf_counter()
        library = load(_KERNEL.replace("AMOUNT", str(amount)))
        if has_gpu or not with_nvcc:
            library.run(x)
            if x.tolist() != [amount] * len(x):
                raise AssertionError("the extension gave a wrong result")
        return time.perf_counter() - start


def _times(loader: Loader, with_nvcc: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:

        def seconds(amount: int) -> float:
            return in_new_process(_first_result, loader, with_nvcc, amount, cache)

        cold = with_headers = seconds(1)
        if not with_nvcc:
            keep_only_headers(cache)
            with_headers = seconds(1)
        return {"cold": cold, "with our headers": with_headers, "after a kernel's edit": seconds(2), "warm": seconds(2)}


def run() -> Iterator[tuple[str, dict[str, float | None]]]:
    for name, loader, has_rival in (("load_inline", _load_inline, torch.version.cuda), ("load_jit", _load_jit, True)):
        ours, theirs = _times(loader, with_nvcc=False), _times(loader, with_nvcc=True) if has_rival else {}
        for state, seconds in ours.items():
            yield f"`{name}`, {state}", {"ours_s": seconds, "theirs_s": theirs.get(state)}
