// All inline PTX, one instruction or fixed sequence per function.
#pragma once

#include <jit_kernel/types.h>

#define JK_IF(operand, instruction) "{ .reg .pred p; setp.ne.b32 p, " operand ", 0; @p " instruction "; }"

namespace jk::ptx {

// The approximate instructions are within about two units in the last place.
__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Also of a subnormal, as the mean square of tiny values is.
__device__ __forceinline__ float rsqrt(float x) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// NaN if either is NaN, where fmaxf would return the other.
__device__ __forceinline__ float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

// Over all lanes of a warp.
__device__ __forceinline__ u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int distance = kWarp / 2; distance; distance /= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
#endif
}

__device__ __forceinline__ u32 warp_min(u32 value) { return ~warp_max(~value); }

__device__ __forceinline__ u32 warp_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, value);
#else
  for (int distance = kWarp / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
#endif
}

// a * b + c, or just c. Multiplying by zero instead would turn an infinite `a` into NaN.
__device__ __forceinline__ float fma_if(bool wanted, float a, float b, float c) {
  asm(JK_IF("%3", "fma.rn.f32 %0, %1, %2, %0") : "+f"(c) : "f"(a), "f"(b), "r"(int(wanted)));
  return c;
}

__device__ __forceinline__ float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Turing has no instruction for bfloat16, and none that rounds two values.
#if __CUDA_ARCH__ >= 800
constexpr bool kIsTuring = false;
#else
constexpr bool kIsTuring = true;
#endif

__device__ __forceinline__ float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(u32 pair) { return __uint_as_float(pair >> 16 << 16); }

// Rounds to nearest even, and leaves the result in the high half of the word.
__device__ __forceinline__ u32 bf16_in_software(float value) {
  const u32 word = __float_as_uint(value), is_odd = word >> 16 & 1;
  return value == value ? word + 0x7fff + is_odd : 0x7fff0000;
}

// Two values, rounded to nearest even, side by side in the low bits of a word. e4m3 saturates, and needs sm_89.
template <class T>
__device__ __forceinline__ u32 round_pair(float low, float high) {
  u32 word;
  if constexpr (kSame<T, bf16> && kIsTuring) {
    word = __byte_perm(bf16_in_software(low), bf16_in_software(high), 0x7632);
  } else if constexpr (kSame<T, f16> && kIsTuring) {
    asm("{ .reg .b16 x, y; cvt.rn.f16.f32 x, %1; cvt.rn.f16.f32 y, %2; mov.b32 %0, {x, y}; }"
        : "=r"(word)
        : "f"(low), "f"(high));
  } else if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    static_assert(kSame<T, e4m3>);
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    word = pair;
  }
  return word;
}

// A predicated global load of up to 16 bytes. Less than a word is extended with zeros.
// Relaxed loads are cached like plain ones, but stay in order. ptxas moves plain ones down to their
// first use to save registers, so that a thread waits for memory several times.
template <int kBytes>
__device__ __forceinline__ void load_if(bool wanted, const char* address, u32* words) {
  const u64 at = __cvta_generic_to_global(address);
  const int on = wanted;
  if constexpr (kBytes == 16) {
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

// For data that is read once: it passes L1 by. Gives zeros if not `wanted`.
template <int kWords>
__device__ __forceinline__ void stream_if(bool wanted, const char* address, u32 (&words)[kWords]) {
  const u64 at = __cvta_generic_to_global(address);
  const int on = wanted;
  words[0] = words[1] = 0;
  if constexpr (kWords == 4) {
    words[2] = words[3] = 0;
    asm volatile(JK_IF("%5", "ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(at), "r"(on));
  } else {
    static_assert(kWords == 2);
    asm volatile(JK_IF("%3", "ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2]")
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(at), "r"(on));
  }
}

// The same for weights, which also leave L2 first. So a step's small tensors, and its code, are still there in the
// next.
__device__ __forceinline__ void stream_weights_if(bool wanted, const char* address, u32 (&words)[4]) {
#if __CUDA_ARCH__ >= 800
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile(JK_IF("%5", "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %6")
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(__cvta_generic_to_global(address)), "r"(int(wanted)), "l"(policy));
#else
  stream_if(wanted, address, words);
#endif
}

// a * b + c on two 16-bit values at once.
template <class T>
__device__ __forceinline__ u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (kSame<T, bf16> && kIsTuring) {
    c = round_pair<T>(fmaf(low_bf16(a), low_bf16(b), low_bf16(c)), fmaf(high_bf16(a), high_bf16(b), high_bf16(c)));
  } else if constexpr (kSame<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  }
  return c;
}

// Half of `mma` below, for 8 values of k, as Turing can do it.
template <class T>
__device__ __forceinline__ void half_mma(float (&sums)[4], u32 upper, u32 lower, u32 b) {
  if constexpr (kSame<T, f16>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper), "r"(lower), "r"(b));
  } else {  // the four lanes of a group hold a row or a column between them
#pragma unroll 1
    for (int member = 0; member < 4; ++member) {
      const u32 rows[] = {__shfl_sync(~0u, upper, member, 4), __shfl_sync(~0u, lower, member, 4)};
      const int holder = threadIdx.x % 4 * 8 + member;
      const u32 columns[] = {__shfl_sync(~0u, b, holder), __shfl_sync(~0u, b, holder + 4)};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i] +=
            low_bf16(rows[i / 2]) * low_bf16(columns[i % 2]) + high_bf16(rows[i / 2]) * high_bf16(columns[i % 2]);
    }
  }
}

// A warp adds a 16 x 16 matrix times a 16 x 8 one to `sums`. With g = lane / 4 and t = lane % 4, a lane holds:
// of the first, rows g (a0, a2) and g + 8 (a1, a3); of the second, column g; of the sums, columns 2t and 2t + 1 of rows
// g and g + 8. a0, a1 and b0 are at k = 2t and 2t + 1, and the others 8 further on.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define JK_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (kIsTuring) {
    half_mma<T>(sums, a0, a1, b0);
    half_mma<T>(sums, a2, a3, b1);
  } else if constexpr (kSame<T, bf16>) {
    JK_MMA("bf16");
  } else {
    JK_MMA("f16");
  }
#undef JK_MMA
}

template <int kBytes>
__device__ __forceinline__ void store_if(bool wanted, char* address, const u32* words) {
  const u64 at = __cvta_generic_to_global(address);
  const int on = wanted;
  if constexpr (kBytes == 16) {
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

__device__ __forceinline__ void prefetch_l2_if(bool wanted, const char* address) {
  asm volatile(JK_IF("%1", "prefetch.global.L2 [%0]")::"l"(__cvta_generic_to_global(address)), "r"(int(wanted)));
}

// The same value, but the compiler no longer knows where it came from.
template <class T>
__device__ __forceinline__ const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

__device__ __forceinline__ int opaque(u32 value) {
  int copy;
  asm volatile("mov.b32 %0, %1;" : "=r"(copy) : "r"(value));
  return copy;
}

__device__ __forceinline__ void exit_if_all_ones(u32 bits) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %0, -1; @p exit; }" ::"r"(bits));
}

// The rest needs sm_90. Addresses that are ints lie in shared memory.

__device__ __forceinline__ void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ __forceinline__ void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The place in another block of the cluster that corresponds to `address` in this one.
__device__ __forceinline__ int address_in_block(int address, u32 block) {
  int mapped;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(block));
  return mapped;
}

// For one arrival, and visible to the cluster.
__device__ __forceinline__ void init_mbarrier(int barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(barrier) : "memory");
}

// Thread 0 arrives, and says how many bytes the barrier is to wait for.
__device__ __forceinline__ void expect_bytes(int barrier, u32 bytes) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %0, 0; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %2; }" ::"r"(
          threadIdx.x),
      "r"(barrier), "r"(bytes)
      : "memory");
}

// Stores `word` in another block, unless `address` is -1, then waits on this block's own barrier.
__device__ __forceinline__ void send_and_wait(int address, u32 word, int their_barrier, int own_barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, -1;"
      "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
      "wait: mbarrier.try_wait.parity.shared::cta.b64 p, [%3], 0; @!p bra wait; }" ::"r"(address),
      "r"(word), "r"(their_barrier), "r"(own_barrier)
      : "memory");
}

}  // namespace jk::ptx

#undef JK_IF
