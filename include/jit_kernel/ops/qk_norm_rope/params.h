#pragma once

#include <jit_kernel/heads.h>

namespace jk {

enum class KvCache { none, same, fp8 };

using T = JIT_DTYPE;
constexpr bool kStores = KvCache::JIT_KV_CACHE != KvCache::none;
using Cache = Choose<KvCache::JIT_KV_CACHE == KvCache::fp8, e4m3, T>;
constexpr int kHeadDim = JIT_HEAD_DIM;
constexpr bool kInterleave = JIT_INTERLEAVE;

using Shape = HeadShape<kHeadDim>;
constexpr int kMaxAxes = 8;  // a lane each

struct QkRopeParams {
  QkParams qk;
  bool norm;
  u32 axes;
  AngleTable table;
  IndexTensor axis_map;  // per pair, by token_stride; null data for positions with one axis
  KvStore store;
};

}  // namespace jk
