#include <jit_kernel/host/python.h>
#include <jit_kernel/host/rows.h>

#include "params.h"

namespace jk {

void activation(const Tensor& input, const Tensor& out, Pdl pdl) {
  static Entry by_16{"by_16"}, by_8{"by_8"}, by_4{"by_4"}, unaligned{"unaligned"};
  constexpr int N = kVector<T>;
  JK_REQUIRE(input.is<T>() && input.has_dense_rows() && (!kGated || input.size(-1) % 2 == 0));
  const i64 width = input.size(-1) / (kGated ? 2 : 1);
  JK_REQUIRE(out.is<T>() && has_rows(out, input, width) && same_device(input, out) && is_writable(out));
  // A thread reads a gate before it writes the same place, so `out` may be the input's first half.
  Tensor gates = input;
  gates.shape = out.shape;
  JK_REQUIRE(same_view(out, gates) || !overlap(out, input));
  if (out.numel() == 0) return;

  const u64 bits = input.row_address_bits() | out.row_address_bits() | width * sizeof(T);
  const int unit = bits % 16 == 0 ? 16 : bits % 8 == 0 ? 8 : bits % 4 == 0 ? 4 : 0;
  Entry& entry = unit == 16 ? by_16 : unit == 8 ? by_8 : unit == 4 ? by_4 : unaligned;
  const i64 chunks = unit ? width * sizeof(T) / unit : striped_chunks<N>(width);
  const int per_block = kBlock * (unit == 8 ? kBy8 : unit == 4 ? kBy4 : 1);
  ActivationParams p{width, make_divisor<u64>(chunks)};
  for_rows({&input, &out}, p.rows,
           [&] { launch(entry, input.device, {ceil_div(p.rows.count * chunks, per_block), kBlock}, p, pdl); });
}

}  // namespace jk

JK_EXPORT(activation, jk::activation)
