// Conversions between float and the storage types, packed in 32-bit words. All round to nearest even.
#pragma once

#include <jit_kernel/device/ptx.cuh>

namespace jk {

// Element `i` of a word that holds one float or two 16-bit values.
template <class T>
__device__ __forceinline__ float unpack(u32 word, int i) {
  if constexpr (kSame<T, bf16>) {
    return __uint_as_float(i ? word & 0xffff0000u : word << 16);
  } else if constexpr (kSame<T, f16>) {
    return ptx::from_f16(i ? word >> 16 : word);
  } else {
    static_assert(kSame<T, float>);
    return __uint_as_float(word);
  }
}

// Saturating, for GPUs before sm_89, which have no instruction for it.
__device__ __forceinline__ u32 e4m3_in_software(float value) {
  const float size = fminf(fabsf(value), 448.0f);
  const u32 bits = __float_as_uint(size);
  // Floats near 2^14 are 2^-9 apart, like the subnormals, so the addition does the rounding.
  const u32 subnormal = __float_as_uint(size + 16384.0f) - __float_as_uint(16384.0f);
  const u32 normal = (bits + 0x7ffff + (bits >> 20 & 1) - (120u << 23)) >> 20;
  return value != value ? 0x7f : (size < 0.015625f ? subnormal : normal) | (__float_as_uint(value) >> 24 & 0x80);
}

// Two values side by side in the low bits of a word.
template <class T>
__device__ __forceinline__ u32 pack_pair(float low, float high) {
#if __CUDA_ARCH__ < 890
  if constexpr (kSame<T, e4m3>) {
    return e4m3_in_software(low) | e4m3_in_software(high) << 8;
  } else
#endif
    return ptx::round_pair<T>(low, high);
}

// A word's worth of values.
template <class T>
__device__ __forceinline__ u32 pack(const float* values) {
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(values[0]);
  } else if constexpr (sizeof(T) == 2) {
    return pack_pair<T>(values[0], values[1]);
  } else {
    return pack_pair<T>(values[0], values[1]) | pack_pair<T>(values[2], values[3]) << 16;
  }
}

// One value of a 16-bit type.
template <class T>
__device__ __forceinline__ float load_one_if(bool wanted, const char* address) {
  u32 word = 0;
  ptx::load_if<2>(wanted, address, &word);
  return unpack<T>(word, 0);
}

template <class T>
__device__ __forceinline__ void store_one_if(bool wanted, char* address, float value) {
  const u32 word = pack_pair<T>(value, 0);
  ptx::store_if<2>(wanted, address, &word);
}

// Sorts as the floats do, with a positive NaN last.
__device__ __forceinline__ u32 ordered_bits(float value) {
  const u32 bits = __float_as_uint(value);
  return bits ^ (int(bits) >> 31 | 0x80000000u);
}

__device__ __forceinline__ float from_ordered_bits(u32 key) {
  return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000u));
}

}  // namespace jk
