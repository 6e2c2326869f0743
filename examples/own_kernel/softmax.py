"""An autotuned row softmax with cub, which keeps each row in dynamic shared memory: 64 KB of it for 16,384 floats."""

import contextlib

import torch

import jit_kernel as jk
from jit_kernel import testing

SOFTMAX = jk.Kernel(
    "softmax",
    axes={"threads": [256, 512, 1024]},
    source=r"""
#include <cub/block/block_reduce.cuh>

template <class Op>
__device__ float over_block(float value, Op op) {
  using Reduce = cub::BlockReduce<float, JIT_THREADS>;
  __shared__ typename Reduce::TempStorage scratch;  // one for each Op
  __shared__ float result;
  value = Reduce(scratch).Reduce(value, op);
  if (threadIdx.x == 0) result = value;
  __syncthreads();
  return result;
}

extern "C" __global__ void __launch_bounds__(JIT_THREADS) softmax(float* x, int width) {
  extern __shared__ float row[];
  x += int64_t(blockIdx.x) * width;
  float peak = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < width; i += JIT_THREADS) peak = fmaxf(peak, row[i] = x[i]);
  peak = over_block(peak, [](float a, float b) { return fmaxf(a, b); });
  for (int i = threadIdx.x; i < width; i += JIT_THREADS) sum += row[i] = expf(row[i] - peak);
  sum = over_block(sum, [](float a, float b) { return a + b; });
  for (int i = threadIdx.x; i < width; i += JIT_THREADS) x[i] = row[i] / sum;
}
""",
)


@jk.autotune(configs=SOFTMAX.variants(), key=lambda x: x.shape[1].bit_length(), check=lambda x: x.copy_(x.softmax(-1)))
def softmax_(x: torch.Tensor, *, threads: int) -> None:
    """In place, on a contiguous float32 matrix."""
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    rows, width = x.shape
    SOFTMAX[jk.Launch(rows, threads, shared_bytes=4 * width)](x, width, threads=threads)


if __name__ == "__main__":
    x = torch.randn(512, 16384, device="cuda") if torch.cuda.is_available() else torch.randn(2, 16384)
    wanted = x.softmax(-1)
    with contextlib.nullcontext() if x.is_cuda else testing.emulate():
        softmax_(x)
    torch.testing.assert_close(x, wanted, rtol=1e-5, atol=0)
    print("ran the kernel" if x.is_cuda else "emulated the kernel")
