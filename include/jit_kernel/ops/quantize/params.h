#pragma once

#include <jit_kernel/float8_scales.h>

namespace jk {

struct QuantizeParams {
  static constexpr int kBlock = 256, kDecodeBlock = 128;
  static constexpr int kRowBlock = 512;      // at most, where a block has one row
  static constexpr int kValues = 8;          // in a chunk
  static constexpr int kPrefillValues = 16;  // with fewer, a thread's fixed costs would be the limit
  static constexpr int kTinyValues = 4;      // where the threads are so few that one's latency is the whole time

  PdlFlag pdl;
  const char* scale;    // null to compute scales
  int width;            // of the output
  int group_shift;      // log2 of the chunks in a group
  Divisor<u64> chunks;  // in a row
  ScaleLayout scales;
  RowMap<3> rows;  // input, output, scales
};

}  // namespace jk
