// Activation functions, accurate enough for values of type T.
#pragma once

#include <jit_kernel/device/ptx.cuh>

namespace jk {

enum class Function { silu, gelu, gelu_tanh, gelu_quick };

constexpr float kLog2E = 1.4426950408889634f;

// 1 / (1 + 2^x)
__device__ __forceinline__ float falling_sigmoid(float x) { return ptx::reciprocal(1.0f + ptx::exp2(x)); }

template <class T>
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

template <Function kFunction, class T>
__device__ __forceinline__ float activate(float x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
  constexpr float kTanh = -2 * 0.7978845608028654f * kLog2E;
  if constexpr (kFunction == Function::gelu_tanh) return x * falling_sigmoid(x * fmaf(x * x, 0.044715f * kTanh, kTanh));
  if constexpr (kFunction == Function::gelu) return x * normal_cdf<T>(x);
  return x * falling_sigmoid(x * (kFunction == Function::silu ? -kLog2E : -1.702f * kLog2E));
}

}  // namespace jk
