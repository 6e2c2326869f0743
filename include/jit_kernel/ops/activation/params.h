#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct ActivationParams {
  static constexpr int kBlock = 256;

  i64 width;            // of the output
  Divisor<u64> chunks;  // in a row
  RowMap<2> rows;       // input, output
};

}  // namespace jk
