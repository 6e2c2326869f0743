// Activations, alone or as a gate on the second half of the row.
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/math.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"

namespace jk {

constexpr float kLog2E = 1.4426950408889634f;

// 1 / (1 + 2^x)
__device__ __forceinline__ float falling_sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(x)); }

__device__ __forceinline__ float normal_cdf(float x) {
  if constexpr (kSame<T, float>) return 0.5f * erfcf(x * -0.7071067811865476f);
  // log2 of the tail, a least-squares fit on [0, 6] that keeps falling beyond. Its relative error of
  // 4e-6 is far below 16-bit rounding, and erff would make the kernel compute-bound.
  constexpr float kFit[] = {-1.88957026e-6f, 6.26801856e-5f, -9.3885739e-4f, 8.53941482e-3f,
                            -5.40205774e-2f, -0.458409909f,  -1.15126908f,   -0.999994351f};
  float exponent = kFit[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) exponent = fmaf(exponent, fabsf(x), kFit[i]);
  const float tail = fast_exp2(exponent);
  return x < 0 ? tail : 1.0f - tail;
}

__device__ __forceinline__ float activate(float x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
  constexpr float kTanh = -2 * 0.7978845608028654f * kLog2E;
  if constexpr (kFunction == Function::gelu_tanh) return x * falling_sigmoid(x * fmaf(x * x, 0.044715f * kTanh, kTanh));
  if constexpr (kFunction == Function::gelu) return x * normal_cdf(x);
  return x * falling_sigmoid(x * (kFunction == Function::silu ? -kLog2E : -1.702f * kLog2E));
}

template <bool kAligned>
__device__ __forceinline__ void activation(const ActivationParams& p) {
  constexpr int N = kVector<T>;
  const auto [number, chunk] = divide(u64(blockIdx.x) * kBlock + threadIdx.x, p.chunks);
  if (number >= p.rows.count) return;
  const Row<2> row = find_row(p.rows, number);
  const i64 start = kAligned ? chunk * N : striped_start<N>(chunk);
  const Span span = kAligned ? Span{N} : Span{int(min(p.width - start, i64(kWarp * N))), kWarp};
  const char* const gates = row.of[0] + start * sizeof(T);
  const char* const ups = gates + p.width * sizeof(T);
  char* const out = row.of[1] + start * sizeof(T);
  compute_now(gates, ups, out, span.room);

  wait_for_inputs();
  Chunk<T, N, kAligned> gate, up;
  gate.load(gates, span);
  if constexpr (kGated) up.load(ups, span);
  float values[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = kGated ? activate(gate[i]) * up[i] : activate(gate[i]);
  Chunk<T, N, kAligned>::rounded(values).store(out, span);
}

JK_KERNEL(aligned, ActivationParams, kBlock, activation<true>)
JK_KERNEL(unaligned, ActivationParams, kBlock, activation<false>)

}  // namespace jk
