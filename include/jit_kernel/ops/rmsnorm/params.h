#pragma once

#include <jit_kernel/types.h>

namespace jk {

enum class RowSize { small, medium, large };

using T = JIT_DTYPE;
constexpr bool kAdd = JIT_ADD;
constexpr bool kQuant = JIT_QUANT;
using Out = Choose<kQuant, e4m3, T>;
constexpr RowSize kRowSize = RowSize::JIT_ROW_SIZE;

// Small and medium rows fit into a block's registers.
constexpr int kChunks = kRowSize == RowSize::medium || (kQuant && !kAdd) ? 4 : 2;  // per thread at a time
constexpr int kMaxThreads = kRowSize == RowSize::small ? 512 / kChunks : 512;

// With few rows, one SM's link to L2 is the limit. A row of more than this many threads then goes to several SMs.
constexpr int kMostUnspread = 128;
constexpr bool kHasClusters = JIT_KERNEL_ARCH >= 90 && JIT_KERNEL_ARCH < 110;  // the data-centre chips

enum NormTensor { kInput, kOutput, kResidual, kRowScale };

struct NormParams {
  const char* weight;
  const char* scale;  // of the float8 output; null to compute one per row
  int width;
  int chunks;
  int threads;  // of a row
  float inverse_width, eps, weight_offset;
  bool weight_f32;
  RowMap<4> rows;
};

}  // namespace jk
