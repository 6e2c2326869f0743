#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct RouteParams {
  static constexpr int kMaxExperts = 512;

  PdlFlag pdl;
  bool renormalises, shares_f32;
  int experts, slots;
  const char* logits;  // all three are dense, with a row for each token
  i64* chosen;
  char* shares;
};

struct CombineParams {
  static constexpr int kBlock = 128;

  PdlFlag pdl;
  bool shares_f32;
  int width, slots;
  const char *parts, *shares, *residual;  // dense
  char* out;
};

}  // namespace jk
