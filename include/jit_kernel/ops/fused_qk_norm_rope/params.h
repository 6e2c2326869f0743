#pragma once

#include <jit_kernel/heads.h>

namespace jk {

// Between decode and prefill, an entry point with two heads in a group. It pays only if that gives a thread
// 32 bytes and no lane idles.
JK_HOST_DEVICE constexpr bool has_two_head_entry(int head_dim) { return head_dim == 8 * HeadLayout(head_dim).lanes; }
constexpr int kTwoHeadBlock = 256;

template <int kHeadDim>
struct FusedParams {
  PdlFlag pdl;
  QkParams qk;
  float attention_factor;
  // Each pair's frequency as a 64-bit fraction of a turn. Times the position it wraps around whole
  // turns, so the angle is exact at any position. It travels in the parameters: nothing to allocate,
  // nothing that a captured graph could outlive. It comes last, so one layout serves every head size.
  alignas(16) u64 frequencies[kHeadDim / 2];
};

}  // namespace jk
