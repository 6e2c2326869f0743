// A thread's share of a row's sum, in the same order however the row is aligned.
#pragma once

#include <jit_kernel/device/entry.cuh>

namespace jk {

// Adds each chunk's `fold(so_far, value)` to `total`.
template <int kCount, int N, class Fold>
__device__ __forceinline__ float add_chunks(float total, const float (&values)[kCount][N], Fold fold) {
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    float of_chunk = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) of_chunk = fold(of_chunk, values[c][i]);
    total += of_chunk;
  }
  return total;
}

template <int kThreads, int N>
__device__ __forceinline__ float* warp_exchange() {
  alignas(16) __shared__ float values[kThreads * N];
  return values + (threadIdx.y * blockDim.x + threadIdx.x) / kWarp * (kWarp * N);
}

// The same for striped values, which the warp first deals out in whole chunks. Aligned, the row would have `threads`
// threads. If those are fewer than a warp, the first lanes stand for them.
template <int kThreads, int kCount, int N, class Fold>
__device__ __forceinline__ float add_stripes(float total, const float (&values)[kCount][N], u32 threads, Fold fold) {
  float* const exchange = warp_exchange<kThreads, N>();
  const u32 lane = threadIdx.x % kWarp;
  float of_chunk[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    float whole[1][N];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; ++i) exchange[i * kWarp + lane] = values[c][i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; ++i) whole[0][i] = exchange[lane * N + i];
    of_chunk[c] = add_chunks(0, whole, fold);
  }
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    const u32 first = c * threads;
    const float of_narrow = __shfl_sync(~0u, first < kWarp ? of_chunk[0] : of_chunk[c / 2], first + lane);
    total += threads >= kWarp ? of_chunk[c] : lane < threads ? of_narrow : 0.0f;
  }
  return total;
}

}  // namespace jk
