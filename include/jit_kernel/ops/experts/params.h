#pragma once

#include <jit_kernel/types.h>

namespace jk {

// A pair is one slot of one token. Strides are in bytes.
struct TransposedParams {
  static constexpr int kBlock = 512, kColumns = 64;

  PdlFlag pdl;
  int pairs, slots, rows, columns;
  const i64* experts;  // one for each pair
  const char* weight;
  i64 expert_stride, row_stride;
  const char* input;
  i64 input_strides[2];  // by token and by slot
  char* out;
  i64 out_strides[2];
};

}  // namespace jk
