// Lets the next kernel start at once, and only much later fills the memory that it reads.
#include <jit_kernel/device/entry.cuh>

#include "late_write.h"

__device__ void write_late(const LateWrite& p) {
  jk::wait_for_inputs();
  for (const long long start = clock64(); clock64() - start < 40000;) {
  }
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < p.words; i += gridDim.x * blockDim.x)
    p.to[i] = p.from[i];
}

JK_KERNEL(late_write, LateWrite, 256, write_late)
