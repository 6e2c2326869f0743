"""A grid-wide reduction: one cooperative launch sums a tensor and then divides it by that sum."""

import contextlib

import torch

import jit_kernel as jk
from jit_kernel import testing

THREADS = 256

NORMALISE = jk.Kernel(
    "normalise",
    source=r"""
#include <cooperative_groups.h>

__device__ float block_sum(float value) {
  __shared__ float of_warp[32];
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) value += of_warp[warp];
  return value;
}

__global__ void normalise(float* x, float* of_block, int64_t n) {
  const auto grid = cooperative_groups::this_grid();
  float sum = 0, total = 0;
  for (int64_t i = grid.thread_rank(); i < n; i += grid.size()) sum += x[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) of_block[blockIdx.x] = sum;
  grid.sync();
  for (int block = threadIdx.x; block < gridDim.x; block += blockDim.x) total += of_block[block];
  total = block_sum(total);
  for (int64_t i = grid.thread_rank(); i < n; i += grid.size()) x[i] /= total;
}
""",
)


def normalise_(x: torch.Tensor) -> None:
    """All blocks of a cooperative launch must be resident at once, so the occupancy bounds the grid."""
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    blocks = sms * NORMALISE.load(device=x.device).occupancy(THREADS)
    NORMALISE[jk.Launch(blocks, THREADS, cooperative=True)](x, x.new_empty(blocks), x.numel())


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    x = torch.rand(100_003, device="cuda" if on_gpu else "cpu")
    wanted = x / x.double().sum()
    with contextlib.nullcontext() if on_gpu else testing.emulate():
        normalise_(x)
    torch.testing.assert_close(x, wanted, rtol=1e-5, atol=0)
    print("ran the kernel" if on_gpu else "emulated the kernel")
