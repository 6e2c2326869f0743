// What multi-head latent attention (MLA) does before its attention: RoPE on the query, and norm, RoPE and store on the
// latent. A warp takes some heads of a token's query, or its latent.
#include <jit_kernel/device/head_group.cuh>
#include <jit_kernel/device/reduce.cuh>
#include <jit_kernel/device/rotation.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
constexpr bool kFloat8 = JIT_FLOAT8;
using Cache = Choose<kFloat8, e4m3, T>;
constexpr bool kInterleave = JIT_INTERLEAVE;
constexpr int P = MlaParams::kPairs, N = MlaParams::kValues;

template <class Element, bool kAligned>
using Turned = Pairs<Element, P, kInterleave, kAligned, false>;

__device__ __forceinline__ PairRun run_of(const MlaParams& p, int lane) {
  return {lane * P, p.pairs, p.pairs, lane * P < p.pairs};
}

__device__ __forceinline__ PairValues<P> turned(PairValues<P> values, const Rotation<P>& rotation) {
#pragma unroll
  for (int i = 0; i < P; ++i) rotation.turn(values, i);
  return values;
}

template <int kHeads, bool kAligned>
__device__ __forceinline__ void rotate_query(const MlaParams& p, const HeadGroup& group) {
  const u32 side_by_side = kWarp >> p.lane_shift;
  const u32 first = group.first_head * kHeads * side_by_side + (threadIdx.x >> p.lane_shift);
  const PairRun run = run_of(p, threadIdx.x & ((1 << p.lane_shift) - 1));
  const Cursor at = run.in<kInterleave>(HeadGroup{group.batch, group.token, 0, first}.address(p.query), sizeof(T));
  const i64 step = side_by_side * p.query.head_stride;
  const auto run_in = [&](int h) { return run.only_if(first + h * side_by_side < p.query.heads); };
  const char* const position_address = group.address(p.positions);
  const TableColumns<T, P, kAligned> columns(p.table, run);
  hoist_above_pdl_wait(at.side[0], at.side[1], position_address);

  wait_for_inputs(p.pdl);
  Index position;
  position.load(position_address, p.positions.wide);
  Turned<T, kAligned> loaded[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) loaded[h].load(at + h * step, run_in(h));
  const int own = threadIdx.x % kHeads;
  if constexpr (kHeads > 1) prefetch_ahead(p.grid, group, p.query, at.side[0] + own * step, run_in(own).exists);
  RowAhead<1> ahead;
  if constexpr (kHeads > 1) ahead.load(p.grid, group, p.positions, position_address, 1);
  const Rotation<P> rotation = columns.at(position.value());
  if constexpr (kHeads > 1) columns.prefetch(ahead.row);
#pragma unroll
  for (int h = 0; h < kHeads; ++h)
    Turned<T, kAligned>::rounded(turned(loaded[h].values(), rotation)).store(at + h * step, run_in(h));
}

// A token's row of the cache.
struct CacheRow {
  char* at;
  bool exists;
  float inverse_scale;

  __device__ __forceinline__ float scaled(float value) const { return kFloat8 ? value * inverse_scale : value; }
};

// N values of the part that is normed.
template <bool kAligned>
class NormedChunk {
 public:
  __device__ __forceinline__ void load(const MlaParams& p, const char* latent, u32 chunk) {
    start_ = chunk * N;
    span_ = {p.rank - int(start_)};
    values_.load(latent + start_ * sizeof(T), span_);
    weight_.load(p.weight + start_ * value_size<T>(p.weight_f32), Span{p.weight ? span_.room : 0}, p.weight_f32);
  }

  __device__ __forceinline__ float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum = fmaf(values_[i], values_[i], sum);
    return sum;
  }

  __device__ __forceinline__ void store(const MlaParams& p, char* latent, const CacheRow& row, float factor) const {
    float normed[N], cached[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      cached[i] = row.scaled(normed[i] = values_[i] * (p.weight ? weight_[i] : 1.0f) * factor);
    Chunk<T, N, kAligned>::rounded(normed).store(latent + start_ * sizeof(T), span_);
    Chunk<Cache, N, kAligned>::rounded(cached).store(row.at + start_ * sizeof(Cache),
                                                     Span{row.exists ? span_.room : 0});
  }

 private:
  u32 start_;
  Span span_;
  Chunk<T, N, kAligned> values_, weight_;
};

// Where it is aligned, the normed part is held in registers. Otherwise it is read twice, and summed in the same order.
template <bool kPrefill, bool kAligned>
__device__ __forceinline__ void store_latent(const MlaParams& p, const HeadGroup& group) {
  constexpr int kHeld = kAligned ? MlaParams::kHeldChunks : 1;
  char* const latent = group.address(p.latent);
  const PairRun run = run_of(p, threadIdx.x);
  const Cursor at = run.in<kInterleave>(latent + u32(p.rank) * sizeof(T), sizeof(T));
  const char *const position_address = group.address(p.positions), *const slot_address = group.address(p.store.slots);
  const TableColumns<T, P, kAligned> columns(p.table, run);
  hoist_above_pdl_wait(latent, at.side[0], at.side[1], position_address, slot_address);

  wait_for_inputs(p.pdl);
  Index position, slot;
  position.load(position_address, p.positions.wide);
  slot.load(slot_address, p.store.slots.wide);
  Turned<T, kAligned> key;
  key.load(at, run);
  NormedChunk<kAligned> chunks[kHeld];
#pragma unroll
  for (int c = 0; c < (kAligned ? kHeld : 0); ++c) chunks[c].load(p, latent, threadIdx.x + c * kWarp);
  const float scale = load_float_if(kFloat8 && p.store.scale[0], p.store.scale[0], 1.0f);
  const int line = threadIdx.x * 64;
  if constexpr (kPrefill)
    prefetch_ahead(p.grid, group, p.latent, latent + line, line < (p.rank + 2 * p.pairs) * int(sizeof(T)));
  const Rotation<P> rotation = columns.at(position.value());

  float squares = 0;
  if constexpr (kAligned) {
#pragma unroll
    for (int c = 0; c < kHeld; ++c) squares += chunks[c].squares();
  } else {
    for (u32 c = threadIdx.x; c * N < p.rank; c += kWarp) chunks[0].load(p, latent, c), squares += chunks[0].squares();
  }
  const float factor = ptx::rsqrt(fmaf(reduce_lanes(squares, kWarp, Sum{}), p.inverse_rank, p.eps));
  const auto [page, place] = divide(u32(slot.value()), p.store.page_size);
  const CacheRow row{HeadGroup{page, place}.address(p.store.cache[0]), u64(slot.value()) < p.store.capacity,
                     ptx::reciprocal(scale)};
  if constexpr (kAligned) {
#pragma unroll
    for (int c = 0; c < kHeld; ++c) chunks[c].store(p, latent, row, factor);
  } else {
    for (u32 c = threadIdx.x; c * N < p.rank; c += kWarp)
      chunks[0].load(p, latent, c), chunks[0].store(p, latent, row, factor);
  }

  PairValues<P> values = turned(key.values(), rotation);
  Turned<T, kAligned>::rounded(values).store(at, run);
#pragma unroll
  for (int n = 0; n < 2 * P; ++n) values.side[n / P][n % P] = row.scaled(values.side[n / P][n % P]);
  const Cursor cached = run.in<kInterleave>(row.at + u32(p.rank) * sizeof(Cache), sizeof(Cache));
  Turned<Cache, kAligned>::rounded(values).store(cached, run.only_if(row.exists));
}

template <int kHeads, bool kAligned>
__device__ __forceinline__ void mla(const MlaParams& p) {
  if (!has_group(p.grid)) return;
  const HeadGroup group = find_group<1>(p.grid);
  group.part ? store_latent<(kHeads > 1), kAligned>(p, group) : rotate_query<kHeads, kAligned>(p, group);
}

JK_KERNEL(JK_NAME(decode), MlaParams, kHeadBlock, mla<1, true>)
JK_KERNEL_IN_REGISTERS(72, JK_NAME(prefill), MlaParams, kHeadBlock, mla<MlaParams::kPrefillHeads, true>)
JK_KERNEL(JK_NAME(unaligned), MlaParams, kHeadBlock, mla<1, false>)

}  // namespace jk
