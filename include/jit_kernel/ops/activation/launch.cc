#include <jit_kernel/host/rows.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Activation : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& out, Pdl pdl, const Tensor& up) {
    if (out.numel() == 0) return;
    const u64 address_bits = input.row_address_bits() | out.row_address_bits() | out.size(-1) * out.itemsize();
    if (!up) return launch_on({&input, &out}, choose(address_bits), address_bits % 8 == 0, target, pdl);
    Access& access = (address_bits | up.row_address_bits()) % 16 ? apart_unaligned_ : apart_;
    launch_on({&input, &out, &up}, access, false, target, pdl);
  }

 private:
  struct Access {
    Entry entry;
    int bytes;   // in one access; 0 for striped values
    int chunks;  // for each thread
  };

  template <int kTensors>
  void launch_on(const Tensor* const (&tensors)[kTensors], Access& access, bool fits_decode, const Target& target,
                 Pdl pdl) {
    const i64 width = tensors[1]->size(-1), itemsize = tensors[1]->itemsize();
    ActivationParams<kTensors> p{.width = width};
    for_rows(tensors, p.rows, [&] {
      if (fits_decode && is_decode(p.rows)) {
        p.chunks.value = width * itemsize / 8;
        const Dim3 grid{ceil_div(p.chunks.value, kActivationDecodeBlock), p.rows.count};
        return launch(decode_, target, {grid, kActivationDecodeBlock}, p, pdl);
      }
      const i64 chunks = access.bytes ? width * itemsize / access.bytes : striped_chunks(width, 16 / itemsize);
      p.chunks = make_divisor<u64>(chunks);
      const i64 blocks = ceil_div(p.rows.count * chunks, kActivationBlock * access.chunks);
      launch(access.entry, target, {blocks, kActivationBlock}, p, pdl);
    });
  }

  // `address_bits` are those of all rows' starts and ends.
  Access& choose(u64 address_bits) {
    if (address_bits % 8) return address_bits % 4 ? unaligned_ : by_4_twice_;
    if (prefers_8_bytes_) return by_8_;
    return address_bits % 16 ? by_8_twice_ : by_16_;
  }

  const bool prefers_8_bytes_ = macro("GATED") && !has_fast_memory();
  Entry decode_ = entry("decode");
  Access by_16_{entry("by_16"), 16, 1}, by_8_{entry("by_8"), 8, 1}, by_8_twice_{entry("by_8_twice"), 8, 2};
  Access by_4_twice_{entry("by_4_twice"), 4, 2}, unaligned_{entry("unaligned"), 0, 1};
  Access apart_{entry("apart"), 16, 1}, apart_unaligned_{entry("apart_unaligned"), 0, 1};
};

JK_LAUNCHER(Activation)

}  // namespace jk
