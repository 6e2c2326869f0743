// Activations, alone or as a gate on the second half of the row.
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"

namespace jk {

enum class Function { silu, gelu, gelu_tanh, gelu_quick };

using T = JIT_DTYPE;
constexpr Function kFunction = Function::JIT_FUNCTION;
constexpr bool kGated = JIT_GATED;
constexpr int kBlock = ActivationParams::kBlock;
constexpr float kLog2E = 1.4426950408889634f;

// 1 / (1 + 2^x)
__device__ __forceinline__ float falling_sigmoid(float x) { return ptx::reciprocal(1.0f + ptx::exp2(x)); }

__device__ __forceinline__ float normal_cdf(float x) {
  if constexpr (kSame<T, float>) return 0.5f * erfcf(x * -0.7071067811865476f);
  // log2 of the tail, a least-squares fit on [0, 6] that keeps falling beyond. Its relative error of
  // 4e-6 is far below 16-bit rounding, and erff would make the kernel compute-bound.
  constexpr float kFit[] = {-1.88957026e-6f, 6.26801856e-5f, -9.3885739e-4f, 8.53941482e-3f,
                            -5.40205774e-2f, -0.458409909f,  -1.15126908f,   -0.999994351f};
  float exponent = kFit[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) exponent = fmaf(exponent, fabsf(x), kFit[i]);
  const float tail = ptx::exp2(exponent);
  return x < 0 ? tail : 1.0f - tail;
}

__device__ __forceinline__ float activate(float x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
  constexpr float kTanh = -2 * 0.7978845608028654f * kLog2E;
  if constexpr (kFunction == Function::gelu_tanh) return x * falling_sigmoid(x * fmaf(x * x, 0.044715f * kTanh, kTanh));
  if constexpr (kFunction == Function::gelu) return x * normal_cdf(x);
  return x * falling_sigmoid(x * (kFunction == Function::silu ? -kLog2E : -1.702f * kLog2E));
}

// A thread has kCount chunks of N values. Chunks are numbered through all rows, so that a dense output is
// written in whole sectors whatever its width.
template <int N, int kCount, bool kAligned = true>
__device__ __forceinline__ void activation(const ActivationParams& p) {
  const char *gates[kCount], *ups[kCount];
  char* out[kCount];
  Span span[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    const auto [number, chunk] = divide((u64(blockIdx.x) * kCount + c) * kBlock + threadIdx.x, p.chunks);
    if (c == 0 && number >= p.rows.count) return;
    const Row<2> row = find_row(p.rows, number);
    const i64 start = kAligned ? chunk * N : striped_start<N>(chunk);
    span[c] = kAligned ? Span{c == 0 || number < p.rows.count} : Span{int(min(p.width - start, i64(kWarp * N))), kWarp};
    gates[c] = row.of[0] + start * sizeof(T);
    ups[c] = gates[c] + p.width * sizeof(T);
    out[c] = row.of[1] + start * sizeof(T);
    hoist_above_pdl_wait(gates[c], ups[c], out[c], span[c].room);
  }

  wait_for_inputs();
  Chunk<T, N, kAligned> gate[kCount], up[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    gate[c].load(gates[c], span[c]);
    if constexpr (kGated) up[c].load(ups[c], span[c]);
  }
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = kGated ? activate(gate[c][i]) * up[c][i] : activate(gate[c][i]);
    Chunk<T, N, kAligned>::rounded(values).store(out[c], span[c]);
  }
}

JK_KERNEL(JK_NAME(by_16), ActivationParams, kBlock, activation<kVector<T>, 1>)
JK_KERNEL(JK_NAME(by_8), ActivationParams, kBlock, if constexpr (kGated) activation<kVector<T> / 2, 1>)
JK_KERNEL(JK_NAME(by_8_twice), ActivationParams, kBlock, activation<kVector<T> / 2, 2>)
JK_KERNEL(JK_NAME(by_4_twice), ActivationParams, kBlock, activation<kVector<T> / 4, 2>)
// Wider values always suit 4-byte accesses.
JK_KERNEL(JK_NAME(unaligned), ActivationParams, kBlock, if constexpr (sizeof(T) < 4) activation<kVector<T>, 1, false>)

}  // namespace jk
