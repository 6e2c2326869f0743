// Global loads and stores under a predicate. Written as `if`, these become branches that keep the
// compiler from issuing a thread's loads back to back.
#pragma once

#include <jit_kernel/device/ptx.cuh>

namespace jk {

// Fills `words` with kBytes, a power of two, if `wanted`. Less than a word is extended with zeros.
template <int kBytes>
__device__ __forceinline__ void load_if(bool wanted, const char* address, u32* words) {
  if constexpr (kBytes > 16) {
    load_if<kBytes / 2>(wanted, address, words);
    load_if<kBytes / 2>(wanted, address + kBytes / 2, words + kBytes / 8);
  } else {
    ptx::load_if<kBytes>(wanted, address, words);
  }
}

template <int kBytes>
__device__ __forceinline__ void store_if(bool wanted, char* address, const u32* words) {
  if constexpr (kBytes > 16) {
    store_if<kBytes / 2>(wanted, address, words);
    store_if<kBytes / 2>(wanted, address + kBytes / 2, words + kBytes / 8);
  } else {
    ptx::store_if<kBytes>(wanted, address, words);
  }
}

// The float at `address`, or `otherwise` if not `wanted`.
__device__ __forceinline__ float load_float_if(bool wanted, const char* address, float otherwise) {
  u32 word = __float_as_uint(otherwise);
  load_if<4>(wanted, address, &word);
  return __uint_as_float(word);
}

// A generic address for part of a __grid_constant__ parameter. Reading through it is an ordinary
// cached load, whereas the constant cache serves a warp's different addresses one after another.
template <class T>
__device__ __forceinline__ const T* as_memory(const T* parameter) {
  return ptx::opaque(parameter);
}

}  // namespace jk
