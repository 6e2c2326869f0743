#include <jit_kernel/host/rows.h>
#include <jit_kernel/runtime/launcher.h>

#include <algorithm>
#include <bit>

#include "params.h"

namespace jk {

class Quantize : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& scale, const Tensor& out, const Tensor& scale_out,
           OptionalInt group_size, Pdl pdl) {
    constexpr int kValues = QuantizeParams::kValues;
    // Rows of no width still get their scales.
    if (out.numel() == 0 && (!scale_out || scale_out.numel() == 0)) return;
    const int width = out.size(-1), chunks = std::max<i64>(ceil_div(width, kValues), 1);
    QuantizeParams p{.scale = scale.data, .width = width, .chunks = make_divisor<u64>(chunks)};
    p.scales = as_scale_layout(scale_out, width, group_size);
    if (group_size.given) p.group_shift = std::countr_zero(u64(group_size.value / kValues));
    const bool aligned = width % kValues == 0 && input.is_aligned(kValues) && out.is_aligned(kValues);
    for_rows({&input, &out, &scale_out}, p.rows, [&] {
      if (scale_out && !group_size.given) {
        const i64 threads = std::min<i64>(ceil_div(chunks, 2 * kWarp) * kWarp, p.kRowBlock);
        return launch(aligned ? rows_ : rows_unaligned_, target, {p.rows.count, threads}, p, pdl);
      }
      const i64 total = p.rows.count * chunks;
      const bool prefill = aligned && !is_small_launch(total);
      const i64 blocks = ceil_div(total, p.kBlock * (prefill ? p.kPrefillChunks : 1));
      launch(prefill ? prefill_ : aligned ? decode_ : unaligned_, target, {blocks, p.kBlock}, p, pdl);
    });
  }

 private:
  Entry decode_ = entry("decode"), prefill_ = entry("prefill"), unaligned_ = entry("unaligned");
  Entry rows_ = entry("rows"), rows_unaligned_ = entry("rows_unaligned");
};

JK_LAUNCHER(Quantize)

}  // namespace jk
