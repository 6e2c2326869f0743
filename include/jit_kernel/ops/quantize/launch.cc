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
    // Rows of no width still get their scales.
    if (out.numel() == 0 && (!scale_out || scale_out.numel() == 0)) return;
    const int width = out.size(-1);
    const auto fits = [&](int values) {
      return width % values == 0 && input.is_aligned(values) && out.is_aligned(values);
    };
    QuantizeParams p{.scale = scale.data, .width = width, .scales = as_scale_layout(scale_out, width, group_size)};
    const bool by_row = scale_out && !group_size.given, aligned = fits(p.kValues);
    for_rows({&input, &out, &scale_out}, p.rows, [&] {
      const bool decode = aligned && is_decode(p.rows), prefill = !by_row && !decode && fits(p.kPrefillValues);
      const bool tiny = decode && !by_row && p.rows.count * width <= kTinyElements;
      const int values = prefill ? p.kPrefillValues : tiny ? p.kTinyValues : p.kValues;
      const int chunks = std::max<i64>(ceil_div(width, values), 1);
      if (group_size.given) p.group_shift = std::countr_zero(u64(group_size.value / values));
      if (by_row) {
        const i64 threads = std::min<i64>(ceil_div(chunks, 2 * kWarp) * kWarp, p.kRowBlock);
        return launch(aligned ? rows_ : rows_unaligned_, target, {p.rows.count, threads}, p, pdl);
      }
      if (decode) {
        const Dim3 grid = {ceil_div(chunks, p.kDecodeBlock), p.rows.count};
        return launch(tiny ? tiny_ : decode_, target, {grid, p.kDecodeBlock}, p, pdl);
      }
      p.chunks = make_divisor<u64>(chunks);
      Entry& chosen = prefill ? prefill_ : aligned ? aligned_ : unaligned_;
      launch(chosen, target, {ceil_div(p.rows.count * chunks, p.kBlock), p.kBlock}, p, pdl);
    });
  }

 private:
  static constexpr i64 kTinyElements = 1 << 16;

  Entry tiny_ = entry("tiny"), decode_ = entry("decode"), prefill_ = entry("prefill"), aligned_ = entry("aligned");
  Entry unaligned_ = entry("unaligned"), rows_ = entry("rows"), rows_unaligned_ = entry("rows_unaligned");
};

JK_LAUNCHER(Quantize)

}  // namespace jk
