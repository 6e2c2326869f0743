// RoPE from tables, for any head size. With no norm there is no reduction, so threads are independent.
#include <jit_kernel/device/head_group.cuh>
#include <jit_kernel/device/rotation.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
constexpr bool kInterleave = JIT_INTERLEAVE;
constexpr int kPairs = RotaryParams::kPairs;
constexpr int kPrefillHeads = RotaryParams::kPrefillHeads;

template <bool kAligned>
using Loaded = Pairs<T, kPairs, kInterleave, kAligned, false>;

// From a table with a column per value. Interleaved pairs use their first column for both.
template <bool kAligned>
__device__ __forceinline__ Rotation<kPairs> look_up_full(const AngleTable& table, u32 row, const PairRun& run) {
  Loaded<kAligned> cos, sin;
  cos.load(run.in<kInterleave>(table.cos + row * table.cos_stride, value_size<T>(table.f32)), run, table.f32);
  sin.load(run.in<kInterleave>(table.sin + row * table.sin_stride, value_size<T>(table.f32)), run, table.f32);
  Rotation<kPairs> rotation{cos.values(), sin.values()};
  if constexpr (kInterleave) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) rotation.set(i, rotation.cos.side[0][i], rotation.sin.side[0][i]);
  }
  return rotation;
}

template <int kHeads, bool kAligned, bool kFullTable>
__device__ __forceinline__ void rotary(const RotaryParams& p) {
  constexpr bool kDecode = kHeads == 1 && kAligned;
  if constexpr (kDecode) prefetch_index(p.positions);
  const PairRun run{int((kDecode ? 0 : blockIdx.y * blockDim.x) + threadIdx.x) * kPairs, p.pairs, p.pairs, true};
  if (!has_group<kDecode>(p.grid) || !run.turns(0)) return;
  const HeadGroup group = find_group<kHeads, kDecode>(p.grid);
  const HeadTensor &source = p.in[group.part], &target = p.out[group.part];
  const Cursor in = run.in<kInterleave>(group.address(source), sizeof(T));
  const Cursor out = run.in<kInterleave>(group.address(target), sizeof(T));
  const i64 in_stride = source.head_stride, out_stride = target.head_stride;
  const int heads = source.heads - group.first_head;
  if constexpr (kHeads > 1) prefetch_heads<kHeads>(p.grid, group, source, in, heads);
  const bool has_positions = !kFullTable && p.positions.data;
  const char* const position_address = group.address(p.positions);
  const TableColumns<T, kPairs, kAligned> columns(p.table, run);
  hoist_above_pdl_wait(in.side[0], in.side[1], out.side[0], out.side[1], position_address, heads);

  wait_for_inputs(p.pdl);
  Index position;
  position.load(position_address, p.positions.wide, has_positions);
  Loaded<kAligned> loaded[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) loaded[h].load(in + h * in_stride, run.only_if(h == 0 || h < heads));
  RowAhead<kHeads> ahead;
  if constexpr (kHeads > 1 && !kFullTable) ahead.load(p.grid, group, p.positions, position_address, has_positions);
  const Rotation<kPairs> rotation = kFullTable ? look_up_full<kAligned>(p.table, group.token, run)
                                               : columns.at(has_positions ? position.value() : group.token);
  if constexpr (kHeads > 1 && !kFullTable) columns.prefetch(ahead.row);
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h > 0 && h >= heads) return;
    PairValues<kPairs> values = loaded[h].values();
#pragma unroll
    for (int i = 0; i < kPairs; ++i) rotation.turn(values, i);
    Loaded<kAligned>::rounded(values).store(out + h * out_stride, run);
  }
}

JK_KERNEL(JK_NAME(decode), RotaryParams, kHeadBlock, rotary<1, true, false>)
JK_KERNEL(JK_NAME(prefill), RotaryParams, kHeadBlock, rotary<kPrefillHeads, true, false>)
JK_KERNEL(JK_NAME(unaligned), RotaryParams, kHeadBlock, rotary<1, false, false>)
JK_KERNEL(JK_NAME(full_table), RotaryParams, kHeadBlock, rotary<kPrefillHeads, true, true>)
JK_KERNEL(JK_NAME(full_table_unaligned), RotaryParams, kHeadBlock, rotary<1, false, true>)

}  // namespace jk
