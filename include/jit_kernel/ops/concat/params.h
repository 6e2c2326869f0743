#pragma once

#include <jit_kernel/types.h>

namespace jk {

// Sizes are in units: the widest access that all rows are aligned to.
struct ConcatParams {
  static constexpr int kBlock = 128;
  static constexpr int kPrefillUnits = 3;  // per thread, once the GPU is full

  PdlFlag pdl;
  Divisor<u64> width;
  u64 left_width;
  RowMap<3> rows;  // output, left, right
};

}  // namespace jk
