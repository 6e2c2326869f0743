#include <jit_kernel/host/rows.h>

#include "params.h"

namespace jk {

void activation(const Tensor& input, const Tensor& out, Pdl pdl) {
  static Entry few{"few_rows"}, many{"many_rows"}, unaligned{"unaligned"};
  constexpr int N = kVector<T>;
  JK_REQUIRE(input.is<T>() && input.has_dense_rows() && (!kGated || input.size(-1) % 2 == 0));
  const i64 width = input.size(-1) / (kGated ? 2 : 1);
  JK_REQUIRE(out.is<T>() && has_rows(out, input, width) && same_device(input, out) && is_writable(out));
  // A thread reads a gate before it writes the same place, so `out` may be the input's first half.
  Tensor gates = input;
  gates.shape = out.shape;
  JK_REQUIRE(same_view(out, gates) || !overlap(out, input));
  const i64 values = out.numel();
  if (values == 0) return;

  const bool aligned = width % N == 0 && input.is_aligned(N) && out.is_aligned(N);
  const bool grouped = aligned && !is_small_launch(values / N);
  const u64 threads = aligned ? ceil_div(width / N, grouped ? kManyChunks : 1) : striped_chunks<N>(width);
  ActivationParams p{width, make_divisor(threads)};
  Entry& entry = grouped ? many : aligned ? few : unaligned;
  for_rows({&input, &out}, p.rows,
           [&] { launch(entry, input.device, {ceil_div(p.rows.count * threads, kBlock), kBlock}, p, pdl); });
}

}  // namespace jk

JK_EXPORT(activation, jk::activation)
