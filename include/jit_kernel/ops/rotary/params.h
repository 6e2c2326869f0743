#pragma once

#include <jit_kernel/heads.h>

namespace jk {

using T = JIT_DTYPE;
constexpr bool kInterleave = JIT_INTERLEAVE;
constexpr int kPairs = 4;      // per thread
constexpr int kManyHeads = 2;  // per group, once the GPU is full

struct RotaryParams {
  HeadGrid grid;
  IndexTensor positions;  // null data: the table's row is the token's number
  AngleTable table;
  int pairs;
  HeadTensor in[2], out[2];
};

}  // namespace jk
