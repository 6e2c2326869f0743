// Turning pairs, by angles from a table.
#pragma once

#include <jit_kernel/heads.h>

#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/head_group.cuh>
#include <jit_kernel/device/pairs.cuh>

namespace jk {

// Each side of a pair has its own angle. Only tables with a column for each value make them differ.
template <int P>
struct Rotation {
  PairValues<P> cos, sin;

  __device__ __forceinline__ void set(int i, float cosine, float sine) {
    cos.side[0][i] = cos.side[1][i] = cosine;
    sin.side[0][i] = sin.side[1][i] = sine;
  }

  __device__ __forceinline__ void turn(PairValues<P>& values, int i) const {
    const float a = values.side[0][i], b = values.side[1][i];
    values.side[0][i] = fmaf(a, cos.side[0][i], -b * sin.side[0][i]);
    values.side[1][i] = fmaf(b, cos.side[1][i], a * sin.side[1][i]);
  }
};

__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fffffff); }

// `prefetch_ahead` for a group's first `heads` heads. Its lanes share them out, and their two sides.
template <int kHeads>
__device__ __forceinline__ void prefetch_heads(const HeadGrid& grid, const HeadGroup& group, const HeadTensor& tensor,
                                               const Cursor& own, int heads) {
  const int head = threadIdx.x % kHeads;
  const char* const side = threadIdx.x / kHeads % 2 ? own.side[1] : own.side[0];
  prefetch_ahead(grid, group, tensor, side + head * tensor.head_stride, head < heads);
}

// The position of a later token, which a token's first groups fetch, one for each axis. A thread can ask for
// its table row only once its position has come, and would wait for DRAM a second time unless the row is in L2.
template <int kHeads>
struct RowAhead {
  static constexpr u32 kTokens = 512;
  u32 row = ~0u;

  __device__ __forceinline__ void load(const HeadGrid& grid, const HeadGroup& group, const IndexTensor& positions,
                                       const char* own, u32 axes) {
    const u32 axis = group.first_head / kHeads;
    const bool wanted = group.part == 0 && axis < axes && group.token + kTokens < grid.tokens_per_batch.value;
    load_if<4>(wanted, own + kTokens * positions.token_stride + axis * positions.axis_stride, &row);
  }
};

// A thread's columns of a table with one column per pair. Construct it before wait_for_inputs().
template <class T, int P, bool kAligned>
class TableColumns {
 public:
  __device__ __forceinline__ TableColumns(const AngleTable& table, const PairRun& run)
      : table_(table),
        cos_(table.cos + u32(run.first * value_size<T>(table.f32))),
        sin_(table.sin + u32(run.first * value_size<T>(table.f32))),
        room_(run.rotary - run.first) {
    hoist_above_pdl_wait(cos_, sin_, room_, int(table.rows));
  }

  // A row outside the table reads nothing and gives NaN.
  __device__ __forceinline__ Rotation<P> at(i64 row) const {
    const bool inside = u64(row) < u64(table_.rows);
    Chunk<T, P, kAligned> cos, sin;
    cos.load(cos_ + row * table_.cos_stride, Span{inside ? room_ : 0}, table_.f32);
    sin.load(sin_ + row * table_.sin_stride, Span{inside ? room_ : 0}, table_.f32);
    const float one = inside ? 1.0f : not_a_number();  // choosing each value instead compiles to branches
    Rotation<P> rotation;
#pragma unroll
    for (int i = 0; i < P; ++i) rotation.set(i, one * cos[i], sin[i]);
    return rotation;
  }

  __device__ __forceinline__ void prefetch(u32 row) const {
    if (row >= table_.rows || room_ <= 0) return;
    ptx::prefetch_l2_if(true, cos_ + row * table_.cos_stride);
    ptx::prefetch_l2_if(true, sin_ + row * table_.sin_stride);
  }

 private:
  const AngleTable& table_;
  const char *cos_, *sin_;
  int room_;
};

}  // namespace jk
