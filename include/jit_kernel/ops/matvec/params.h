#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct MatvecParams {
  static constexpr int kWarps = 4;  // in a block

  struct Linear {
    const char* weight;
    i64 stride;        // in bytes, between its rows
    const char* bias;  // null for none
  };

  const char* input;
  char* out;
  int width, rows;
  Linear first, up;  // `up` has no weight unless it is gated by the first
  int function;      // that gate's activation, a Function
};

}  // namespace jk
