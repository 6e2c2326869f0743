// QK norm, RoPE from a table, and the KV store.
#include <jit_kernel/device/kv_store.cuh>
#include <jit_kernel/device/qk.cuh>

#include "params.h"

namespace jk {

constexpr int P = HeadShape<kHeadDim>::kPairs;
constexpr int kManyHeads = HeadShape<kHeadDim>::kManyHeads;

// Each pair takes its position from the axis that the map names, or from the only one if there is no
// map. An axis that does not exist gives NaN.
__device__ __forceinline__ Rotation<P> look_up_by_axis(const QkRopeParams& p, const char* positions,
                                                       const PairRun& run) {
  const AngleTable& table = p.table;
  Index axis[P], position[P];
  u32 cos[P][2] = {}, sin[P][2] = {};
  bool found[P];
#pragma unroll
  for (int i = 0; i < P; ++i) {
    const char* const at = p.axis_map.data + u32(run.first + i) * p.axis_map.token_stride;
    axis[i].load(at, p.axis_map.wide, p.axis_map.data && run.turns(i));
  }
#pragma unroll
  for (int i = 0; i < P; ++i) {
    found[i] = run.turns(i) && u64(axis[i].value()) < p.axes;
    position[i].load(positions + u32(axis[i].value()) * p.qk.positions.axis_stride, p.qk.positions.wide, found[i]);
  }
#pragma unroll
  for (int i = 0; i < P; ++i) {
    found[i] &= u64(position[i].value()) < u64(table.rows);
    const i64 offset = position[i].value() * table.cos_stride + (run.first + i) * value_size<T>(table.f32);
    load_if<4>(found[i] && table.f32, table.cos + offset, cos[i]);
    load_if<4>(found[i] && table.f32, table.sin + offset, sin[i]);
    load_if<2>(found[i] && !table.f32, table.cos + offset, cos[i] + 1);
    load_if<2>(found[i] && !table.f32, table.sin + offset, sin[i] + 1);
  }
  const auto value = [&](const u32* words) { return table.f32 ? __uint_as_float(words[0]) : unpack<T>(words[1], 0); };
  Rotation<P> rotation;
#pragma unroll
  for (int i = 0; i < P; ++i) rotation.set(i, found[i] ? value(cos[i]) : not_a_number(), value(sin[i]));
  return rotation;
}

template <int kHeads, bool kAligned, bool kByAxis>
__device__ __forceinline__ void qk_norm_rope(const QkRopeParams& p) {
  using Thread = QkThread<T, kHeadDim, kInterleave, kHeads, kAligned>;
  if (Thread::number() >= p.qk.grid.groups) return;
  Thread thread(p.qk);
  const TableColumns<T, P, kAligned> columns(p.table, thread.run);
  Index position;
  const auto load = [&] {
    position.load(thread.position_address, p.qk.positions.wide, !kByAxis);
    thread.load();
  };
  const auto angles = [&] {
    return kByAxis ? look_up_by_axis(p, thread.position_address, thread.run) : columns.at(position.value());
  };

  if constexpr (!kStores) {
    wait_for_inputs();
    load();
    thread.finish(angles(), p.norm, [](int, const PairValues<P>&) {});
  } else {
    CacheWriter<Cache, P, kInterleave, kHeads, kAligned> cache(p.store, thread.group, thread.run, thread.heads);
    wait_for_inputs();
    cache.load();
    load();
    if (thread.group.part == 2) {
      cache.find_slot();
#pragma unroll
      for (int h = 0; h < kHeads; ++h) cache.copy(h, thread.run, thread.loaded[h]);
      return;
    }
    const Rotation<P> rotation = angles();
    cache.find_slot();
    thread.finish(rotation, p.norm, [&](int h, const PairValues<P>& values) { cache.store(h, thread.run, values); });
  }
}

constexpr int kRegisters = HeadShape<kHeadDim>::kRegisters + (kStores ? 16 : 0);

JK_KERNEL(few_heads, QkRopeParams, kHeadBlock, qk_norm_rope<1, true, false>)
JK_KERNEL_IN_REGISTERS(kRegisters, many_heads, QkRopeParams, kHeadBlock, qk_norm_rope<kManyHeads, true, false>)
JK_KERNEL_IN_REGISTERS(kRegisters + 8, by_axis, QkRopeParams, kHeadBlock, qk_norm_rope<kManyHeads, true, true>)
JK_KERNEL(unaligned, QkRopeParams, kHeadBlock, qk_norm_rope<1, false, true>)

}  // namespace jk
