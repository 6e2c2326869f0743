#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct DeltaRuleParams {
  static constexpr int kLanes = 4;  // that share a column of the state

  // [batch, tokens, heads, values], with strides in bytes.
  struct Heads {
    const char* base;
    i64 strides[4];
  };

  PdlFlag pdl;
  bool preloads;  // whether the state may be read before the PDL wait
  bool normalises, is_sigmoid;
  int tokens, group;  // heads of V for each head of K
  float eps;
  Heads q, k, v, decay, beta, gate;  // the gate is null for no norm of the result
  const char* gain;
  const float* state;  // dense, or null for zeros
  float* new_state;    // or null
  char* out;           // dense
};

}  // namespace jk
