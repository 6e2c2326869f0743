// Float8 quantisation of a row, or of its gated activation.
#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/float8_scale.cuh>
#include <jit_kernel/device/reduce.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
constexpr bool kGated = JIT_GATED;
constexpr int kValues = QuantizeParams::kValues;
constexpr int kBlock = QuantizeParams::kBlock, kRowBlock = QuantizeParams::kRowBlock;

// N neighbouring values on their way from the input to the output.
template <bool kAligned, int N = kValues>
struct Piece {
  const char *in, *up;
  char* out;
  Span span;
  Chunk<T, N, kAligned> loaded[2];
  float values[N];

  __device__ __forceinline__ void place(const QuantizeParams& p, const Row<3>& row, u32 chunk, bool row_exists) {
    span = {row_exists ? p.width - int(chunk * N) : 0};
    in = row.of[0] + u64(chunk) * N * sizeof(T);
    up = in + u64(p.width) * sizeof(T);
    out = row.of[1] + chunk * N;
  }

  __device__ __forceinline__ void load() {
    loaded[0].load(in, span);
    if constexpr (kGated) loaded[1].load(up, span);
  }

  // Works out the values, and returns the largest magnitude.
  __device__ __forceinline__ float evaluate() {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = kGated ? activate<Function::silu, T>(loaded[0][i]) * loaded[1][i] : loaded[0][i];
      peak = ptx::max_or_nan(peak, fabsf(values[i]));
    }
    return peak;
  }

  __device__ __forceinline__ void store(float scale) {
    const float factor = ptx::reciprocal(scale);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= factor;
    Chunk<e4m3, N, kAligned>::rounded(values).store(out, span);
  }
};

// With a given scale, or one for each group. Chunks are numbered through all rows, or in decode through each, so a
// group lies within a warp.
template <bool kAligned, int N, bool kDecode = false>
__device__ __forceinline__ void quantize_groups(const QuantizeParams& p) {
  // Within a row 32 bits are enough. With 64, ptxas works the address out again after the PDL wait.
  const u64 index = kDecode ? blockIdx.x * p.kDecodeBlock + threadIdx.x : u64(blockIdx.x) * kBlock + threadIdx.x;
  const auto [number, chunk] = kDecode ? Quotient<u64>{blockIdx.y, index} : divide(index, p.chunks);
  const Row<3> row = find_row<kDecode>(p.rows, number);
  Piece<kAligned, N> piece;
  piece.place(p, row, chunk, kDecode || number < p.rows.count);
  const int lanes = 1 << p.group_shift;
  hoist_above_pdl_wait(piece.in, piece.up, piece.out, row.of[2], piece.span.room);

  wait_for_inputs(p.pdl);
  const float given = load_float_if(p.scale != nullptr, p.scale, 1.0f);
  piece.load();
  float peak[] = {piece.evaluate()};
  share_peaks<N>(peak, lanes);
  const float scale = p.scale ? given : scale_for(peak[0], p.scales);
  piece.store(scale);
  const bool leads_group = !p.scale && piece.span.valid(0) && !(threadIdx.x & (lanes - 1));
  store_scale(leads_group, row.of[2], u32(chunk) >> p.group_shift, scale, p.scales);
}

// With a scale for each row. A block reads its row twice, the second time from cache.
template <bool kAligned>
__device__ __forceinline__ void quantize_rows(const QuantizeParams& p) {
  const Row<3> row = find_row(p.rows, blockIdx.x);
  const RowReduction<Max, kRowBlock / kWarp> largest;
  float peak = 0, scale;
  const auto sweep = [&](bool last) {
#pragma unroll 1
    for (u32 first = threadIdx.x; first * kValues < p.width; first += 2 * blockDim.x) {
      Piece<kAligned> pieces[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        pieces[c].place(p, row, first + c * blockDim.x, true);
        pieces[c].load();
      }
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        peak = ptx::max_or_nan(peak, pieces[c].evaluate());
        if (last) pieces[c].store(scale);
      }
    }
  };

  wait_for_inputs(p.pdl);
  sweep(false);
  scale = scale_for(largest(peak), p.scales);
  store_scale(threadIdx.x == 0, row.of[2], 0, scale, p.scales);
  sweep(true);
}

JK_KERNEL(JK_NAME(tiny), QuantizeParams, kBlock, quantize_groups<true, QuantizeParams::kTinyValues, true>)
JK_KERNEL(JK_NAME(decode), QuantizeParams, kBlock, quantize_groups<true, kValues, true>)
JK_KERNEL(JK_NAME(aligned), QuantizeParams, kBlock, quantize_groups<true, kValues>)
JK_KERNEL(JK_NAME(prefill), QuantizeParams, kBlock, quantize_groups<true, QuantizeParams::kPrefillValues>)
JK_KERNEL(JK_NAME(unaligned), QuantizeParams, kBlock, quantize_groups<false, kValues>)
JK_KERNEL(JK_NAME(rows), QuantizeParams, kRowBlock, quantize_rows<true>)
JK_KERNEL(JK_NAME(rows_unaligned), QuantizeParams, kRowBlock, quantize_rows<false>)

}  // namespace jk
