// RMSNorm and rotation of Q and K heads.
//
// A row of threads takes kHeads heads of one token and issues all its loads before it uses any, so
// that enough bytes are in flight. The angles and weights then serve all of those heads.
#pragma once

#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/head_group.cuh>
#include <jit_kernel/device/reduce.cuh>
#include <jit_kernel/device/rotation.cuh>

namespace jk {

// A kernel constructs this, calls wait_for_inputs() and load(), then finish() with its angles. With kAcross the norm
// is over all heads, each has weights of its own, and a group may have no heads; it then calls finish_across().
template <class T, int kHeadDim, bool kInterleave, int kHeads, bool kAligned, bool kAcross = false>
class QkThread {
  static constexpr int kLanes = HeadLayout(kHeadDim).lanes;

 public:
  static constexpr int P = HeadLayout(kHeadDim).pairs;
  static constexpr bool kDecode = kHeads == 1 && kAligned;
  using Loaded = Pairs<T, P, kInterleave, kAligned>;

  const HeadGroup group;
  PairRun run;
  int heads;  // from the group's first to the end of its part
  const char* position_address;
  Loaded loaded[kHeads];

  __device__ __forceinline__ explicit QkThread(const QkParams& p, int v_pairs = kHeadDim / 2)
      : group(find_group<kHeads, kDecode>(p.grid)), p_(p) {
    const int first = threadIdx.x * P;
    run = {first, p.rotary_pairs, kHeadDim / 2, kLanes * P == kHeadDim / 2 || first < kHeadDim / 2};
    if (v_pairs != kHeadDim / 2 && group.part == 2) run = {first, 0, v_pairs, first < v_pairs};
    const HeadTensor& tensor = p.part[group.part];
    heads = tensor.heads - group.first_head;
    if constexpr (kAcross) run = run.only_if(heads > 0);
    position_address = group.address(p.positions);
    to_ = at_ = run.in<kInterleave>(group.address(tensor), sizeof(T));
    to_stride_ = head_stride_ = tensor.head_stride;
    if constexpr (kHeads > 1) prefetch_heads<kHeads>(p.grid, group, tensor, at_, run.exists ? heads : 0);
    const char* const weight = p.norm.weight[group.part];
    has_weight_ = weight;
    weight_f32_ = p.norm.weight_f32[group.part];
    weight_at_ = run.in<kInterleave>(weight, value_size<T>(weight_f32_));
    if constexpr (kAcross) weight_at_ = weight_at_ + group.first_head * weight_head_bytes();
    weight_offset_ = has_weight_ ? p.norm.weight_offset : 1.0f;
    hoist_above_pdl_wait(position_address, at_.side[0], at_.side[1], weight_at_.side[0], weight_at_.side[1],
                         weight_offset_, heads);
  }

  // Instead of in place.
  __device__ __forceinline__ void write_to(const HeadTensor& out) {
    to_ = run.in<kInterleave>(group.address(out), sizeof(T));
    to_stride_ = out.head_stride;
  }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) loaded[h].load(at_ + h * head_stride_, run_of(h));
    weight_.load(weight_at_, run.only_if(has_weight_), weight_f32_);
  }

  // Stores each head, and hands its number and unrounded values to `also`. One head at a time, and
  // the weights folded into the rotation: registers and instructions are what limit this kernel.
  template <class Also>
  __device__ __forceinline__ void finish(const Rotation<P>& rotation, bool norm, Also also) {
    const Mix mix = fold(rotation, weight_.values(), weight_offset_);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h > 0 && h >= heads) return;
      const PairValues<P> x = loaded[h].values();
      const float squares = reduce_lanes(sum_of_squares(x), kLanes, Sum{});
      const float normalizer = ptx::rsqrt(fmaf(squares, 1.0f / kHeadDim, p_.norm.eps));
      also(h, store(h, x, mix, norm ? normalizer : 1.0f));
    }
  }

  // `sum` adds over the block. Here the normaliser is folded into the rotation, since the weights differ by head.
  template <class Reduction, class Also>
  __device__ __forceinline__ void finish_across(const Rotation<P>& rotation, const Reduction& sum, float inverse_width,
                                                Also also) {
    float squares = 0;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) squares += sum_of_squares(loaded[h].values());
    const Mix mix = fold(rotation, {}, ptx::rsqrt(fmaf(sum(squares), inverse_width, p_.norm.eps)));
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h > 0 && h >= heads) return;
      PairValues<P> x = loaded[h].values();
      const PairValues<P> weight = weight_.values();
#pragma unroll
      for (int n = 0; n < 2 * P; ++n) x.side[n / P][n % P] *= weight.side[n / P][n % P] + weight_offset_;
      if (h + 1 < kHeads)
        weight_.load(weight_at_ + (h + 1) * weight_head_bytes(), run_of(h + 1).only_if(has_weight_), weight_f32_);
      also(h, store(h, x, mix, 1.0f));
    }
  }

 private:
  // What a result takes of the value on its side of the pair, and of that on the other.
  struct Mix {
    PairValues<P> own, other;
  };

  // Multiplying by `weight + offset`, then rotating.
  __device__ __forceinline__ Mix fold(const Rotation<P>& rotation, const PairValues<P>& weight, float offset) const {
    Mix mix;
#pragma unroll
    for (int i = 0; i < P; ++i) {
      const float a = weight.side[0][i] + offset, b = weight.side[1][i] + offset;
      const auto cos = [&](int side) { return turns(i) ? rotation.cos.side[side][i] : 1.0f; };
      mix.own.side[0][i] = a * cos(0), mix.other.side[0][i] = -b * rotation.sin.side[0][i];
      mix.own.side[1][i] = b * cos(1), mix.other.side[1][i] = a * rotation.sin.side[1][i];
    }
    return mix;
  }

  // Returns the values unrounded.
  __device__ __forceinline__ PairValues<P> store(int h, const PairValues<P>& x, const Mix& mix, float scale) const {
    PairValues<P> y;
#pragma unroll
    for (int n = 0; n < 2 * P; ++n) {
      const int side = n / P, i = n % P;
      y.side[side][i] = scale * ptx::fma_if(turns(i), x.side[!side][i], mix.other.side[side][i],
                                            x.side[side][i] * mix.own.side[side][i]);
    }
    Loaded::rounded(y).store(to_ + h * to_stride_, run);
    return y;
  }

  __device__ __forceinline__ u32 weight_head_bytes() const { return kHeadDim * value_size<T>(weight_f32_); }
  __device__ __forceinline__ PairRun run_of(int h) const { return run.only_if(h == 0 || h < heads); }
  __device__ __forceinline__ bool turns(int i) const { return run.turns(kAligned ? 0 : i); }

  static __device__ __forceinline__ float sum_of_squares(const PairValues<P>& x) {
    float squares[2] = {};
#pragma unroll
    for (int n = 0; n < 2 * P; ++n) squares[n / P] = fmaf(x.side[n / P][n % P], x.side[n / P][n % P], squares[n / P]);
    return squares[0] + squares[1];
  }

  const QkParams& p_;
  Cursor at_, to_, weight_at_;
  i64 head_stride_, to_stride_;
  Loaded weight_;
  bool has_weight_, weight_f32_;
  float weight_offset_;
};

}  // namespace jk
