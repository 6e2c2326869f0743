#pragma once

#include <jit_kernel/heads.h>

namespace jk {

struct MlaParams {
  static constexpr int kPairs = 4;         // per thread and head
  static constexpr int kValues = 8;        // in a chunk of the normed part
  static constexpr int kHeldChunks = 2;    // per thread
  static constexpr int kPrefillHeads = 4;  // per thread, once the GPU is full

  PdlFlag pdl;
  HeadGrid grid;  // a group is a warp; part 0 has heads of the query, and part 1 the latent
  IndexTensor positions;
  AngleTable table;
  HeadTensor query, latent;
  int pairs;
  int lane_shift;  // log2 of the threads that share a head
  int rank;
  float inverse_rank, eps;
  const char* weight;
  bool weight_f32;
  KvStore store;  // with one cache
};

}  // namespace jk
