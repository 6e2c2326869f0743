#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct MatvecParams {
  static constexpr int kWarps = 4;  // in a block

  struct Linear {
    const char* weight;
    i64 stride;        // in bytes, between its rows
    const char* bias;  // null for none
    int rows;
  };

  Release release;
  const char* input;
  char* out;
  int width, outputs;
  bool gated;    // whether the first layer gates the second; else their results follow each other
  int function;  // the gate's activation, a Function
  Linear layers[3];
};

}  // namespace jk
