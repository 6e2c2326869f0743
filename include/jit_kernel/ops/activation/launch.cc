#include <jit_kernel/host/rows.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Activation : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& out, Pdl pdl) {
    if (out.numel() == 0) return;
    const i64 width = out.size(-1), bytes = width * out.itemsize();
    Access& access = choose(input.row_address_bits() | out.row_address_bits() | bytes);
    const i64 chunks = access.bytes ? bytes / access.bytes : striped_chunks(width, 16 / out.itemsize());
    ActivationParams p{width, make_divisor<u64>(chunks)};
    for_rows({&input, &out}, p.rows, [&] {
      launch(access.entry, target, {ceil_div(p.rows.count * chunks, p.kBlock * access.chunks), p.kBlock}, p, pdl);
    });
  }

 private:
  struct Access {
    Entry entry;
    int bytes;   // in one access; 0 for striped values
    int chunks;  // for each thread
  };

  // `address_bits` are those of all rows' starts and ends.
  Access& choose(u64 address_bits) {
    if (address_bits % 8) return address_bits % 4 ? unaligned_ : by_4_twice_;
    if (prefers_8_bytes_) return by_8_;
    return address_bits % 16 ? by_8_twice_ : by_16_;
  }

  const bool prefers_8_bytes_ = macro("GATED") && !has_fast_memory();
  Access by_16_{entry("by_16"), 16, 1}, by_8_{entry("by_8"), 8, 1}, by_8_twice_{entry("by_8_twice"), 8, 2};
  Access by_4_twice_{entry("by_4_twice"), 4, 2}, unaligned_{entry("unaligned"), 0, 1};
};

JK_LAUNCHER(Activation)

}  // namespace jk
