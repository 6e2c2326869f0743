#pragma once

#include <jit_kernel/types.h>

namespace jk {

// In decode, one SM's link to L2 is the limit. A row of more than this many threads then goes to a cluster of SMs.
constexpr int kMaxThreadsWithoutCluster = 128;

// The data-centre chips.
JK_HOST_DEVICE constexpr bool has_clusters(int arch) { return arch >= 90 && arch < 110; }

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
