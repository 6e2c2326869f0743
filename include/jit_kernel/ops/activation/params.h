#pragma once

#include <jit_kernel/types.h>

namespace jk {

constexpr int kActivationBlock = 256, kActivationDecodeBlock = 512;

template <int kTensors>
struct ActivationParams {
  PdlFlag pdl;
  i64 width;              // of the output
  Divisor<u64> chunks;    // in a row
  RowMap<kTensors> rows;  // input, output, and `up` if that is not the input's second half
};

}  // namespace jk
