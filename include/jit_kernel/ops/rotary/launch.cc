#include <jit_kernel/host/heads.h>
#include <jit_kernel/host/python.h>

#include "params.h"

namespace jk {

constexpr int kRun = kPairs << kInterleave;  // neighbouring values that a thread holds

void launch_rotary(RotaryParams& p, DLDevice device, Tokens tokens, bool aligned, bool full_table, Pdl pdl) {
  static Entry few{"few_heads"}, many{"many_heads"}, unaligned{"unaligned"};
  static Entry full{"full_table"}, full_unaligned{"full_table_unaligned"};
  aligned = aligned && p.pairs % kPairs == 0;
  const int per_head = ceil_div(p.pairs, kPairs);
  const i64 threads = tokens.count() * (p.in[0].heads + p.in[1].heads) * per_head;
  const bool grouped = aligned && (full_table || !is_small_launch(threads));
  p.grid = make_grid(tokens, grouped ? kManyHeads : 1, p.in[0].heads, p.in[1].heads, 0);
  const int lanes = per_head < kHeadBlock ? per_head : kHeadBlock;
  const int groups_per_block = kHeadBlock / lanes < 64 ? kHeadBlock / lanes : 64;
  Entry& entry = full_table ? (aligned ? full : full_unaligned) : grouped ? many : aligned ? few : unaligned;
  launch(entry, device, {ceil_div(p.grid.groups, groups_per_block), lanes, groups_per_block, ceil_div(per_head, lanes)},
         p, pdl);
}

void rotary_embedding(const Tensor& positions, const Tensor& query, const OptionalTensor& key, i64 head_size,
                      const Tensor& table, bool is_neox, Pdl pdl) {
  const int lead = positions.ndim;
  JK_REQUIRE((lead == 1 || lead == 2) && head_size > 0 && head_size <= kMaxHeadDim && is_neox != kInterleave);
  JK_REQUIRE(query.is<T>() && (!key || (key.is<T>() && same_sizes(query, key, lead))));
  JK_REQUIRE(same_device(query, key, positions, table));
  JK_REQUIRE(is_writable(query, key, positions, table) && is_writable(key, positions, table));
  RotaryParams p{.positions = as_indices(positions, query, lead), .table = as_angle_table<T>(table, head_size)};
  p.pairs = table.size(1) / 2;
  p.in[0] = p.out[0] = as_heads(query, lead, head_size);
  p.in[1] = p.out[1] = as_heads(key, lead, head_size);
  const bool aligned =
      head_size % kRun == 0 && query.is_aligned(kRun) && key.is_aligned(kRun) && table.is_aligned(kPairs);
  launch_rotary(p, query.device, Tokens(query, lead), aligned, false, pdl);
}

// From x into out, with the table's row given by the token's number. Dimension `row_dim` holds the table's rows.
void rotate_by_token(const Tensor& x, const Tensor& cos, const Tensor& sin, int row_dim, const Tensor& out, Pdl pdl) {
  const int lead = x.ndim - 2;
  const i64 dim = x.size(-1);
  JK_REQUIRE(x.is<T>() && dim > 0 && dim % 2 == 0 && dim <= kMaxHeadDim && out.is<T>() && same_shape(out, x));
  JK_REQUIRE(is_parameter<T>(cos, cos.ndim) && same_dtype(sin, cos) && same_shape(sin, cos) && sin.has_dense_rows());
  JK_REQUIRE(same_device(x, cos, sin, out) && is_writable(out, cos, sin) && same_or_apart(out, x));
  RotaryParams p{
      .table = {cos.data, sin.data, cos.stride(row_dim), sin.stride(row_dim), cos.size(row_dim), cos.is<float>()},
      .pairs = int(dim / 2),
      .in = {as_heads(x, lead, dim)},
      .out = {as_heads(out, lead, dim)},
  };
  const bool full_table = cos.size(-1) == dim;
  const int table_run = full_table ? kRun : kPairs;
  const bool aligned =
      x.is_aligned(kRun) && out.is_aligned(kRun) && cos.is_aligned(table_run) && sin.is_aligned(table_run);
  launch_rotary(p, x.device, Tokens(x, lead), aligned, full_table, pdl);
}

void apply_rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin, bool allow_full_table,
                            const Tensor& out, Pdl pdl) {
  JK_REQUIRE(kInterleave && (x.ndim == 3 || x.ndim == 4) && cos.ndim == 2 && cos.size(0) == x.size(-3));
  JK_REQUIRE(cos.size(1) * 2 == x.size(-1) || (allow_full_table && cos.size(1) == x.size(-1)));
  rotate_by_token(x, cos, sin, 0, out, pdl);
}

void apply_rotary_emb(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out, Pdl pdl) {
  JK_REQUIRE(!kInterleave && x.ndim == 4 && (cos.ndim == 2 || (cos.ndim == 4 && cos.size(0) == 1 && cos.size(2) == 1)));
  const int row_dim = cos.ndim == 4;
  JK_REQUIRE(cos.size(row_dim) >= x.size(1) && cos.size(-1) == x.size(-1));
  rotate_by_token(x, cos, sin, row_dim, out, pdl);
}

}  // namespace jk

#if JIT_INTERLEAVE
JK_EXPORT(apply_rotary_embedding, jk::apply_rotary_embedding)
#else
JK_EXPORT(apply_rotary_emb, jk::apply_rotary_emb)
#endif
JK_EXPORT(rotary_embedding, jk::rotary_embedding)
