#pragma once

#include <jit_kernel/heads.h>

namespace jk {

struct QkRopeParams {
  PdlFlag pdl;
  QkParams qk;
  bool norm;
  u32 axes;
  AngleTable table;
  IndexTensor axis_map;  // per pair, by token_stride; null data for positions with one axis
  KvStore store;

  // The basic variants read none of these.
  HeadTensor out[2];
  int v_pairs;             // half of V's head size
  float inverse_width[2];  // of Q and K, for a norm across their heads
};

}  // namespace jk
