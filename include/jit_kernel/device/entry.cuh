// The start of a kernel.
#pragma once

#include <jit_kernel/types.h>

// Defines the kernel that a launcher's Entry{"name"} finds, as a call of a __device__ function on its
// parameters. The second form caps its registers, to have more threads in flight. The call may stand
// behind `if constexpr`, to save the compile time of a kernel that a variant never launches.
#define JK_KERNEL(name, Params, max_threads, ...) JK_KERNEL_IN_REGISTERS(255, name, Params, max_threads, __VA_ARGS__)

#define JK_KERNEL_IN_REGISTERS(registers, name, Params, max_threads, ...)                               \
  extern "C" __global__ void __launch_bounds__(max_threads, ::jk::kBlocksPerSm<registers, max_threads>) \
      name(const __grid_constant__ Params p) {                                                          \
    __VA_ARGS__(p);                                                                                     \
  }

namespace jk {

template <int kRegisters, int kThreads>
constexpr int kBlocksPerSm = kRegisters * kThreads > 65536 ? 1 : 65536 / (kRegisters * kThreads);

// Programmatic dependent launch. Call this before touching any tensor: the kernel before this one may
// still be writing it. The next kernel may then be scheduled, and waits in its turn.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ u32 some_bits(const void* address) { return reinterpret_cast<u64>(address) >> 32; }
__device__ __forceinline__ u32 some_bits(float value) { return __float_as_uint(value); }
__device__ __forceinline__ u32 some_bits(int value) { return value; }

// Has these values computed by this point. Work before wait_for_inputs() is hidden behind the previous
// kernel, but ptxas moves it after the wait unless something needs it: here, an exit that no address can take.
template <class... Values>
__device__ __forceinline__ void compute_now(const void* address, Values... values) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %0, -1; @p exit; }" ::"r"((some_bits(address) & ... & some_bits(values))));
#endif
}

}  // namespace jk
