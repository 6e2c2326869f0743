#pragma once

#include <jit_kernel/types.h>

namespace jk {

enum class Function { silu, gelu, gelu_tanh, gelu_quick };

using T = JIT_DTYPE;
constexpr Function kFunction = Function::JIT_FUNCTION;
constexpr bool kGated = kFunction != Function::gelu_quick;
constexpr bool kHasUnaligned = sizeof(T) < 4;  // wider values always suit 4-byte accesses
constexpr int kBlock = 256;

struct ActivationParams {
  i64 width;            // of the output
  Divisor<u64> chunks;  // in a row
  RowMap<2> rows;       // input, output
};

}  // namespace jk
