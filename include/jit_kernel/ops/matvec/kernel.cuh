// One token through up to three linear layers, or the two of a gated MLP. Each warp makes one output value.
#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/reduce.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
constexpr int N = kVector<T>, kBlock = MatvecParams::kWarps * kWarp;

// A thread has kCount chunks of the row in flight. That does not change the order of its sum.
template <bool kAligned, int kCount = kAligned ? 4 : 1>
__device__ __forceinline__ float project(const MatvecParams& p, const MatvecParams::Linear& linear, int row) {
  Chunk<T, 1, false> bias;
  bias.load(linear.bias + row * sizeof(T), Span{linear.bias != nullptr});
  const char* const weights = linear.weight + row * linear.stride;
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x * N; first < p.width; first += kCount * kWarp * N) {
    Chunk<T, N, kAligned> weight[kCount], input[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const int start = first + c * kWarp * N;
      weight[c].load(weights + start * sizeof(T), Span{p.width - start});
      input[c].load(p.input + start * sizeof(T), Span{p.width - start});
    }
#pragma unroll
    for (int n = 0; n < kCount * N; ++n) sum = fmaf(weight[n / N][n % N], input[n / N][n % N], sum);
  }
  return reduce_lanes(sum, kWarp, Sum{}) + bias[0];
}

template <bool kAligned>
__device__ __forceinline__ void matvec(const MatvecParams& p) {
  const int output = blockIdx.x * MatvecParams::kWarps + threadIdx.y;
  if (output >= p.outputs) return;
  int layer = 0, row = output;
  while (row >= p.layers[layer].rows) row -= p.layers[layer++].rows;

  wait_for_inputs(p.release);
  float value[] = {project<kAligned>(p, p.layers[layer], row)};
  if (p.gated) {
    const float gate = Function(p.function) == Function::silu   ? activate<Function::silu, T>(value[0])
                       : Function(p.function) == Function::gelu ? activate<Function::gelu, T>(value[0])
                                                                : activate<Function::gelu_tanh, T>(value[0]);
    value[0] = gate * project<kAligned>(p, p.layers[1], row);
  }
  Chunk<T, 1, false>::rounded(value).store(p.out + output * sizeof(T), Span{threadIdx.x == 0});
}

JK_KERNEL(JK_NAME(aligned), MatvecParams, kBlock, matvec<true>)
JK_KERNEL(JK_NAME(unaligned), MatvecParams, kBlock, matvec<false>)

}  // namespace jk
