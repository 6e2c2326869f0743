#pragma once

#include <jit_kernel/heads.h>

namespace jk {

using T = JIT_DTYPE;
constexpr int kHeadDim = JIT_HEAD_DIM;
constexpr bool kInterleave = JIT_INTERLEAVE;

using Shape = HeadShape<kHeadDim>;

// Between few heads and many, a form with two in a group. It pays only if that gives a thread 32 bytes and no lane
// idles.
constexpr bool kHasTwoHeads = kHeadDim == 8 * Shape::kLanes;
constexpr int kTwoHeadBlock = 256;

// Each pair's frequency as a 64-bit fraction of a turn. Times the position it wraps around whole
// turns, so the angle is exact at any position. It travels in the parameters: nothing to allocate,
// nothing that a captured graph could outlive.
struct alignas(16) Frequencies {
  u64 turns[kHeadDim / 2];
};

struct FusedParams {
  QkParams qk;
  float attention_factor;
  Frequencies frequencies;
};

}  // namespace jk
