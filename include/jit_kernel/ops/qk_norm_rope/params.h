#pragma once

#include <jit_kernel/heads.h>

namespace jk {

struct QkRopeParams {
  QkParams qk;
  bool norm;
  u32 axes;
  AngleTable table;
  IndexTensor axis_map;  // per pair, by token_stride; null data for positions with one axis
  KvStore store;
};

}  // namespace jk
