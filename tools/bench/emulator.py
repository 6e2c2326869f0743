"""How long the emulator takes, with all its checks on, and how much memory beside the tensors. Needs no GPU."""

import functools
import statistics
import timeit
import tracemalloc
from collections.abc import Callable, Iterator

import torch

import jit_kernel as jk
from jit_kernel import testing

_SOURCE = """
__global__ void add(const float* a, const float* b, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}

__global__ void product(const float* a, const float* b, float* out, int n) {
  __shared__ float left[16][16], right[16][16];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int start = 0; start < n; start += 16) {
    left[y][x] = a[row * n + start + x], right[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < 16; ++k) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  out[row * n + column] = sum;
}"""


def _measure(kernel: Callable[..., None], reference: Callable[..., torch.Tensor], *shape: int) -> dict[str, float]:
    a, b, out = torch.rand(3, *shape)
    launch = functools.partial(kernel, a, b, out, len(a))
    with testing.emulate():
        launch()
        seconds = statistics.median(timeit.repeat(launch, number=1, repeat=3))
        tracemalloc.start()
        launch()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    torch.testing.assert_close(out, reference(a, b))
    return {"seconds": seconds, "peak_mb": peak / 1e6}


def run() -> Iterator[tuple[str, dict[str, float]]]:
    add, product = map(jk.Module(source=_SOURCE).kernel, ("add", "product"))
    for count in (10**6, 10**7):
        yield f"Add {count:,} elements", _measure(add[-(-count // 256), 256], torch.add, count)
    yield "Tiled product of 256 by 256", _measure(product[(16, 16), (16, 16)], torch.mm, 256, 256)
