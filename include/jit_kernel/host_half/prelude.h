// Starts the host half of every CUDA file, as cuda_runtime.h does under nvcc. It is read with __CUDACC__ defined.
#pragma once
#pragma GCC system_header

// CUDA's headers refuse a C++ compiler that nvcc does not know, but nvcc reads none of this.
#define __NV_NO_HOST_COMPILER_CHECK 1

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <cmath>
#include <cstdlib>
#include <new>

// CUDA declares std's math functions again, in a way that only nvcc takes. Those declarations go here instead.
namespace jit_kernel_std {
using namespace std;
}
// clang-format off
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <builtin_types.h>
#define std jit_kernel_std
#define __MATH_FUNCTIONS_HPP__  // the definitions, which must see the real one
#include <crt/math_functions.h>
#undef __MATH_FUNCTIONS_HPP__
#undef std
#include <crt/math_functions.hpp>
#undef __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <cuda_runtime.h>
// clang-format on

#undef __noinline__  // CUDA 12 defines it, which breaks libstdc++'s attributes of that name

// A kernel whose template argument is a lambda goes to nvcc, so the answers decide nothing.
#define __nv_is_extended_device_lambda_closure_type(...) false
#define __nv_is_extended_host_device_lambda_closure_type(...) false
#define __nv_is_extended_device_lambda_with_preserved_return_type(...) false

extern "C" cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void* stream);

// The size of a kernel's parameter. A reference has none, so such a file goes to nvcc.
template <class T>
struct jit_kernel_size {
  static constexpr unsigned long value = sizeof(T);
};
template <class T>
struct jit_kernel_size<T&>;
template <class T>
struct jit_kernel_size<T&&>;

// A stub's first word is the address under which registry.cc has registered its kernel.
static inline void jit_kernel_launch(const volatile unsigned long* stub, void** arguments) {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  if (__cudaPopCallConfiguration(&grid, &block, &shared_bytes, &stream) != cudaSuccess) return;
  cudaLaunchKernel(reinterpret_cast<const void*>(stub[0]), grid, block, arguments, shared_bytes, stream);
}

// A precompiled header goes on from here. It is not rewritten, so its keywords must vanish by themselves.
#undef __location__
#define __location__(a)
