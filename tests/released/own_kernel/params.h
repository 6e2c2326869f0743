// Shared by the device code and the launcher.
#pragma once

#include <jit_kernel/types.h>

using T = JIT_DTYPE;
constexpr int kBlock = 256;

struct SoftcapParams {
  const char* input;
  char* out;
  jk::i64 count;
  float cap;
};
