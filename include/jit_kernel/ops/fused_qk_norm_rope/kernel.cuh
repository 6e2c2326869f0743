// QK norm and RoPE, with the angles computed from the position.
#include <jit_kernel/device/qk.cuh>

#include "params.h"

namespace jk {

// JIT_YARN changes only the frequencies, which the launcher computes.
using T = JIT_DTYPE;
constexpr int kHeadDim = JIT_HEAD_DIM;
constexpr bool kInterleave = JIT_INTERLEAVE;
constexpr HeadLayout kLayout(kHeadDim);
using Params = FusedParams<kHeadDim>;

template <int kHeads, bool kAligned>
__device__ __forceinline__ void fused_qk_norm_rope(const Params& p) {
  using Thread = QkThread<T, kHeadDim, kInterleave, kHeads, kAligned>;
  constexpr int P = Thread::P;
  struct alignas(16) Share {
    u64 turns[P];
  };
  if constexpr (Thread::kDecode) prefetch_index(p.qk.positions);
  if (!has_group<Thread::kDecode>(p.qk.grid)) return;
  // Not a tensor, so it is fetched while the kernel before this one still runs.
  const Share share =
      as_memory(reinterpret_cast<const Share*>(&p.frequencies))[min(threadIdx.x, kHeadDim / 2u / P - 1)];
  Thread thread(p.qk);

  wait_for_inputs(p.pdl);
  Index position;
  position.load(thread.position_address, p.qk.positions.wide);
  thread.load();
  Rotation<P> rotation;
#pragma unroll
  for (int i = 0; i < P; ++i) {
    // In [-pi, pi), where the hardware's sine is accurate.
    const float angle = int(u64(position.value()) * share.turns[i] >> 32) * (6.283185307179586f / 4294967296.0f);
    rotation.set(i, __cosf(angle) * p.attention_factor, __sinf(angle) * p.attention_factor);
  }
  thread.finish(rotation, true, [](int, const PairValues<P>&) {});
}

JK_KERNEL(JK_NAME(decode), Params, kHeadBlock, fused_qk_norm_rope<1, true>)
JK_KERNEL_IN_REGISTERS(kLayout.registers, JK_NAME(two_heads), Params, kTwoHeadBlock,
                       if constexpr (has_two_head_entry(kHeadDim)) fused_qk_norm_rope<2, true>)
JK_KERNEL_IN_REGISTERS(kLayout.registers, JK_NAME(prefill), Params, kHeadBlock,
                       fused_qk_norm_rope<kLayout.prefill_heads, true>)
JK_KERNEL(JK_NAME(unaligned), Params, kHeadBlock, fused_qk_norm_rope<1, false>)

}  // namespace jk
