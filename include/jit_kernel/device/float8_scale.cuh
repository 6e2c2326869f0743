// The scale of a group of float8 values.
#pragma once

#include <jit_kernel/float8_scales.h>
#include <jit_kernel/device/memory.cuh>

namespace jk {

constexpr float kLargestE4m3 = 448.0f;
constexpr float kSmallestScale = 1e-12f;

// Turns each thread's peaks into those of its group: a run of `lanes` threads, which hold N values each. A lane that
// has no partner at some distance reads itself, which is quicker than a branch.
template <int N, int kCount>
__device__ __forceinline__ void share_peaks(float (&peaks)[kCount], u32 lanes) {
#pragma unroll
  for (int distance = ScaleLayout::kLargestGroup / N / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& peak : peaks) peak = ptx::max_or_nan(peak, __shfl_xor_sync(~0u, peak, distance & (lanes - 1)));
  }
}

// For values up to `peak`, as `layout` can store it. NaN if `peak` is not finite.
__device__ __forceinline__ float scale_for(float peak, const ScaleLayout& layout) {
  const float scale = ptx::max_or_nan(peak * (1 / kLargestE4m3), kSmallestScale);
  const u32 next_power_of_two = (__float_as_uint(scale) + 0x7fffff) & 0x7f800000;
  return (layout.ue8m0 ? __uint_as_float(next_power_of_two) : scale) + (peak - peak);
}

__device__ __forceinline__ void store_scale(bool wanted, char* row, u32 group, float scale, const ScaleLayout& layout) {
  const u32 bits = __float_as_uint(scale);
  if (!layout.ue8m0) return store_if<4>(wanted, row + group * layout.stride, &bits);
  char* const byte = row + group / 4 * layout.stride + group % 4;
  const u32 exponent = bits >> 23 & 0xff, zero = 0;
  store_if<1>(wanted, byte, &exponent);
#pragma unroll
  for (int i = 1; i < 4; ++i) store_if<1>(wanted && group + 1 == layout.groups && group % 4 + i < 4, byte + i, &zero);
}

}  // namespace jk
