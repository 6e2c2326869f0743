// Every norm over rows: the order of its stages, and the reductions between them.
#include <jit_kernel/device/cluster.cuh>

#include "tile.cuh"

namespace jk {

enum class RowSize { small, medium, large };

constexpr RowSize kRowSize = RowSize::JIT_ROW_SIZE;
constexpr int kChunks = JIT_CHUNKS;  // per thread at a time
constexpr int kMaxThreads = JIT_MAX_THREADS;

template <class Op, bool kCluster>
using Reduction = Choose<kCluster, ClusterReduction<Op, kMaxThreads / kWarp>, RowReduction<Op, kMaxThreads / kWarp>>;

// Each reduction needs a type of its own.
struct CentredSum : Sum {};
struct CentredSquares : Sum {};

template <Access kAccess, bool kMixedTypes>
__device__ __forceinline__ Float32Operands float32_operands(const Params& p) {
  if (kAccess == Access::vectors && !kMixedTypes) return {};
  return kExtended ? p.f32 : Float32Operands{kAccess == Access::vectors || p.f32.weight};
}

// Has L2 fetch a later row, a cache line for each thread. The gated and float8 norms fill the memory bus without it.
__device__ __forceinline__ void prefetch_ahead(const Params& p, const Row<kTensors>& row, i64 number) {
  if (!p.rows_ahead) return;
  const u32 line = threadIdx.x * 128;
  const bool wanted = number + p.rows_ahead < p.rows.count && line < p.width * sizeof(T);
  const auto fetch = [&](NormTensor tensor) {
    const i64 stride = p.rows.inner_dims ? p.rows.inner[0].stride[tensor] : p.rows.outer_stride[tensor];
    ptx::prefetch_l2_if(wanted, row.of[tensor] + p.rows_ahead * stride + line);
  };
  fetch(kInput);
  if constexpr (kAdd) fetch(kResidual);
}

// In decode a small row has a block to itself. The warps of a larger one are dealt out over a cluster, since one SM's
// link to L2 would be the limit.
enum class Shape { any, decode, cluster };

template <Access kAccess, bool kMixedTypes = false, Shape kShape = Shape::any>
__device__ __forceinline__ void norm(const Params& p) {
  constexpr bool kDecode = kShape != Shape::any, kCluster = kShape == Shape::cluster;
  // A row that is not held in registers is read again, from L2, after each reduction.
  constexpr bool kHeld = kRowSize != RowSize::large;
  constexpr int kCount = kHeld || kAccess != Access::scalars ? kChunks : 1;
  const i64 number = kDecode ? blockIdx.y : i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const u32 thread = kCluster ? blockIdx.x * blockDim.x + threadIdx.x : threadIdx.x;
  const u32 threads = kCluster ? p.threads : blockDim.x;
  const bool exists = kCluster ? thread < threads : kDecode || number < p.rows.count;
  const Row<kTensors> row = find_row<kDecode>(p.rows, number);
  const Float32Operands f32 = float32_operands<kAccess, kMixedTypes>(p);
  const Reduction<Sum, kCluster> sum;
  const Reduction<Max, kCluster> largest(kQuant);
  const Reduction<CentredSum, kCluster> sum_centred(kCentred);
  const Reduction<CentredSquares, kCluster> sum_squares(kCentred);
  if constexpr (kCluster) ptx::cluster_arrive();
  if constexpr (!kDecode && !kGated && !kQuant) prefetch_ahead(p, row, number);
  Tile<kAccess, kCount> held(p, row, f32, thread, threads, exists);
  if constexpr (kShape == Shape::decode) held.prefetch(number == 0);
  held.prepare(sum.address(), p.eps);
  float total = 0, centred = 0, squares = 0, peak = 0;
  RowStatistics statistics;
  enum Pass { kFirst, kCentring, kLast };
  const auto sweep = [&](Pass pass) {
    // Thousands of float32 additions in a row would lose digits, so runs of tiles are summed apart.
    constexpr int kRun = 64;
#pragma unroll 1
    for (int first = 0; first < p.chunks;) {
      float run_total = 0, run_centred = 0, run_squares = 0;
#pragma unroll 1
      for (const int end = first + kRun * kChunks * threads; first < end && first < p.chunks;
           first += kCount * threads) {
        Tile<kAccess, kCount> tile(p, row, f32, first + thread, threads, exists);
        tile.read(pass == kLast, run_total);
        if (kCentred && pass != kFirst) tile.centre(statistics.mean, run_centred, run_squares);
        if (!kCentred && (kQuant || pass == kLast)) tile.weigh();
        if (kQuant && pass == kFirst) peak = tile.peak(peak);
        if (pass == kLast) tile.write(statistics);
      }
      total += run_total, centred += run_centred, squares += run_squares;
    }
  };

  wait_for_inputs(p.pdl);
  statistics.scale = load_float_if(kQuant && p.scale, p.scale, 1.0f);
  if constexpr (kHeld) {
    held.read(true, total);
    if constexpr (!kCentred && kAccess == Access::vectors) held.weigh();
  } else {
    sweep(kFirst);
  }
  if constexpr (kCluster) ptx::cluster_wait();
  if constexpr (kCentred) {
    // The variance is taken about the mean, since the mean's square would cancel most of its digits.
    statistics.mean = sum(total) * p.inverse_width;
    kHeld ? held.centre(statistics.mean, centred, squares) : sweep(kCentring);
    // A Newton step makes this division exact for a constant row, which then comes out as zeros however large it is.
    const float rest = sum_centred(centred), guess = rest * p.inverse_width;
    const float error = statistics.mean_error = fmaf(fmaf(-guess, p.width, rest), p.inverse_width, guess);
    // Fused, the error's square cannot overflow and turn an infinite variance into NaN.
    statistics.factor = ptx::rsqrt(fmaxf(fmaf(-error, error, sum_squares(squares) * p.inverse_width), 0) + p.eps);
  } else {
    statistics.factor = ptx::rsqrt(fmaf(sum(total), p.inverse_width, p.eps));
    if constexpr (kHeld && kAccess != Access::vectors) held.weigh();
  }
  if constexpr (kQuant) {
    if (!p.scale && !(kExtended && p.group_shift)) {
      peak = largest(kHeld ? held.peak(0) : peak) * statistics.factor;
      const ScaleLayout layout = kExtended ? p.scales : ScaleLayout{};
      statistics.scale = scale_for(peak, layout);
      store_scale(exists && thread == 0, row.of[kFloat8Scales], 0, statistics.scale, layout);
    }
    if constexpr (!kExtended) statistics.factor *= ptx::reciprocal(statistics.scale);
  }
  if constexpr (kHeld) {
    held.write(statistics);
  } else {
    sweep(kLast);
  }
}

JK_KERNEL(JK_NAME(cluster), Params, kMaxThreads / 2,
          if constexpr (JIT_DECODES && has_clusters(JIT_KERNEL_ARCH) && kRowSize != RowSize::small)
              norm<Access::vectors, false, Shape::cluster>)
JK_KERNEL(JK_NAME(decode), Params, kMaxThreads,
          if constexpr (JIT_DECODES && kRowSize == RowSize::small) norm<Access::vectors, false, Shape::decode>)
JK_KERNEL_IN_REGISTERS(JIT_REGISTERS, JK_NAME(aligned), Params, kExtended ? kThreadsPerSm<JIT_REGISTERS> : kMaxThreads,
                       norm<Access::vectors>)
JK_KERNEL(JK_NAME(mixed_types), Params, kMaxThreads, norm<Access::vectors, true>)
JK_KERNEL(JK_NAME(unaligned), Params, kMaxThreads, norm<Access::scalars>)
JK_KERNEL(JK_NAME(odd_width), Params, kMaxThreads, norm<Access::striped>)

}  // namespace jk
