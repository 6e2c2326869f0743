#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct ProductParams {
  static constexpr int kMaxTokens = 16;

  struct Layer {
    const char* weight;
    i64 stride;        // in bytes, between its rows
    const char* bias;  // null for none
    char* out;         // dense
    int rows, first_block;
    bool out_f32;
  };

  PdlFlag pdl;
  bool preloads;      // whether the weights may be read before the PDL wait
  bool releases_now;  // see release_at_once
  bool gated;         // whether the first layer gates the second, into the first one's `out`
  bool gates_given;   // whether it gates `given` instead
  bool adds_one;      // to the gain
  bool input_by_slot;
  int function;  // the gate's activation, a Function
  int tokens, width;
  float eps;
  const char* input;
  i64 input_stride;
  const char* gain;   // of an RMSNorm of the input, or null
  const char* given;  // like `out`, to which it is added unless it is gated; or null
  // With experts, each token has `slots` of them. The output has a row for each slot, and with `input_by_slot` so
  // has the input. blockIdx.y counts the slots of all tokens.
  const i64* experts;
  i64 expert_stride;
  int slots;
  Layer layers[4];
};

}  // namespace jk
