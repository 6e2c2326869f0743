// Reductions in a fixed order, which leave the same bits in every thread.
#pragma once

#include <jit_kernel/device/entry.cuh>

namespace jk {

struct Sum {
  __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
};

// Of values that are not negative. A NaN wins.
struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return ptx::max_or_nan(a, b); }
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

// Over kCount floats in shared memory. Every thread reads them all, which is quicker than five more shuffles.
template <int kCount, class Op>
__device__ __forceinline__ float reduce_shared(int address, Op op) {
  float of_four[kCount / 4];
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    const float4 four = static_cast<const float4*>(__cvta_shared_to_generic(address))[i];
    of_four[i] = op(op(four.x, four.y), op(four.z, four.w));
  }
#pragma unroll
  for (int i = 1; i < kCount / 4; ++i) of_four[0] = op(of_four[0], of_four[i]);
  return of_four[0];
}

// One reduction over threadIdx.x, or with kWholeBlock also over threadIdx.y, once in a kernel for each Op. Its threads
// are a power of two up to a warp, or a whole block of up to kMaxWarps warps. Construct it before wait_for_inputs().
template <class Op, int kMaxWarps, bool kWholeBlock = false>
class RowReduction {
 public:
  __device__ __forceinline__ explicit RowReduction(bool needed = true) {
    if (!needed) return;
    alignas(16) __shared__ float of_warp[kMaxWarps];
    if (threads() > kWarp && thread() >= threads() / kWarp && thread() < kMaxWarps) of_warp[thread()] = 0;
    // Opaque, or the compiler would work these addresses out again in the middle of the reduction.
    all_ = ptx::opaque(u32(__cvta_generic_to_shared(of_warp)));
    mine_ = thread() % kWarp ? -1 : all_ + int(thread() / kWarp * 4);
  }

  __device__ __forceinline__ int address() const { return mine_; }

  __device__ __forceinline__ float operator()(float value) const {
    if (threads() <= kWarp) return reduce_lanes(value, threads(), Op{});
    value = reduce_lanes(value, kWarp, Op{});
    if (mine_ >= 0) *static_cast<float*>(__cvta_shared_to_generic(mine_)) = value;
    __syncthreads();
    return reduce_shared<kMaxWarps>(all_, Op{});
  }

 private:
  static __device__ __forceinline__ u32 thread() {
    return kWholeBlock ? threadIdx.y * blockDim.x + threadIdx.x : threadIdx.x;
  }
  static __device__ __forceinline__ u32 threads() { return kWholeBlock ? blockDim.y * blockDim.x : blockDim.x; }

  int all_, mine_;  // in shared memory
};

}  // namespace jk
