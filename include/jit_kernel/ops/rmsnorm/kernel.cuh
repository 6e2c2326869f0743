// RMSNorm over rows, with an optional residual add before it and float8 quantisation after it.
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/cluster.cuh>
#include <jit_kernel/device/float8_scale.cuh>
#include <jit_kernel/device/reduce.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"

namespace jk {

enum class RowSize { small, medium, large };

using T = JIT_DTYPE;
constexpr bool kAdd = JIT_ADD;
constexpr bool kQuant = JIT_QUANT;
using Out = Choose<kQuant, e4m3, T>;
constexpr RowSize kRowSize = RowSize::JIT_ROW_SIZE;
constexpr int kChunks = JIT_CHUNKS;  // per thread at a time
constexpr int kMaxThreads = JIT_MAX_THREADS;
constexpr int N = kVector<T>;

// Which values make a chunk depends on the width alone, so a row is always summed in the same order.
enum class Access {
  vectors,
  scalars,  // the same chunks, where the row is not aligned
  striped,  // for a width that is no multiple of a vector
};

// The kCount chunks that a thread holds at one time.
template <Access kAccess, int kCount>
class Tile {
 public:
  __device__ __forceinline__ Tile(const NormParams& p, const Row<4>& row, u32 first_chunk, u32 threads, bool row_exists)
      : p_(p), row_(row) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const u32 chunk = first_chunk + c * threads;
      start_[c] = kAccess == Access::striped ? striped_start<N>(chunk) : chunk * N;
      span_[c] = {row_exists ? p.width - int(start_[c]) : 0, kAccess == Access::striped ? kWarp : 1};
    }
  }

  template <class... More>
  __device__ __forceinline__ void prepare(More... more) const {
    hoist_above_pdl_wait(at<T>(kInput, 0), at<T>(kAdd ? kResidual : kInput, kCount - 1), at<Out>(kOutput, 0),
                         span_[kCount - 1].room, more...);
  }

  // Loads the values, with the residual added, and adds their squares to `squares`.
  __device__ __forceinline__ void read(bool weight_f32, bool store_sum, float& squares) {
    Part input[kCount], residual[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      input[c].load(at<T>(kInput, c), span_[c]);
      if constexpr (kAdd) residual[c].load(at<T>(kResidual, c), span_[c]);
    }
#pragma unroll
    for (int c = 0; c < (kVectors ? kCount : 0); ++c) load_weight(c, weight_f32);
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      float chunk_squares = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        value_[c][i] = kAdd ? input[c][i] + residual[c][i] : input[c][i];
        chunk_squares = fmaf(value_[c][i], value_[c][i], chunk_squares);
      }
      squares += chunk_squares;
      if (kAdd && store_sum) Part::rounded(value_[c]).store(at<T>(kResidual, c), span_[c]);
    }
  }

  // Scalar weights take a register each, so they are loaded only now.
  __device__ __forceinline__ void weigh(bool weight_f32) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if constexpr (!kVectors) load_weight(c, weight_f32);
#pragma unroll
      for (int i = 0; i < N; ++i) value_[c][i] *= kQuant ? weight_[c][i] : weight_[c][i] + p_.weight_offset;
    }
  }

  __device__ __forceinline__ float peak(float so_far) const {
#pragma unroll
    for (int n = 0; n < kCount * N; ++n) so_far = ptx::max_or_nan(so_far, fabsf(value_[n / N][n % N]));
    return so_far;
  }

  __device__ __forceinline__ void write(float factor) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
#pragma unroll
      for (int i = 0; i < N; ++i) value_[c][i] *= factor;
      Chunk<Out, N, kVectors>::rounded(value_[c]).store(at<Out>(kOutput, c), span_[c]);
    }
  }

 private:
  static constexpr bool kVectors = kAccess == Access::vectors;
  using Part = Chunk<T, N, kVectors>;

  template <class Element>
  __device__ __forceinline__ char* at(NormTensor tensor, int c) const {
    return row_.of[tensor] + u64(start_[c]) * sizeof(Element);
  }

  __device__ __forceinline__ void load_weight(int c, bool f32) {
    weight_[c].load(p_.weight + u64(start_[c]) * value_size<T>(f32), span_[c], f32);
  }

  const NormParams& p_;
  const Row<4>& row_;
  Span span_[kCount];
  u32 start_[kCount];
  Part weight_[kCount];
  float value_[kCount][N];
};

template <class Op, bool kCluster>
using Reduction = Choose<kCluster, ClusterReduction<Op, kMaxThreads / kWarp>, RowReduction<Op, kMaxThreads / kWarp>>;

// With kCluster, a row's warps are dealt out over a cluster.
template <Access kAccess, bool kWeightF32 = false, bool kCluster = false>
__device__ __forceinline__ void rmsnorm(const NormParams& p) {
  // A row that is not held in registers is read twice, the second time from L2.
  constexpr bool kHeld = kRowSize != RowSize::large && kAccess != Access::scalars;
  constexpr int kCount = kAccess == Access::scalars ? 1 : kChunks;
  const i64 number = kCluster ? blockIdx.y : i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const u32 thread = kCluster ? blockIdx.x * blockDim.x + threadIdx.x : threadIdx.x;
  const u32 threads = kCluster ? p.threads : blockDim.x;
  const bool exists = kCluster ? thread < threads : number < p.rows.count;
  const Row<4> row = find_row(p.rows, number);
  const bool weight_f32 = kAccess == Access::vectors ? kWeightF32 : p.weight_f32;
  const Reduction<Sum, kCluster> sum;
  const Reduction<Max, kCluster> largest(kQuant);
  if constexpr (kCluster) ptx::cluster_arrive();
  Tile<kAccess, kCount> held(p, row, thread, threads, exists);
  held.prepare(sum.address(), p.eps);
  float squares = 0, peak = 0, factor;
  const auto sweep = [&](bool last) {
#pragma unroll 1
    for (int first = 0; first < p.chunks; first += kCount * threads) {
      Tile<kAccess, kCount> tile(p, row, first + thread, threads, exists);
      tile.read(weight_f32, last, squares);
      if (kQuant || last) tile.weigh(weight_f32);
      if (kQuant && !last) peak = tile.peak(peak);
      if (last) tile.write(factor);
    }
  };

  wait_for_inputs();
  float scale = load_float_if(kQuant && p.scale, p.scale, 1.0f);
  if constexpr (kHeld) {
    held.read(weight_f32, true, squares);
    if constexpr (kAccess == Access::vectors) held.weigh(weight_f32);
  } else {
    sweep(false);
  }
  if constexpr (kCluster) ptx::cluster_wait();
  factor = ptx::rsqrt(fmaf(sum(squares), p.inverse_width, p.eps));
  if constexpr (kHeld && kAccess != Access::vectors) held.weigh(weight_f32);
  if constexpr (kQuant) {
    if (!p.scale) {
      scale = ptx::max_or_nan(largest(kHeld ? held.peak(0) : peak) * factor * (1 / kLargestE4m3), kSmallestScale);
      const u32 bits = __float_as_uint(scale);
      store_if<4>(exists && thread == 0, row.of[kRowScale], &bits);
    }
    factor *= ptx::reciprocal(scale);
  }
  if constexpr (kHeld) {
    held.write(factor);
  } else {
    sweep(true);
  }
}

// At 64, an SM holds two of the largest blocks. The cap costs latency, as addresses get worked out twice.
constexpr int kRegisters = kAdd ? 32 * kChunks : kRowSize == RowSize::small ? 20 * kChunks : 64;

JK_KERNEL(JK_NAME(cluster), NormParams, kMaxThreads / 2,
          if constexpr (has_clusters(JIT_KERNEL_ARCH) && kMaxThreads > kMaxThreadsWithoutCluster)
              rmsnorm<Access::vectors, false, true>)
JK_KERNEL_IN_REGISTERS(kRegisters, JK_NAME(aligned), NormParams, kMaxThreads, rmsnorm<Access::vectors>)
JK_KERNEL(JK_NAME(f32_weight), NormParams, kMaxThreads, rmsnorm<Access::vectors, true>)
JK_KERNEL(JK_NAME(unaligned), NormParams, kMaxThreads, rmsnorm<Access::scalars>)
JK_KERNEL(JK_NAME(odd_width), NormParams, kMaxThreads, rmsnorm<Access::striped>)

}  // namespace jk
