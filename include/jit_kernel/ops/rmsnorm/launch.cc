#include <jit_kernel/host/python.h>
#include <jit_kernel/host/rows.h>

#include "params.h"

namespace jk {

constexpr i64 kMaxWidth = 1 << 27;
constexpr int kNarrowBlock = 128;
constexpr int kFewRows = 128;

// Narrow rows share a block, each within a warp. A wider row has a block to itself.
LaunchShape shape_for(int chunks, i64 rows) {
  const int needed = ceil_div(chunks, kChunks);
  if (needed > kWarp) return {rows, needed < kMaxThreads ? int(ceil_div(needed, kWarp)) * kWarp : kMaxThreads};
  int lanes = 1;
  while (lanes < needed) lanes *= 2;
  return {ceil_div(rows, kNarrowBlock / lanes), lanes, kNarrowBlock / lanes};
}

// Deals each block's warps out over a cluster.
LaunchShape spread(LaunchShape shape) {
  const int parts = shape.blocks <= kFewRows / 2 ? 4 : 2;
  return {parts, int(ceil_div(shape.threads_x, parts * kWarp)) * kWarp, 1, shape.blocks, parts};
}

void run(const Tensor& input, const Tensor& residual, const Tensor& weight, double weight_offset, double eps,
         const Tensor& out, const Tensor& scale, const Tensor& scale_out, Pdl pdl) {
  static Entry few{"few_rows"}, aligned{"aligned"}, f32_weight{"f32_weight"};
  static Entry unaligned{"unaligned"}, odd_width{"odd_width"};
  constexpr int N = kVector<T>;
  JK_REQUIRE(input.is<T>() && input.has_dense_rows() && input.size(-1) <= kMaxWidth);
  const int width = input.size(-1);
  const bool whole = width % N == 0;
  const int chunks = whole ? width / N : striped_chunks<N>(width);
  JK_REQUIRE(kRowSize == RowSize::large || chunks <= kChunks * kMaxThreads);
  JK_REQUIRE(is_parameter<T>(weight, 1) && weight.size(0) == width && eps >= 0 && __builtin_isfinite(eps));
  JK_REQUIRE(out.is<Out>() && has_rows(out, input, width));
  JK_REQUIRE(same_device(input, residual, weight, out, scale, scale_out));
  JK_REQUIRE(is_writable(out, weight, residual, scale, scale_out) && same_or_apart(out, input));
  if constexpr (kAdd) {
    JK_REQUIRE(residual.is<T>() && has_rows(residual, input, width));
    JK_REQUIRE(is_writable(residual, input, weight, scale, scale_out));
  }
  if constexpr (kQuant) {
    JK_REQUIRE(scale ? scale.is<float>() && scale.numel() == 1 && !scale_out
                     : scale_out.is<float>() && has_rows(scale_out, input, 1) && is_writable(scale_out, input, weight));
  }
  if (input.numel() == 0) return;

  NormParams p{
      .weight = weight.data,
      .scale = scale.data,
      .width = width,
      .chunks = chunks,
      .inverse_width = 1.0f / width,
      .eps = float(eps),
      .weight_offset = float(weight_offset),
      .weight_f32 = !weight.is<T>(),
  };
  const bool vectors = input.is_aligned(N) && residual.is_aligned(N) && weight.is_aligned(N) && out.is_aligned(N);
  for_rows({&input, &out, &residual, &scale_out}, p.rows, [&] {
    const LaunchShape shape = shape_for(chunks, p.rows.count);
    p.threads = shape.threads_x;
    Entry& entry = !whole ? odd_width : !vectors ? unaligned : p.weight_f32 ? f32_weight : aligned;
    if (kHasClusters && &entry == &aligned && p.threads > kMostUnspread && p.rows.count <= kFewRows) {
      launch(few, input.device, spread(shape), p, pdl);
    } else {
      launch(entry, input.device, shape, p, pdl);
    }
  });
}

template <int kWeightOffset>
void rmsnorm(const Tensor& input, const Tensor& weight, double eps, const Tensor& out, Pdl pdl) {
  run(input, {}, weight, kWeightOffset, eps, out, {}, {}, pdl);
}

template <int kWeightOffset>
void fused_add_rmsnorm(const Tensor& input, const Tensor& residual, const Tensor& weight, double eps, Pdl pdl) {
  run(input, residual, weight, kWeightOffset, eps, input, {}, {}, pdl);
}

inline void rmsnorm_quant(const Tensor& input, const Tensor& weight, const OptionalTensor& scale, double eps,
                          const Tensor& out, const OptionalTensor& scale_out, Pdl pdl) {
  run(input, {}, weight, 0, eps, out, scale, scale_out, pdl);
}

inline void fused_add_rmsnorm_quant(const Tensor& input, const Tensor& residual, const Tensor& weight,
                                    const OptionalTensor& scale, double eps, const Tensor& out,
                                    const OptionalTensor& scale_out, Pdl pdl) {
  run(input, residual, weight, 0, eps, out, scale, scale_out, pdl);
}

}  // namespace jk

#if JIT_ADD && JIT_QUANT
JK_EXPORT(fused_add_rmsnorm_quant, jk::fused_add_rmsnorm_quant)
#elif JIT_QUANT
JK_EXPORT(rmsnorm_quant, jk::rmsnorm_quant)
#elif JIT_ADD
JK_EXPORT(fused_add_rmsnorm, jk::fused_add_rmsnorm<0>)
JK_EXPORT(gemma_fused_add_rmsnorm, jk::fused_add_rmsnorm<1>)
#else
JK_EXPORT(rmsnorm, jk::rmsnorm<0>)
JK_EXPORT(gemma_rmsnorm, jk::rmsnorm<1>)
#endif
