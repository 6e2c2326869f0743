// Single instructions. The approximate ones are within about two units in the last place.
#pragma once

namespace jk {

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// a * b + c, or just c. Multiplying by zero instead would turn an infinite `a` into NaN.
__device__ __forceinline__ float fma_if(bool wanted, float a, float b, float c) {
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(c)
      : "f"(a), "f"(b), "r"(int(wanted)));
  return c;
}

}  // namespace jk
