// CUDA's keywords and intrinsics for a C++ compiler, as far as our kernels use them.
#pragma once

#include "machine.h"

#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __shared__ static  // blocks run one after another

static Machine* machine;
#define threadIdx (machine->thread)
#define blockIdx (machine->block)
#define blockDim (machine->block_size)
#define gridDim (machine->grid_size)

#define erfcf __builtin_erfcf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define tanhf __builtin_tanhf
#define __cosf __builtin_cosf
#define __sinf __builtin_sinf
#define __float_as_uint(x) __builtin_bit_cast(unsigned, float(x))
#define __uint_as_float(x) __builtin_bit_cast(float, unsigned(x))

struct alignas(16) float4 {
  float x, y, z, w;
};

template <class A, class B>
auto min(A a, B b) {
  return a < b ? a : b;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)(a)*b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)(a)*b >> 64;
}

// Shared memory is this module's static storage, and its 32-bit addresses count from well below that.
inline char* shared_base() { return reinterpret_cast<char*>(reinterpret_cast<unsigned long>(&machine) - (1 << 30)); }
inline unsigned long __cvta_generic_to_shared(const void* at) { return static_cast<const char*>(at) - shared_base(); }
inline void* __cvta_shared_to_generic(unsigned long at) { return shared_base() + at; }

inline int lane_id() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }
inline void __syncthreads() { machine->barrier(); }
inline void __syncwarp() { machine->shuffle(0, lane_id()); }

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  return __builtin_bit_cast(
      T, machine->shuffle(__builtin_bit_cast(unsigned, value), lane_id() / width * width + (lane & (width - 1))));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, lane_id() ^ distance);
}

template <class... Params>
void call_with(void (*function)(Params...), void** arguments) {
  struct InOrder {  // braces fix the order of evaluation
    InOrder(void (*function)(Params...), const Params&... values) { function(values...); }
  };
  InOrder{function, *static_cast<Params*>(*arguments++)...};
}

#define EMULATE(name, max_threads, ...)                                                 \
  extern "C" const EmulatedEntry emulated_##name{[](Machine* given, void** arguments) { \
                                                   machine = given;                     \
                                                   call_with(&__VA_ARGS__, arguments);  \
                                                 },                                     \
                                                 max_threads};
