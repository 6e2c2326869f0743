#include <jit_kernel/host/rows.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Norm : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& weight, double eps, Pdl pdl,
           const Tensor& given_out, const Tensor& residual, const Tensor& scale, const Tensor& scale_out,
           double weight_offset) {
    // Rows of no width still get their scales.
    if (input.numel() == 0 && (!scale_out || scale_out.numel() == 0)) return;
    const Tensor& out = given_out ? given_out : input;
    const int width = input.size(-1), vector = 16 / input.itemsize();
    const bool whole = width % vector == 0;
    NormParams p{
        .weight = weight.data,
        .scale = scale.data,
        .width = width,
        .chunks = int(whole ? width / vector : striped_chunks(width, vector)),
        .inverse_width = width ? 1.0f / width : 0,
        .eps = width ? float(eps) : 1,
        .weight_offset = float(weight_offset),
        .weight_f32 = !same_dtype(weight, input),
    };
    const bool vectors =
        input.is_aligned(vector) && residual.is_aligned(vector) && weight.is_aligned(vector) && out.is_aligned(vector);
    Entry& chosen = !whole ? odd_width_ : !vectors ? unaligned_ : p.weight_f32 ? f32_weight_ : aligned_;
    for_rows({&input, &out, &residual, &scale_out}, p.rows, [&] {
      const LaunchShape shape = shape_for(p.chunks, p.rows.count);
      p.threads = shape.block.x;
      const bool spreads = &chosen == &aligned_ && p.threads > kMaxThreadsWithoutCluster && p.rows.count <= kDecodeRows;
      if (!(spreads && launch_clusters(target, shape, p, pdl))) launch(chosen, target, shape, p, pdl);
    });
  }

 private:
  static constexpr int kNarrowBlock = 128;
  static constexpr int kDecodeRows = 128;

  // Narrow rows share a block, each within a warp. A wider row has a block to itself.
  LaunchShape shape_for(int chunks, i64 rows) const {
    const int needed = ceil_div(chunks, chunks_per_thread_);
    if (needed > kWarp) return {rows, needed < max_threads_ ? ceil_div(needed, kWarp) * kWarp : max_threads_};
    int lanes = 1;
    while (lanes < needed) lanes *= 2;
    return {ceil_div(rows, kNarrowBlock / lanes), {lanes, kNarrowBlock / lanes}};
  }

  // Deals each block's warps out over a cluster. False if the GPU, or the stream's share of it, cannot hold one.
  bool launch_clusters(const Target& target, const LaunchShape& whole, NormParams& p, Pdl pdl) {
    // Under graph capture a green context would refuse the cluster only at replay.
    if (!has_clusters(arch()) || driver::is_in_green_context(target.stream)) return false;
    const int parts = whole.grid.x <= kDecodeRows / 2 ? 4 : 2;
    const LaunchShape shape{
        .grid = {parts, whole.grid.x}, .block = ceil_div(whole.block.x, parts * kWarp) * kWarp, .cluster = parts};
    void* arguments[] = {&p};
    const driver::Status status = try_launch(cluster_, target, shape, arguments, pdl);
    if (status == driver::kInvalidClusterSize) return false;
    check_launch(status, cluster_, shape);
    return true;
  }

  const int chunks_per_thread_ = macro("CHUNKS"), max_threads_ = macro("MAX_THREADS");
  Entry cluster_ = entry("cluster"), aligned_ = entry("aligned"), f32_weight_ = entry("f32_weight");
  Entry unaligned_ = entry("unaligned"), odd_width_ = entry("odd_width");
};

JK_LAUNCHER(Norm)

}  // namespace jk
