// Entry points, and programmatic dependent launch (PDL).
#pragma once

#include <jit_kernel/device/ptx.cuh>

// Defines the entry point that a launcher's Entry{"name"} finds, as a call of a __device__ function on its
// parameters. The second macro caps its registers, to have more threads in flight. The call may stand
// behind `if constexpr`, to save the compile time of an entry point that a variant never launches.
#define JK_KERNEL(name, Params, max_threads, ...) JK_KERNEL_IN_REGISTERS(255, name, Params, max_threads, __VA_ARGS__)

#define JK_KERNEL_IN_REGISTERS(registers, name, Params, max_threads, ...)                               \
  extern "C" __global__ void __launch_bounds__(max_threads, ::jk::kBlocksPerSm<registers, max_threads>) \
      name(const __grid_constant__ Params p) {                                                          \
    __VA_ARGS__(p);                                                                                     \
  }

// The name of a built-in entry point, such as jk_rmsnorm_aligned, which tells a profiler's reader the op.
#define JK_NAME(suffix) JK_EXPAND_NAME(JIT_OP, suffix)
#define JK_EXPAND_NAME(op, suffix) JK_PASTE_NAME(op, suffix)
#define JK_PASTE_NAME(op, suffix) jk_##op##_##suffix

namespace jk {

// An SM has 65,536 registers. On Turing it holds at most 1,024 threads, so each of them has 64 in any case.
template <int kRegisters>
constexpr int kResidentThreads = ptx::kIsTuring && kRegisters < 64 ? 1024 : 65536 / kRegisters;

template <int kRegisters, int kThreads>
constexpr int kBlocksPerSm = kThreads > kResidentThreads<kRegisters> ? 1 : kResidentThreads<kRegisters> / kThreads;

// A `max_threads` that makes the cap exactly kRegisters, where a kernel's own would round it to a whole block.
template <int kRegisters>
constexpr int kThreadsPerSm = kResidentThreads<kRegisters> / 128 * 128;

// The PDL wait. Call this before touching any tensor: the kernel before this one may still be
// writing it. The next kernel may then be scheduled, and waits in its turn.
// With PDL off there is nothing to wait for. Testing that first keeps the test out of the time after the wait.
__device__ __forceinline__ void wait_for_inputs(PdlFlag pdl = {}) {
#if __CUDA_ARCH__ >= 900
  if (pdl.is_off) return;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
#endif
}

// The same, but the next kernel starts only when this one has ended.
__device__ __forceinline__ void wait_without_release() {
#if __CUDA_ARCH__ >= 900
  ptx::pdl_wait();
#endif
}

// Lets the next kernel start even before this one's wait. That is safe only inside a decode step, where each kernel
// reads ahead of its wait nothing that the step writes.
__device__ __forceinline__ void release_at_once(bool wanted) {
#if __CUDA_ARCH__ >= 900
  if (wanted) ptx::pdl_launch_dependents();
#endif
}

__device__ __forceinline__ u32 some_bits(const void* address) { return reinterpret_cast<u64>(address) >> 32; }
__device__ __forceinline__ u32 some_bits(float value) { return __float_as_uint(value); }
__device__ __forceinline__ u32 some_bits(int value) { return value; }

// Work before the PDL wait overlaps with the previous kernel, but ptxas sinks it below the wait unless something
// needs it. A never-taken branch makes ptxas compute these values first; no address has all its high bits set.
template <class... Values>
__device__ __forceinline__ void hoist_above_pdl_wait(const void* address, Values... values) {
#if __CUDA_ARCH__ >= 900
  ptx::exit_if_all_ones((some_bits(address) & ... & some_bits(values)));
#endif
}

}  // namespace jk
