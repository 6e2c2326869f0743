// The stages of a norm, on the values that one thread holds: load and add, centre, weigh, modulate or gate, quantise
// and store. The variant's flags say which of them exist.
#pragma once

#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/float8_scale.cuh>
#include <jit_kernel/device/reduce.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"
#include "sum.cuh"

namespace jk {

enum class Stages { basic, extended, layernorm, gated };

using T = JIT_DTYPE;
constexpr bool kAdd = JIT_ADD;
constexpr bool kQuant = JIT_QUANT;
constexpr bool kExtended = Stages::JIT_STAGES != Stages::basic;  // tests at run time for its optional operands
constexpr bool kCentred = Stages::JIT_STAGES == Stages::layernorm;
constexpr bool kGated = Stages::JIT_STAGES == Stages::gated;
constexpr bool kModulated = kExtended && !kGated && !kQuant;
constexpr int kTensors = kExtended ? kAllTensors : kBasicTensors;
constexpr int N = kVector<T>;
using Out = Choose<kQuant, e4m3, T>;
using Params = NormParams<kTensors>;

// The order in which a row is summed depends on its width alone.
enum class Access {
  vectors,
  scalars,  // where the row is not aligned
  striped,  // for a width that is no multiple of a vector
};

// What a row's reductions have given.
struct RowStatistics {
  float mean, mean_error;  // the true mean is their sum
  float factor;
  float scale;  // of a float8 output
};

// The kCount chunks that a thread holds at one time.
template <Access kAccess, int kCount>
class Tile {
 public:
  __device__ __forceinline__ Tile(const Params& p, const Row<kTensors>& row, const Float32Operands& f32,
                                  u32 first_chunk, u32 threads, bool row_exists)
      : p_(p), row_(row), f32_(f32) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const u32 chunk = first_chunk + c * threads;
      start_[c] = kStriped ? striped_start<N>(chunk) : chunk * N;
      span_[c] = {row_exists ? p.width - int(start_[c]) : 0, kStriped ? kWarp : 1};
    }
  }

  template <class... More>
  __device__ __forceinline__ void prepare(More... more) const {
    hoist_above_pdl_wait(at<T>(kInput, 0), at<T>(kAdd ? kResidual : kInput, kCount - 1), at<Out>(kOutput, 0),
                         span_[kCount - 1].room, more...);
  }

  // Has L2 fetch what the kernel before this one has probably not written. That is safe before the PDL wait.
  __device__ __forceinline__ void prefetch(bool with_weight) const {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const bool leads_sector = span_[c].valid(0) && threadIdx.x % 2 == 0;
      ptx::prefetch_l2_if(leads_sector && with_weight && p_.weight, p_.weight + start_[c] * sizeof(T));
      if constexpr (kAdd) ptx::prefetch_l2_if(leads_sector, at<T>(kResidual, c));
    }
  }

  // Loads the values, with the residual added. Adds their squares to `total`, or themselves if they are to be centred.
  __device__ __forceinline__ void read(bool store_sum, float& total) {
    Part input[kCount], residual[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      input[c].load(at<T>(kInput, c), span_[c]);
      if constexpr (kAdd) load(residual[c], row_.of[kResidual], c, f32_.residual);
      if constexpr (kGated || kGatedSum) load(gate_[c], row_.of[kGate], c, f32_.gate, has(kGate));
    }
#pragma unroll
    for (int c = 0; c < (kWeightFirst ? kCount : 0); ++c) load_weight(c);
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float& value = value_[c][i];
        if constexpr (kGatedSum) {
          value = fmaf(input[c][i], has(kGate) ? gate_[c][i] : 1.0f, residual[c][i]);
        } else {
          value = kAdd ? input[c][i] + residual[c][i] : input[c][i];
        }
      }
      if (kAdd && store_sum) store_residual(c);
    }
    total = add<!kCentred>(total);
  }

  // Subtracts the mean. What the values then add up to is its rounding error, times the width.
  __device__ __forceinline__ void centre(float mean, float& sum, float& squares) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
#pragma unroll
      for (int i = 0; i < N; ++i) value_[c][i] -= span_[c].valid(kVectors ? 0 : i) ? mean : 0.0f;
    }
    sum = add<false>(sum);
    squares = add<true>(squares);
  }

  __device__ __forceinline__ void weigh() {
    if (kExtended && !p_.weight) return;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if constexpr (!kWeightFirst) load_weight(c);
#pragma unroll
      for (int i = 0; i < N; ++i)
        value_[c][i] *= kQuant && !kExtended ? weight_[c][i] : weight_[c][i] + p_.weight_offset;
    }
  }

  __device__ __forceinline__ float peak(float so_far) const {
#pragma unroll
    for (int c = 0; c < kCount; ++c) so_far = chunk_peak(c, so_far);
    return so_far;
  }

  // The stages after the reductions. The values are weighed already, or else centred.
  __device__ __forceinline__ void write(const RowStatistics& row) {
    if constexpr (kCentred) {
#pragma unroll
      for (int n = 0; n < kCount * N; ++n) value_[n / N][n % N] = (value_[n / N][n % N] - row.mean_error) * row.factor;
      weigh();
      add_bias();
    }
    [[maybe_unused]] float float8_scales[kCount];
    if constexpr (kQuant && kExtended) {
      if (has(kNormOut)) store_norm(row.factor);
#pragma unroll
      for (float& each : float8_scales) each = row.scale;
      if (p_.group_shift) scale_groups(row.factor, float8_scales);
    }
    Part scale[kCount], shift[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      // Two chunks at a time. More would cost registers, and fewer a second wait for memory.
#pragma unroll
      for (int next = c; kModulated && c % 2 == 0 && next < c + 2 && next < kCount; ++next) {
        load(scale[next], row_.of[kScale], next, f32_.scale, has(kScale));
        load(shift[next], row_.of[kShift], next, f32_.shift, has(kShift));
      }
      [[maybe_unused]] float factor = row.factor;
      if constexpr (kQuant && kExtended) factor *= ptx::reciprocal(float8_scales[c]);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float& value = value_[c][i];
        if constexpr (!kCentred) value *= factor;
        if constexpr (kModulated) value = fmaf(value, 1.0f + scale[c][i], shift[c][i]);
        if constexpr (kGated) value *= (p_.sigmoid ? 1.0f : gate_[c][i]) * falling_sigmoid(gate_[c][i] * -kLog2E);
      }
      Chunk<Out, N, kVectors>::rounded(value_[c]).store(at<Out>(kOutput, c), span_[c]);
    }
  }

 private:
  static constexpr bool kVectors = kAccess == Access::vectors;
  static constexpr bool kStriped =
      kAccess == Access::striped || (kAccess == Access::scalars && stripes_unaligned_rows(kQuant, kExtended));
  static constexpr bool kGatedSum = kAdd && kModulated;
  // Scalar weights take a register each, and a LayerNorm often has none. Those are loaded only when they are used.
  static constexpr bool kWeightFirst = kVectors && !kCentred;
  using Part = Chunk<T, N, kVectors>;

  __device__ __forceinline__ bool has(NormTensor tensor) const { return p_.rows.base[tensor]; }

  template <class Element>
  __device__ __forceinline__ char* at(NormTensor tensor, int c) const {
    return row_.of[tensor] + u64(start_[c]) * sizeof(Element);
  }

  // An operand that is not `given` reads as zeros.
  __device__ __forceinline__ void load(Part& part, const char* row, int c, bool f32, bool given = true) const {
    part.load(row + u64(start_[c]) * value_size<T>(f32), given ? span_[c] : Span{0}, f32);
  }

  template <bool kSquares>
  __device__ __forceinline__ float add(float total) const {
    const auto fold = [](float sum, float value) { return kSquares ? fmaf(value, value, sum) : sum + value; };
    if constexpr (kStriped && kAccess == Access::scalars) {
      return add_stripes<JIT_MAX_THREADS>(total, value_, p_.threads, fold);
    } else {
      return add_chunks(total, value_, fold);
    }
  }

  __device__ __forceinline__ void load_weight(int c) {
    load(weight_[c], p_.weight, c, f32_.weight, !kExtended || p_.weight);
  }

  __device__ __forceinline__ void store_residual(int c) const {
    constexpr NormTensor kTarget = kModulated ? kResidualOut : kResidual;
    if (f32_.residual) return Chunk<float, N, kVectors>::rounded(value_[c]).store(at<float>(kTarget, c), span_[c]);
    Part::rounded(value_[c]).store(at<T>(kTarget, c), span_[c]);
  }

  __device__ __forceinline__ void add_bias() {
    if (!p_.bias) return;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      Part bias;
      load(bias, p_.bias, c, f32_.bias);
#pragma unroll
      for (int i = 0; i < N; ++i) value_[c][i] += bias[i];
    }
  }

  __device__ __forceinline__ float chunk_peak(int c, float so_far) const {
#pragma unroll
    for (int i = 0; i < N; ++i) so_far = ptx::max_or_nan(so_far, fabsf(value_[c][i]));
    return so_far;
  }

  __device__ __forceinline__ void store_norm(float factor) const {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      float normed[N];
#pragma unroll
      for (int i = 0; i < N; ++i) normed[i] = value_[c][i] * factor;
      Part::rounded(normed).store(at<T>(kNormOut, c), span_[c]);
    }
  }

  // Works out the scale of each chunk's group. A group has kCount lanes or more, and its lane c stores that of chunk c.
  __device__ __forceinline__ void scale_groups(float factor, float (&scales)[kCount]) const {
    const u32 lanes = 1 << p_.group_shift, lane = start_[0] / N & (lanes - 1);
#pragma unroll
    for (int c = 0; c < kCount; ++c) scales[c] = chunk_peak(c, 0);
    share_peaks<N>(scales, lanes);
    float own = 0;
    u32 start = 0;
    bool stores = false;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      scales[c] = scale_for(scales[c] * factor, p_.scales);
      if (lane == c) own = scales[c], start = start_[c], stores = span_[c].valid(0);
    }
    store_scale(stores, row_.of[kFloat8Scales], start / N >> p_.group_shift, own, p_.scales);
  }

  const Params& p_;
  const Row<kTensors>& row_;
  const Float32Operands& f32_;
  Span span_[kCount];
  u32 start_[kCount];
  Part weight_[kCount], gate_[kCount];
  float value_[kCount][N];
};

}  // namespace jk
