// RMSNorm over rows, with an optional residual add before it and float8 quantisation after it.
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/math.cuh>
#include <jit_kernel/device/reduce.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"

namespace jk {

constexpr int N = kVector<T>;
constexpr float kLargestE4m3 = 448.0f;
constexpr float kSmallestScale = 1e-12f;

// What a thread holds of its row at one time.
template <bool kAligned>
struct Tile {
  Span span[kChunks];
  u32 start[kChunks];
  float weighted[kChunks][N];
  float squares, peak;

  __device__ __forceinline__ Tile(const NormParams& p, u32 first_chunk, bool row_exists) {
    const bool striped = !kAligned && p.width % N;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const u32 chunk = first_chunk + c * blockDim.x;
      start[c] = striped ? striped_start<N>(chunk) : chunk * N;
      span[c] = {row_exists ? p.width - int(start[c]) : 0, striped ? kWarp : 1};
    }
  }

  template <class Element>
  __device__ __forceinline__ char* at(char* row, int c) const {
    return row + u64(start[c]) * sizeof(Element);
  }

  __device__ __forceinline__ void read(const NormParams& p, const Row<4>& row, bool weight_f32, bool store_sum) {
    Chunk<T, N, kAligned> input[kChunks], residual[kChunks], weight[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      input[c].load(at<T>(row.of[kInput], c), span[c]);
      if constexpr (kAdd) residual[c].load(at<T>(row.of[kResidual], c), span[c]);
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      weight[c].load(p.weight + u64(start[c]) * value_size<T>(weight_f32), span[c], weight_f32);
    squares = peak = 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      float sum[N], chunk_squares = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sum[i] = kAdd ? input[c][i] + residual[c][i] : input[c][i];
        chunk_squares = fmaf(sum[i], sum[i], chunk_squares);
        weighted[c][i] = sum[i] * (weight[c][i] + p.weight_offset);
        peak = fmaxf(peak, fabsf(weighted[c][i]));
      }
      squares = c ? squares + chunk_squares : chunk_squares;
      if (kAdd && store_sum) Chunk<T, N, kAligned>::store(at<T>(row.of[kResidual], c), span[c], sum);
    }
  }

  __device__ __forceinline__ void write(const Row<4>& row, float factor) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < N; ++i) weighted[c][i] *= factor;
      Chunk<Out, N, kAligned>::store(at<Out>(row.of[kOutput], c), span[c], weighted[c]);
    }
  }
};

template <bool kAligned, bool kWeightF32>
__device__ __forceinline__ void rmsnorm(const NormParams& p) {
  const i64 number = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const bool exists = number < p.rows.count;
  const Row<4> row = find_row(p.rows, number);
  const bool weight_f32 = kAligned ? kWeightF32 : p.weight_f32;
  const int stride = kChunks * blockDim.x;
  Tile<kAligned> tile(p, threadIdx.x, exists);
  compute_now(tile.template at<T>(row.of[kInput], 0), row.of[kOutput], row.of[kAdd ? kResidual : kOutput],
              tile.span[kChunks - 1].room, p.eps);

  wait_for_inputs();
  float scale = load_float_if(kQuant && p.scale, p.scale, 1.0f);
  float squares = 0, peak = 0;
  if constexpr (kResident) {
    tile.read(p, row, weight_f32, true);
    squares = tile.squares, peak = tile.peak;
  } else {
    for (int chunk = threadIdx.x; chunk < p.chunks; chunk += stride) {
      tile = Tile<kAligned>(p, chunk, exists);
      tile.read(p, row, weight_f32, false);
      squares += tile.squares, peak = fmaxf(peak, tile.peak);
    }
  }

  float factor = fast_rsqrt(fmaf(reduce_row(squares, Sum{}), p.inverse_width, p.eps));
  if constexpr (kQuant) {
    if (!p.scale) {
      scale = fmaxf(reduce_row(peak, Max{}) * factor * (1 / kLargestE4m3), kSmallestScale);
      const u32 bits = __float_as_uint(scale);
      store_if<4>(exists && threadIdx.x == 0, row.of[kRowScale], &bits);
    }
    factor *= fast_reciprocal(scale);
  }

  if constexpr (kResident) {
    tile.write(row, factor);
  } else {
    for (int chunk = threadIdx.x; chunk < p.chunks; chunk += stride) {
      tile = Tile<kAligned>(p, chunk, exists);
      tile.read(p, row, weight_f32, true);
      tile.write(row, factor);
    }
  }
}

JK_KERNEL(aligned, NormParams, kMaxThreads, rmsnorm<true, false>)
JK_KERNEL(aligned_f32_weight, NormParams, kMaxThreads, rmsnorm<true, true>)
JK_KERNEL(unaligned, NormParams, kMaxThreads, rmsnorm<false, false>)

}  // namespace jk
