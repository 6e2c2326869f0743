#include <jit_kernel/host/python.h>
#include <jit_kernel/host/rows.h>

#include "params.h"

namespace jk {

void concat(const Tensor& out, const Tensor& left, const Tensor& right, Pdl pdl) {
  static Entry few{"few_rows"}, by_16{"by_16"}, by_4{"by_4"}, by_2{"by_2"}, by_1{"by_1"};
  JK_REQUIRE(left.has_dense_rows() && right.has_dense_rows() && has_rows(out, left, left.size(-1) + right.size(-1)));
  JK_REQUIRE(same_dtype(out, left) && same_dtype(out, right) && out.itemsize() > 0);
  JK_REQUIRE(same_device(out, left, right) && is_writable(out, left, right));
  if (out.numel() == 0) return;

  const i64 bytes = out.size(-1) * out.itemsize(), left_bytes = left.size(-1) * out.itemsize();
  const u64 bits = out.row_address_bits() | left.row_address_bits() | right.row_address_bits() | bytes | left_bytes;
  const int unit = bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : bits % 2 == 0 ? 2 : 1;
  // Its threads are so light that a GPU holds about four times the usual work.
  const bool single = unit == 16 && is_small_launch(out.numel() * out.itemsize() / 64);
  Entry& entry = single ? few : unit == 16 ? by_16 : unit == 4 ? by_4 : unit == 2 ? by_2 : by_1;
  ConcatParams p{make_divisor<u64>(bytes / unit), u64(left_bytes / unit)};
  for_rows({&out, &left, &right}, p.rows, [&] {
    launch(entry, out.device, {ceil_div(p.rows.count * p.width.value, single ? kBlock : kBlock * kManyUnits), kBlock},
           p, pdl);
  });
}

void concat_mla_k(const Tensor& k, const Tensor& k_nope, const Tensor& k_rope, Pdl pdl) {
  JK_REQUIRE(k_nope.ndim == 3 && k_rope.ndim == 3 && k_rope.size(0) == k_nope.size(0) && k_rope.size(1) == 1);
  concat(k, k_nope, k_rope, pdl);
}

void concat_mla_absorb_q(const Tensor& a, const Tensor& b, const Tensor& out, Pdl pdl) {
  JK_REQUIRE(a.ndim >= 1 && a.ndim == b.ndim && same_sizes(a, b, a.ndim - 1));
  concat(out, a, b, pdl);
}

}  // namespace jk

JK_EXPORT(concat_mla_k, jk::concat_mla_k)
JK_EXPORT(concat_mla_absorb_q, jk::concat_mla_absorb_q)
