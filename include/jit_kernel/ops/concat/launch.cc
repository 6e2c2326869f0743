#include <jit_kernel/host/rows.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Concat : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& out, const Tensor& left, const Tensor& right, Pdl pdl) {
    if (out.numel() == 0) return;
    const i64 bytes = out.size(-1) * out.itemsize(), left_bytes = left.size(-1) * out.itemsize();
    const u64 bits = out.row_address_bits() | left.row_address_bits() | right.row_address_bits() | bytes | left_bytes;
    const int unit = bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : bits % 2 == 0 ? 2 : 1;
    // Its threads are so light that a GPU holds about four times the usual work.
    const bool single = unit == 16 && is_small_launch(out.numel() * out.itemsize() / 64);
    Entry& chosen = single ? decode_ : unit == 16 ? by_16_ : unit == 4 ? by_4_ : unit == 2 ? by_2_ : by_1_;
    ConcatParams p{.width = make_divisor<u64>(bytes / unit), .left_width = u64(left_bytes / unit)};
    for_rows({&out, &left, &right}, p.rows, [&] {
      const i64 blocks = ceil_div(p.rows.count * p.width.value, p.kBlock * (single ? 1 : p.kPrefillUnits));
      launch(chosen, target, {blocks, p.kBlock}, p, pdl);
    });
  }

 private:
  Entry decode_ = entry("decode"), by_16_ = entry("by_16"), by_4_ = entry("by_4"), by_2_ = entry("by_2"),
        by_1_ = entry("by_1");
};

JK_LAUNCHER(Concat)

}  // namespace jk
