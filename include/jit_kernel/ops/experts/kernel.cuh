// Each slot of a token times the matrix of its expert, where a matrix has a row for each value of the input.
// A block takes 64 columns, for up to kPairs pairs that have the same expert. Its threads split the rows.
#include <jit_kernel/device/convert.cuh>
#include <jit_kernel/device/reduce.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
using Params = TransposedParams;
constexpr int kAcross = Params::kColumns / 8, kDown = Params::kBlock / kAcross, kWarps = Params::kBlock / kWarp;

// Lists this block's pair and the next ones with its expert, and then -1. False if an earlier block takes this pair.
template <int kPairs>
__device__ __forceinline__ bool find_pairs(const Params& p, i64 expert, int (&pairs)[kPairs]) {
  pairs[0] = blockIdx.x;
  if (kPairs == 1) return true;
  u32 earlier = 0;
  for (int start = 0; start < pairs[0]; start += kWarp) {
    const int at = start + threadIdx.x % kWarp;
    earlier += __popc(__ballot_sync(~0u, at < pairs[0] && __ldcg(p.experts + at) == expert));
  }
  if (earlier % kPairs) return false;
#pragma unroll
  for (int i = 1; i < kPairs; ++i) {
    u32 next = ~0u;
    for (int at = pairs[i - 1] + 1 + threadIdx.x % kWarp; pairs[i - 1] >= 0 && at < p.pairs; at += kWarp)
      next = min(next, __ldcg(p.experts + at) == expert ? u32(at) : ~0u);
    pairs[i] = ptx::warp_min(next);
  }
  return true;
}

template <int kPairs, int kAtOnce>
__device__ __forceinline__ void transposed_product(const Params& p) {
  __shared__ float of_warp[kWarps][kPairs][Params::kColumns];
  wait_for_inputs(p.pdl);
  const i64 expert = __ldcg(p.experts + blockIdx.x);
  int pairs[kPairs];
  if (!find_pairs(p, expert, pairs)) return;
  const int column = blockIdx.y * p.kColumns + threadIdx.x % kAcross * 8;
  const char* const weight = p.weight + expert * p.expert_stride + column * sizeof(T);
  const char* inputs[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i)
    inputs[i] = p.input + pairs[i] / p.slots * p.input_strides[0] + pairs[i] % p.slots * p.input_strides[1];

  float sums[kPairs][8] = {};
#pragma unroll 1
  for (int start = threadIdx.x / kAcross; start < p.rows; start += kAtOnce * kDown) {
    u32 weights[kAtOnce][4], xs[kAtOnce][kPairs] = {};
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
      const int row = start + r * kDown;
      ptx::stream_weights_if(row < p.rows && column < p.columns, weight + row * p.row_stride, weights[r]);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) ptx::load_if<2>(row < p.rows && pairs[i] >= 0, inputs[i] + row * 2, &xs[r][i]);
    }
#pragma unroll
    for (int n = 0; n < kAtOnce * 8; ++n) {
      const float value = unpack<T>(weights[n / 8][n % 8 / 2], n % 2);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) sums[i][n % 8] = fmaf(value, unpack<T>(xs[n / 8][i], 0), sums[i][n % 8]);
    }
  }
#pragma unroll
  for (int n = 0; n < kPairs * 8; ++n) {
    float sum = sums[n / 8][n % 8];
#pragma unroll
    for (int distance = kAcross; distance < kWarp; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (threadIdx.x % kWarp < kAcross) of_warp[threadIdx.x / kWarp][n / 8][threadIdx.x % kAcross * 8 + n % 8] = sum;
  }
  __syncthreads();
  const int own = threadIdx.x % p.kColumns, at = blockIdx.y * p.kColumns + own;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    if (threadIdx.x / p.kColumns != i || pairs[i] < 0) continue;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += of_warp[w][i][own];
    char* const out = p.out + pairs[i] / p.slots * p.out_strides[0] + pairs[i] % p.slots * p.out_strides[1];
    store_one_if<T>(at < p.columns, out + at * sizeof(T), sum);
  }
}

JK_KERNEL_IN_REGISTERS(42, JK_NAME(one), Params, Params::kBlock, transposed_product<1, 4>)
JK_KERNEL_IN_REGISTERS(64, JK_NAME(one_in_few_blocks), Params, Params::kBlock, transposed_product<1, 8>)
JK_KERNEL_IN_REGISTERS(128, JK_NAME(several), Params, Params::kBlock, transposed_product<4, 8>)

}  // namespace jk
