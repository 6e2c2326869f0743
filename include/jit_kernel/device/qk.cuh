// RMSNorm and rotation of Q and K heads, in place.
//
// A row of threads takes kHeads heads of one token and issues all its loads before it uses any, so
// that enough bytes are in flight. The angles and weights then serve all of those heads.
#pragma once

#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/head_group.cuh>
#include <jit_kernel/device/math.cuh>
#include <jit_kernel/device/reduce.cuh>
#include <jit_kernel/device/rotation.cuh>

namespace jk {

// A kernel constructs this, calls wait_for_inputs() and load(), then finish() with its angles.
template <class T, int kHeadDim, bool kInterleave, int kHeads, bool kAligned>
class QkThread {
  using Shape = HeadShape<kHeadDim>;

 public:
  static constexpr int P = Shape::kPairs;
  using Loaded = Pairs<T, P, kInterleave, kAligned>;

  static __device__ __forceinline__ u32 number() { return blockIdx.x * (kHeadBlock / Shape::kLanes) + threadIdx.y; }

  __device__ __forceinline__ explicit QkThread(const QkParams& p) : p_(p), group(find_group<kHeads>(p.grid, number())) {
    const int first = threadIdx.x * P;
    run = {first, p.rotary_pairs, kHeadDim / 2, Shape::kLanes * P == kHeadDim / 2 || first < kHeadDim / 2};
    const HeadTensor& tensor = p.part[group.part];
    heads = tensor.heads - group.first_head;
    position_address = group.address(p.positions);
    at_[0] = run.in<kInterleave>(group.address(tensor), sizeof(T));
#pragma unroll
    for (int h = 1; h < kHeads; ++h) at_[h] = at_[h - 1] + tensor.head_stride;
    const char* const weight = p.norm.weight[group.part];
    has_weight_ = weight;
    weight_f32_ = p.norm.weight_f32[group.part];
    weight_at_ = run.in<kInterleave>(weight, value_size<T>(weight_f32_));
    weight_offset_ = has_weight_ ? p.norm.weight_offset : 1.0f;
    compute_now(position_address, at_[kHeads - 1].side[0], at_[kHeads - 1].side[1], weight_at_.side[0],
                weight_at_.side[1], weight_offset_, heads);
  }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) loaded[h].load(at_[h], run_of(h));
    weight_.load(weight_at_, run.only_if(has_weight_), weight_f32_);
  }

  // Leaves the unrounded results in `values`.
  __device__ __forceinline__ void finish(const Rotation<P>& rotation, bool norm) {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) values[h] = loaded[h].values();
    if (norm) normalize();
#pragma unroll
    for (int i = 0; i < P; ++i) {
      if (!run.turns(kAligned ? 0 : i)) break;
#pragma unroll
      for (int h = 0; h < kHeads; ++h) rotation.turn(values[h], i);
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) Loaded::store(at_[h], run_of(h), values[h]);
  }

 private:
  __device__ __forceinline__ PairRun run_of(int h) const { return run.only_if(h == 0 || h < heads); }

  __device__ __forceinline__ void normalize() {
    const PairValues<P> weight = weight_.values();
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      float squares[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * P; ++i) {
        float& value = values[h].side[i / P][i % P];
        squares[i / P] = fmaf(value, value, squares[i / P]);
        value *= weight.side[i / P][i % P] + weight_offset_;
      }
      const float total = reduce_lanes(squares[0] + squares[1], Shape::kLanes, Sum{});
      const float scale = fast_rsqrt(fmaf(total, 1.0f / kHeadDim, p_.norm.eps));
#pragma unroll
      for (int i = 0; i < 2 * P; ++i) values[h].side[i / P][i % P] *= scale;
    }
  }

  const QkParams& p_;
  Cursor at_[kHeads], weight_at_;
  Loaded weight_;
  bool has_weight_, weight_f32_;
  float weight_offset_;

 public:
  const HeadGroup group;
  PairRun run;
  int heads;  // from the group's first to the end of its part
  const char* position_address;
  Loaded loaded[kHeads];
  PairValues<P> values[kHeads];
};

}  // namespace jk
