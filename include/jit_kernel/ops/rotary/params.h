#pragma once

#include <jit_kernel/heads.h>

namespace jk {

struct RotaryParams {
  static constexpr int kPairs = 4;         // per thread
  static constexpr int kPrefillHeads = 2;  // per group, once the GPU is full

  PdlFlag pdl;
  HeadGrid grid;
  IndexTensor positions;  // null data: the table's row is the token's number
  AngleTable table;
  int pairs;
  HeadTensor in[2], out[2];
};

}  // namespace jk
