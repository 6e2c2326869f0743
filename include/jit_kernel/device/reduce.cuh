// Reductions in a fixed order, which leave the same bits in every thread.
#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct Sum {
  __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
};

// Of values that are not negative.
struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each run of `lanes` threads, a power of two up to a warp.
template <class Op>
__device__ __forceinline__ float reduce_lanes(float value, int lanes, Op op) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = op(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Over threadIdx.x. blockDim.x is a power of two up to a warp, or whole warps with blockDim.y == 1.
// Each Op has its own shared memory, so a kernel may call this once per Op.
template <class Op>
__device__ __forceinline__ float reduce_row(float value, Op op) {
  if (blockDim.x <= kWarp) return reduce_lanes(value, blockDim.x, op);
  __shared__ float of_warp[kWarp];
  const u32 lane = threadIdx.x % kWarp;
  value = reduce_lanes(value, kWarp, op);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / kWarp ? of_warp[lane] : 0.0f, kWarp, op);
}

}  // namespace jk
