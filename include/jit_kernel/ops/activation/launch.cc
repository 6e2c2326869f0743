#include <jit_kernel/host/rows.h>

#include "params.h"

namespace jk {

void activation(const Tensor& input, const Tensor& out, Pdl pdl) {
  static Entry aligned{"aligned"}, unaligned{"unaligned"};
  constexpr int N = kVector<T>;
  JK_REQUIRE(input.is<T>() && input.has_dense_rows() && (!kGated || input.size(-1) % 2 == 0));
  const i64 width = input.size(-1) / (kGated ? 2 : 1);
  JK_REQUIRE(out.is<T>() && has_rows(out, input, width) && same_device(input, out) && is_writable(out));
  // A thread reads a gate before it writes the same place, so `out` may be the input's first half.
  Tensor gates = input;
  gates.shape = out.shape;
  JK_REQUIRE(same_view(out, gates) || !overlap(out, input));
  if (out.numel() == 0) return;

  const bool vectors = width % N == 0 && input.is_aligned(N) && out.is_aligned(N);
  const i64 chunks = vectors ? width / N : striped_chunks<N>(width);
  ActivationParams p{width, make_divisor<u64>(chunks)};
  for_rows({&input, &out}, p.rows, [&] {
    launch(vectors ? aligned : unaligned, input.device, {ceil_div(p.rows.count * chunks, kBlock), kBlock}, p, pdl);
  });
}

}  // namespace jk

JK_EXPORT(activation, jk::activation)
