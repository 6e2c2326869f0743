// QK norm, RoPE from a table, and the KV store.
#include <jit_kernel/device/kv_store.cuh>
#include <jit_kernel/device/qk.cuh>

#include "params.h"

namespace jk {

enum class KvCache { none, same, fp8 };
enum class Stages { basic, extended, across_heads };

using T = JIT_DTYPE;
constexpr bool kStores = KvCache::JIT_KV_CACHE != KvCache::none;
using Cache = Choose<KvCache::JIT_KV_CACHE == KvCache::fp8, e4m3, T>;
constexpr int kHeadDim = JIT_HEAD_DIM;
constexpr bool kInterleave = JIT_INTERLEAVE;
constexpr HeadLayout kLayout(kHeadDim);
constexpr int P = kLayout.pairs;
constexpr int kLanes = kLayout.lanes;
constexpr bool kExtended = Stages::JIT_STAGES != Stages::basic;  // with outputs, a narrower V, or no positions
constexpr bool kAcross = Stages::JIT_STAGES == Stages::across_heads;

__device__ __forceinline__ bool has_positions(const QkRopeParams& p) { return !kExtended || p.qk.positions.data; }

// Each pair takes its position from the axis that the map names, or from the only one if there is no
// map. Lane n loads the position on axis n, so that the map and the positions are fetched together.
class AxisLookup {
 public:
  __device__ __forceinline__ void load(const QkRopeParams& p, const char* positions, const PairRun& run) {
    position_.load(positions + threadIdx.x * p.qk.positions.axis_stride, p.qk.positions.wide,
                   threadIdx.x < p.axes && has_positions(p));
#pragma unroll
    for (int i = 0; i < P; ++i) {
      const char* const at = p.axis_map.data + u32(run.first + i) * p.axis_map.token_stride;
      axis_[i].load(at, p.axis_map.wide, p.axis_map.data && run.turns(i));
    }
  }

  // An axis that does not exist, like a position outside the table, gives NaN.
  __device__ __forceinline__ Rotation<P> angles(const QkRopeParams& p, const PairRun& run, u32 token) const {
    const AngleTable& table = p.table;
    const i64 position = has_positions(p) ? position_.value() : token;
    const int own_row = u64(position) < u64(table.rows) ? position : -1;
    u32 cos[P][2] = {}, sin[P][2] = {};
    bool found[P];
#pragma unroll
    for (int i = 0; i < P; ++i) {
      const int row = __shfl_sync(~0u, own_row, axis_[i].value(), kLanes);
      found[i] = run.turns(i) && u64(axis_[i].value()) < p.axes && row >= 0;
      const i64 offset = u32(row) * table.cos_stride + (run.first + i) * value_size<T>(table.f32);
      load_if<4>(found[i] && table.f32, table.cos + offset, cos[i]);
      load_if<4>(found[i] && table.f32, table.sin + offset, sin[i]);
      load_if<2>(found[i] && !table.f32, table.cos + offset, cos[i] + 1);
      load_if<2>(found[i] && !table.f32, table.sin + offset, sin[i] + 1);
    }
    Rotation<P> rotation;
#pragma unroll
    for (int i = 0; i < P; ++i)
      rotation.set(i, found[i] ? value(cos[i], table.f32) : not_a_number(), value(sin[i], table.f32));
    return rotation;
  }

 private:
  static __device__ __forceinline__ float value(const u32* words, bool f32) {
    return f32 ? __uint_as_float(words[0]) : unpack<T>(words[1], 0);
  }

  Index position_, axis_[P];
};

template <int kHeads, bool kAligned, bool kByAxis>
__device__ __forceinline__ void qk_norm_rope(const QkRopeParams& p) {
  using Thread = QkThread<T, kHeadDim, kInterleave, kHeads, kAligned, kAcross>;
  if constexpr (Thread::kDecode) {
    prefetch_index(p.qk.positions);
    for (int part = 0; part < 2; ++part) {
      const char* const weight = p.qk.norm.weight[part];
      ptx::prefetch_l2_if(weight && group_number() == 0 && blockIdx.y == 0,
                          weight + threadIdx.x * (kHeadDim * sizeof(T) / kLanes));
    }
    if constexpr (kStores) prefetch_index(p.store.slots);
  }
  if (!has_group<Thread::kDecode>(p.qk.grid)) return;
  Thread thread(p.qk, kExtended && kStores ? p.v_pairs : kHeadDim / 2);
  if constexpr (kExtended) thread.write_to(p.out[thread.group.part % 2]);
  const RowReduction<Sum, kMaxPartBlock / kWarp, true> sum(kAcross);
  const TableColumns<T, P, kAligned> columns(p.table, thread.run);
  CacheWriter<Cache, P, kInterleave, kHeads, kAligned, kStores> cache(p.store, thread.group, thread.heads);

  wait_for_inputs(p.pdl);
  Index position;
  AxisLookup by_axis;
  if constexpr (kByAxis) {
    by_axis.load(p, thread.position_address, thread.run);
  } else {
    position.load(thread.position_address, p.qk.positions.wide, has_positions(p));
  }
  thread.load();
  RowAhead<kHeads> ahead;
  if constexpr (kHeads > 1 && kAligned)
    ahead.load(p.qk.grid, thread.group, p.qk.positions, thread.position_address, kByAxis ? p.axes : has_positions(p));
  if constexpr (kStores) {
    cache.load();
    if (thread.group.part == 2) {
#pragma unroll
      for (int h = 0; h < kHeads; ++h) cache.keep(h, thread.loaded[h]);
      return cache.store(thread.run);
    }
  }
  const u32 token = thread.group.token;
  const Rotation<P> rotation =
      kByAxis ? by_axis.angles(p, thread.run, token) : columns.at(has_positions(p) ? position.value() : token);
  if constexpr (kHeads > 1 && kAligned) columns.prefetch(ahead.row);
  const auto keep = [&](int h, const PairValues<P>& values) { cache.keep(h, values); };
  if constexpr (kAcross) {
    thread.finish_across(rotation, sum, p.inverse_width[thread.group.part], keep);
  } else {
    thread.finish(rotation, p.norm, keep);
  }
  if constexpr (kStores) cache.store(thread.run);
}

constexpr int kRegisters = kLayout.registers + (kExtended ? 16 : 8);
constexpr int kBlock = kAcross ? kMaxPartBlock : kHeadBlock;

JK_KERNEL(JK_NAME(decode), QkRopeParams, kBlock, if constexpr (!kAcross) qk_norm_rope<1, true, false>)
JK_KERNEL_IN_REGISTERS(kRegisters, JK_NAME(prefill), QkRopeParams,
                       kAcross && !kStores ? kThreadsPerSm<kRegisters> : kBlock,
                       qk_norm_rope<kLayout.prefill_heads, true, false>)
JK_KERNEL_IN_REGISTERS(kRegisters + (kStores ? 8 : 0), JK_NAME(by_axis), QkRopeParams, kBlock,
                       qk_norm_rope<kLayout.prefill_heads, true, true>)
JK_KERNEL(JK_NAME(unaligned), QkRopeParams, kBlock, qk_norm_rope<kAcross ? kLayout.prefill_heads : 1, false, true>)

}  // namespace jk
