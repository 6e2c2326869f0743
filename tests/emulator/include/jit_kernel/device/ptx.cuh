// The CPU twin of the product's header of this name.
#pragma once

#include <jit_kernel/types.h>

namespace jk::ptx {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
inline float exp2(float x) { return flushed(__builtin_exp2f(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float rsqrt(float x) { return 1 / __builtin_sqrt(double(x)); }
inline float max_or_nan(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
inline float fma_if(bool wanted, float a, float b, float c) { return wanted ? fmaf(a, b, c) : c; }

inline float from_f16(u16 bits) {
  const u32 size = bits & 0x7fff;
  const float value =
      size >= 0x7c00 ? __uint_as_float(size << 13 | 0x7f800000) : __uint_as_float(size << 13) * 0x1p112f;
  return bits & 0x8000 ? -value : value;
}

template <class T>
[[gnu::noinline]] u32 rounded(float value) {
  const u32 bits = __float_as_uint(value), size = bits & 0x7fffffff;
  if (value != value) return 0x7fff;
  if constexpr (kSame<T, bf16>) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const u32 normal = (size + 0xfff + (size >> 13 & 1) - (112u << 23)) >> 13;
  const u32 half = fabsf(value) < 0x1p-14f ? u32(__builtin_rintf(fabsf(value) * 0x1p24f)) : min(normal, 0x7c00u);
  return half | (bits >> 16 & 0x8000);
}

template <class T>
u32 round_pair(float low, float high) {
  static_assert(sizeof(T) == 2, "the emulated GPU rounds to float8 in software");
  return rounded<T>(low) | rounded<T>(high) << 16;
}

inline bool is_aligned(const char* address, int bytes) {
  if (reinterpret_cast<u64>(address) % bytes) machine->fault(kMisalignedAddress);
  return reinterpret_cast<u64>(address) % bytes == 0;
}

template <int kBytes>
[[gnu::noinline]] void load_if(bool wanted, const char* address, u32* words) {
  if (!wanted || !is_aligned(address, kBytes)) return;
  words[0] = 0;
  __builtin_memcpy(words, address, kBytes);
}

template <int kBytes>
[[gnu::noinline]] void store_if(bool wanted, char* address, const u32* words) {
  if (wanted && is_aligned(address, kBytes)) __builtin_memcpy(address, words, kBytes);
}

inline void prefetch_l2_if(bool, const char*) {}

template <class T>
const T* opaque(const T* pointer) {
  return pointer;
}
inline int opaque(u32 value) { return value; }

// The emulated driver launches no clusters, so nothing may reach these.
inline int unsupported(...) { return machine->fault(kIllegalInstruction), 0; }
inline constexpr auto cluster_arrive = unsupported, cluster_wait = unsupported, address_in_block = unsupported;
inline constexpr auto init_mbarrier = unsupported, expect_bytes = unsupported, send_and_wait = unsupported;

}  // namespace jk::ptx
