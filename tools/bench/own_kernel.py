"""A user's small kernel from a string, beside CuPy, cuda.core and Triton; and what the autotuner adds to a call."""

import importlib.util
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import jit_kernel as jk
from jit_kernel import testing

from . import timing
from .peers import OURS
from .processes import in_new_process

_COUNT, _LARGE, _BLOCKS, _THREADS, _REPEATS = 1024, 1 << 24, 4, 256, 5
_CACHES = ("JIT_KERNEL_CACHE_DIR", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_SOURCE = """
extern "C" __global__ void softcap(const float* x, float* out, int n, float cap) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = cap * tanhf(x[i] / cap);
}"""

# Each does its imports and conversions, and returns a function that declares the kernel and gives a call of it.
Declare = Callable[[], Callable[[], Any]]


def _ours(x: Tensor, out: Tensor) -> Declare:
    def declare() -> Callable[[], Any]:
        kernel = jk.Kernel("softcap", source=_SOURCE)
        return lambda: kernel[_BLOCKS, _THREADS](x, out, _COUNT, 30.0)

    return declare


def _cupy(x: Tensor, out: Tensor) -> Declare:
    import cupy

    a, b = cupy.from_dlpack(x), cupy.from_dlpack(out)

    def declare() -> Callable[[], Any]:
        kernel = cupy.RawKernel(_SOURCE, "softcap")
        return lambda: kernel((_BLOCKS,), (_THREADS,), (a, b, cupy.int32(_COUNT), cupy.float32(30.0)))

    return declare


def _cuda_core(x: Tensor, out: Tensor) -> Declare:
    import numpy
    from cuda import core

    device = core.Device()
    device.set_current()
    stream, config = device.default_stream, core.LaunchConfig(grid=_BLOCKS, block=_THREADS)

    def declare() -> Callable[[], Any]:
        options = core.ProgramOptions(arch=f"sm_{device.arch}")
        kernel = core.Program(_SOURCE, code_type="c++", options=options).compile("cubin").get_kernel("softcap")
        return lambda: core.launch(
            stream, config, kernel, x.data_ptr(), out.data_ptr(), numpy.int32(_COUNT), numpy.float32(30.0)
        )

    return declare


def _triton(x: Tensor, out: Tensor) -> Declare:
    from .triton_softcap import softcap

    return lambda: lambda: softcap[(_BLOCKS,)](x, out, _COUNT, 30.0, _THREADS)


_IMPLEMENTATIONS = {
    OURS: (_ours, "torch"),
    "CuPy": (_cupy, "cupy"),
    "cuda.core": (_cuda_core, "cuda"),
    "Triton": (_triton, "triton"),
}


def _first_call(name: str, cache: str) -> float:
    os.environ.update(dict.fromkeys(_CACHES, cache), JIT_KERNEL_READONLY_CACHE_DIRS="")
    x, out = (50 * torch.randn(2, _COUNT)).cuda()
    declare = _IMPLEMENTATIONS[name][0](x, out)
    seconds, _ = timing.first_call(lambda: declare()())
    torch.testing.assert_close(out.cpu(), 30 * torch.tanh(x.cpu() / 30), atol=1e-4, rtol=1e-4)
    return seconds


def _host_times(names: list[str]) -> dict[str, float]:
    x, out = torch.randn(2, _COUNT, device="cuda")
    calls = {name: _IMPLEMENTATIONS[name][0](x, out)() for name in names}
    kernel = jk.Kernel("softcap", source=_SOURCE)

    def softcap(x: Tensor, out: Tensor, *, threads: int) -> None:
        kernel[_COUNT // threads, threads](x, out, _COUNT, 30.0)

    tune = jk.autotune(
        configs=[{"threads": 128}, {"threads": 256}], key=lambda x, out: (x.dtype, x.numel().bit_length())
    )
    tuned = tune(softcap)
    calls |= {"untuned": lambda: softcap(x, out, threads=256), "tuned": lambda: tuned(x, out)}
    for call in calls.values():
        call()
    return timing.host_microseconds(calls)


def _large_call() -> str:
    x, out = torch.randn(2, _LARGE, device="cuda")
    kernel = jk.Kernel("softcap", source=_SOURCE)
    return str(testing.bench(lambda: kernel[_LARGE // _THREADS, _THREADS](x, out, _LARGE, 30.0), bytes=2 * x.nbytes))


def run() -> dict[str, Any]:
    names = [name for name, (_, package) in _IMPLEMENTATIONS.items() if importlib.util.find_spec(package)]
    times: dict[str, list[list[float]]] = {name: [] for name in names}
    for repeat in range(_REPEATS):
        for name in names if repeat == 0 else set(names) & {OURS, "CuPy"}:  # the close race is repeated
            with tempfile.TemporaryDirectory() as cache:
                times[name].append([in_new_process(_first_call, name, cache) for _ in ("cold", "warm")])
    host = in_new_process(_host_times, names)
    records: dict[str, Any] = {"autotune_us": host["tuned"] - host["untuned"], "large": in_new_process(_large_call)}
    for name in names:
        cold, warm = map(statistics.median, zip(*times[name], strict=True))
        records[name] = {"cold_s": cold, "warm_s": warm, "host_us": host[name]}
    return records
