#include <jit_kernel/host/python.h>
#include <jit_kernel/host/rows.h>

#include "params.h"

namespace jk {

struct Form {
  Entry entry;
  int bytes;   // in one access; 0 for striped values
  int chunks;  // for each thread
};

// `address_bits` are those of all rows' starts and ends.
Form& form_for(u64 address_bits, DLDevice device) {
  static Form by_16{{"by_16"}, 16, 1}, by_8{{"by_8"}, 8, 1}, by_8_twice{{"by_8_twice"}, 8, 2};
  static Form by_4_twice{{"by_4_twice"}, 4, 2}, unaligned{{"unaligned"}, 0, 1};
  if (address_bits % 8) return kHasUnaligned && address_bits % 4 ? unaligned : by_4_twice;
  if (kGated && !has_fast_memory(device)) return by_8;
  return address_bits % 16 ? by_8_twice : by_16;
}

void activation(const Tensor& input, const Tensor& out, Pdl pdl) {
  JK_REQUIRE(input.is<T>() && input.has_dense_rows() && (!kGated || input.size(-1) % 2 == 0));
  const i64 width = input.size(-1) / (kGated ? 2 : 1);
  JK_REQUIRE(out.is<T>() && has_rows(out, input, width) && same_device(input, out) && is_writable(out));
  // A thread reads a gate before it writes the same place, so `out` may be the input's first half.
  Tensor gates = input;
  gates.shape = out.shape;
  JK_REQUIRE(same_view(out, gates) || !overlap(out, input));
  if (out.numel() == 0) return;

  Form& form = form_for(input.row_address_bits() | out.row_address_bits() | width * sizeof(T), input.device);
  const i64 chunks = form.bytes ? width * sizeof(T) / form.bytes : striped_chunks<kVector<T>>(width);
  ActivationParams p{width, make_divisor<u64>(chunks)};
  for_rows({&input, &out}, p.rows, [&] {
    launch(form.entry, input.device, {ceil_div(p.rows.count * chunks, kBlock * form.chunks), kBlock}, p, pdl);
  });
}

}  // namespace jk

JK_EXPORT(activation, jk::activation)
