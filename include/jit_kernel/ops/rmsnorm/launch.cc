#include <jit_kernel/host/rows.h>
#include <jit_kernel/runtime/launcher.h>

#include <bit>

#include "params.h"

namespace jk {

class Norm : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  // `scale` is that of the float8 output where there is one, and else that of the modulation.
  void run(const Target& target, const Tensor& input, const Tensor& weight, double eps, Pdl pdl,
           const Tensor& given_out, const Tensor& residual, const Tensor& scale, const Tensor& scale_out,
           double weight_offset, const Tensor& bias, const Tensor& gate, const Tensor& shift,
           const Tensor& given_residual_out, const Tensor& norm_out, OptionalInt group_size, bool sigmoid) {
    // Rows of no width still get their scales.
    if (input.numel() == 0 && (!scale_out || scale_out.numel() == 0)) return;
    const Tensor& out = given_out ? given_out : input;
    const Tensor& residual_out = given_residual_out ? given_residual_out : residual;
    const Tensor none, &modulation = quantizes_ ? none : scale;
    const int width = input.size(-1), vector = 16 / input.itemsize();
    const auto is_f32 = [&](const Tensor& operand) { return operand && !same_dtype(operand, input); };
    const Float32Operands f32{is_f32(weight), is_f32(bias),       is_f32(residual),
                              is_f32(gate),   is_f32(modulation), is_f32(shift)};
    const bool whole = width % vector == 0;
    bool vectors = true;
    for (const Tensor* each :
         {&input, &out, &residual, &residual_out, &weight, &bias, &gate, &modulation, &shift, &norm_out}) {
      vectors = vectors && (!*each || each->is_aligned(vector));
    }
    Entry& chosen = !whole ? odd_width_ : !vectors ? unaligned_ : f32.any() ? mixed_types_ : aligned_;

    const auto launch_on = [&]<int kTensors>(const Tensor* const(&tensors)[kTensors]) {
      NormParams<kTensors> p{
          .pdl = {.is_off = !pdl.wanted},
          .weight = weight.data,
          .scale = quantizes_ ? scale.data : nullptr,
          .width = width,
          .chunks = int(whole ? width / vector : striped_chunks(width, vector)),
          .inverse_width = width ? 1.0f / width : 0,
          .eps = width ? float(eps) : 1,
          .weight_offset = float(weight_offset),
          .f32 = f32,
          .bias = bias.data,
          .scales = as_scale_layout(scale_out, width, group_size),
          .group_shift = group_size.given ? std::countr_zero(u64(group_size.value / vector)) : 0,
          .sigmoid = sigmoid,
      };
      for_rows(tensors, p.rows, [&] {
        LaunchShape shape = shape_for(p.chunks, 1 << p.group_shift, p.rows.count);
        p.threads = shape.block.x;
        if (&chosen == &unaligned_ && stripes_unaligned_rows(quantizes_, extended_))
          shape = shape_for(p.chunks, kWarp, p.rows.count);
        if (p.threads > kWarp && are_evenly_spaced(p.rows, kInput) && are_evenly_spaced(p.rows, kResidual))
          p.rows_ahead = prefetch_distance(p.rows.count, i64(width) * input.itemsize() * (residual ? 2 : 1));
        if (decodes_ && &chosen == &aligned_ && is_decode(p.rows) && p.threads > kWarp) {
          if (is_small_) return launch(decode_, target, {{1, p.rows.count}, p.threads}, p, pdl);
          if (launch_clusters(target, shape, &p, pdl)) return;
        }
        launch(chosen, target, shape, p, pdl);
      });
    };
    if (!extended_) return launch_on({&input, &out, &residual, &scale_out});
    launch_on({&input, &out, &residual, &scale_out, &residual_out, &gate, &modulation, &shift, &norm_out});
  }

 private:
  static constexpr int kNarrowBlock = 128;

  // Narrow rows share a block, each within a warp and on `lanes` threads or more. A wider row has a block to itself.
  LaunchShape shape_for(int chunks, int lanes, i64 rows) const {
    const int needed = ceil_div(chunks, chunks_per_thread_);
    if (needed > kWarp) return {rows, needed < max_threads_ ? ceil_div(needed, kWarp) * kWarp : max_threads_};
    while (lanes < needed) lanes *= 2;
    return {ceil_div(rows, kNarrowBlock / lanes), {lanes, kNarrowBlock / lanes}};
  }

  // Splits each row across a thread-block cluster. False if the GPU, or the stream's share of it, cannot hold one.
  bool launch_clusters(const Target& target, const LaunchShape& whole, void* params, Pdl pdl) {
    // Under graph capture a green context would refuse the cluster only at replay.
    if (!has_clusters(arch()) || target.is_emulated() || driver::is_in_green_context(target.stream)) return false;
    const int parts = whole.grid.x <= 64 ? 4 : 2;
    const LaunchShape shape{
        .grid = {parts, whole.grid.x}, .block = ceil_div(whole.block.x, parts * kWarp) * kWarp, .cluster = parts};
    const driver::Status status = try_launch(cluster_, target, shape, &params, pdl);
    if (status == driver::kInvalidClusterSize) return false;
    check_launch(status, cluster_, shape);
    return true;
  }

  const int chunks_per_thread_ = macro("CHUNKS"), max_threads_ = macro("MAX_THREADS");
  const bool quantizes_ = macro("QUANT"), decodes_ = macro("DECODES");
  const bool extended_ = !macro_is("STAGES", "basic"), is_small_ = macro_is("ROW_SIZE", "small");
  Entry cluster_ = entry("cluster"), decode_ = entry("decode"), aligned_ = entry("aligned");
  Entry mixed_types_ = entry("mixed_types"), unaligned_ = entry("unaligned"), odd_width_ = entry("odd_width");
};

JK_LAUNCHER(Norm)

}  // namespace jk
