// Global loads and stores under a predicate. Written as `if`, these become branches that keep the
// compiler from issuing a thread's loads back to back.
#pragma once

#include <jit_kernel/types.h>

#define JK_IF(operand, instruction) "{ .reg .pred p; setp.ne.b32 p, " operand ", 0; @p " instruction "; }"

namespace jk {

// Fills `words` with kBytes, a power of two, if `wanted`. Less than a word is extended with zeros.
// Relaxed loads are cached like plain ones, but stay in order. Plain ones ptxas moves down to their
// first use to save registers, so that a thread waits for memory several times.
template <int kBytes>
__device__ __forceinline__ void load_if(bool wanted, const char* address, u32* words) {
  const u64 at = __cvta_generic_to_global(address);
  const int on = wanted;
  if constexpr (kBytes > 16) {
    load_if<kBytes / 2>(wanted, address, words);
    load_if<kBytes / 2>(wanted, address + kBytes / 2, words + kBytes / 8);
  } else if constexpr (kBytes == 16) {
    asm volatile(JK_IF("%5", "ld.relaxed.cta.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(at), "r"(on)
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(JK_IF("%3", "ld.relaxed.cta.global.v2.b32 {%0, %1}, [%2]")
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(at), "r"(on)
                 : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile(JK_IF("%2", "ld.relaxed.cta.global.b32 %0, [%1]") : "+r"(words[0]) : "l"(at), "r"(on) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile(JK_IF("%2", "ld.relaxed.cta.global.u16 %0, [%1]") : "+r"(words[0]) : "l"(at), "r"(on) : "memory");
  } else {
    asm volatile(JK_IF("%2", "ld.relaxed.cta.global.u8 %0, [%1]") : "+r"(words[0]) : "l"(at), "r"(on) : "memory");
  }
}

template <int kBytes>
__device__ __forceinline__ void store_if(bool wanted, char* address, const u32* words) {
  const u64 at = __cvta_generic_to_global(address);
  const int on = wanted;
  if constexpr (kBytes > 16) {
    store_if<kBytes / 2>(wanted, address, words);
    store_if<kBytes / 2>(wanted, address + kBytes / 2, words + kBytes / 8);
  } else if constexpr (kBytes == 16) {
    asm volatile(JK_IF("%1", "st.global.v4.b32 [%0], {%2, %3, %4, %5}")::"l"(at), "r"(on), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3])
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(JK_IF("%1", "st.global.v2.b32 [%0], {%2, %3}")::"l"(at), "r"(on), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile(JK_IF("%1", "st.global.b32 [%0], %2")::"l"(at), "r"(on), "r"(words[0]) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile(JK_IF("%1", "st.global.u16 [%0], %2")::"l"(at), "r"(on), "r"(words[0]) : "memory");
  } else {
    asm volatile(JK_IF("%1", "st.global.u8 [%0], %2")::"l"(at), "r"(on), "r"(words[0]) : "memory");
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
  asm("" : "+l"(parameter));
  return parameter;
}

}  // namespace jk

#undef JK_IF
