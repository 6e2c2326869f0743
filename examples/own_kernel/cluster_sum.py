"""A Hopper kernel: four blocks of a cluster sum one row, through each other's shared memory.

It also moves registers between its warpgroups with `setmaxnreg`, as warp-specialised kernels do. That
instruction exists only for the target sm_90a, hence `arch_specific`.
"""

import torch

import jit_kernel as jk

BLOCKS, THREADS = 4, 256

CLUSTER_SUM = jk.Kernel(
    "cluster_sum",
    arch_specific=True,
    extra_cuda_cflags=["--maxrregcount=64"],
    source=r"""
#include <cooperative_groups.h>

extern "C" __global__ void cluster_sum(const float* x, float* sums, int width) {
  const auto cluster = cooperative_groups::this_cluster();
  __shared__ float total;
  if (threadIdx.x == 0) total = 0;
  cluster.sync();
  if (threadIdx.x < 128) {  // the first warpgroup only coordinates, so it gives its registers up
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 104;");
    float sum = 0;
    for (int i = blockIdx.x * 128 + threadIdx.x - 128; i < width; i += gridDim.x * 128) {
      sum += x[int64_t(blockIdx.y) * width + i];
    }
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (threadIdx.x % 32 == 0) atomicAdd(cluster.map_shared_rank(&total, 0), sum);
  }
  cluster.sync();
  if (cluster.thread_rank() == 0) sums[blockIdx.y] = total;
}
""",
)


def row_sums(x: torch.Tensor) -> torch.Tensor:
    sums = x.new_empty(len(x))
    CLUSTER_SUM[jk.Launch((BLOCKS, len(x)), THREADS, cluster=BLOCKS)](x.contiguous(), sums, x.shape[1])
    return sums


if __name__ == "__main__":
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        x = torch.rand(33, 100_003, device="cuda")
        torch.testing.assert_close(row_sums(x), x.sum(-1), rtol=1e-5, atol=0)
        print("ran the kernel")
    else:
        CLUSTER_SUM.load(arch=90)
        print("compiled the kernel")
