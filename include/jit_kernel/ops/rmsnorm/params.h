#pragma once

#include <jit_kernel/float8_scales.h>

namespace jk {

// The data-centre chips.
JK_HOST_DEVICE constexpr bool has_clusters(int arch) { return arch >= 90 && arch < 110; }

// Whether unaligned rows are read in stripes. Those coalesce, but a group of float8 values needs whole chunks.
JK_HOST_DEVICE constexpr bool stripes_unaligned_rows(bool quantizes, bool extended) { return !(quantizes && extended); }

// The basic variants have only the first kBasicTensors.
enum NormTensor { kInput, kOutput, kResidual, kFloat8Scales, kResidualOut, kGate, kScale, kShift, kNormOut };
constexpr int kBasicTensors = kResidualOut, kAllTensors = kNormOut + 1;

// The operands that hold floats where the input does not.
struct Float32Operands {
  bool weight, bias, residual, gate, scale, shift;

  JK_HOST_DEVICE bool any() const { return weight || bias || residual || gate || scale || shift; }
};

template <int kTensors>
struct NormParams {
  PdlFlag pdl;
  const char* weight;
  const char* scale;  // of the float8 output; null to compute scales
  int width;
  int chunks;
  int threads;  // of an aligned row
  float inverse_width, eps, weight_offset;
  Float32Operands f32;
  u16 rows_ahead;  // for prefill to fetch
  RowMap<kTensors> rows;

  // The basic variants read none of these.
  const char* bias;
  ScaleLayout scales;
  int group_shift;  // log2 of the chunks that share a scale; 0 if the whole row does
  bool sigmoid;     // is the gate's activation, not SiLU
};

}  // namespace jk
