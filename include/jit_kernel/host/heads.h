// Describes attention heads to a kernel.
#pragma once

#include <jit_kernel/heads.h>
#include <jit_kernel/host/entry.h>
#include <jit_kernel/host/tensor.h>
#include <jit_kernel/host/tuning.h>

namespace jk {

// `lead` leading dimensions (1 or 2), then [heads, head_dim] or [heads * head_dim]. No heads for None.
inline HeadTensor as_heads(const Tensor& tensor, int lead, i64 head_dim) {
  if (!tensor) return {};
  const bool flat = tensor.ndim == lead + 1;
  const i64 heads = flat ? tensor.size(-1) / head_dim : tensor.size(lead);
  const i64 head_stride = flat ? head_dim * tensor.itemsize() : tensor.stride(lead);
  return {tensor.data, lead == 2 ? tensor.stride(0) : 0, tensor.stride(lead - 1), head_stride, int(heads)};
}

// [tokens] or [batch, tokens], after one more dimension for the axis if `has_axes`.
inline IndexTensor as_indices(const Tensor& tensor, bool has_axes = false) {
  if (!tensor) return {};
  return {tensor.data, tensor.ndim - has_axes == 2 ? tensor.stride(-2) : 0, tensor.stride(-1),
          has_axes ? tensor.stride(0) : 0, tensor.is<i64>()};
}

// [positions, rotary_dim]: cosines, then sines.
inline AngleTable as_angle_table(const Tensor& table) {
  const char* sines = table.data + table.size(1) / 2 * table.itemsize();
  return {table.data, sines, table.stride(0), table.stride(0), table.size(0), table.is<float>()};
}

inline HeadNorm as_head_norm(const Tensor& q_weight, const Tensor& k_weight, double weight_offset, double eps) {
  return {
      {q_weight.data, k_weight.data}, {q_weight.is<float>(), k_weight.is<float>()}, float(weight_offset), float(eps)};
}

struct Tokens {
  i64 batches, per_batch;

  Tokens(const Tensor& like, int lead) : batches(lead == 2 ? like.size(0) : 1), per_batch(like.size(lead - 1)) {}
  i64 count() const { return batches * per_batch; }
};

// A store into caches with these pages. The caller adds the caches and their scales.
inline KvStore as_slots(const Tensor& slots, Tokens pages) {
  return {as_indices(slots), u64(pages.count()), make_divisor<u32>(pages.count() ? pages.per_batch : 1)};
}

inline HeadGrid make_grid(Tokens tokens, int heads_per_group, int q_heads, int k_heads, int v_heads) {
  const u32 k_begin = ceil_div(q_heads, heads_per_group);
  const u32 v_begin = k_begin + ceil_div(k_heads, heads_per_group);
  const u32 per_token = v_begin + ceil_div(v_heads, heads_per_group);
  const i64 groups = tokens.count() * per_token;
  if (groups == 0) return {};
  if (groups > INT32_MAX) fail("ValueError", "one call takes at most 2^31 - 1 heads over all tokens; split the batch");
  return {u32(groups), make_divisor(per_token), make_divisor<u32>(tokens.per_batch), k_begin, v_begin};
}

// An entry point of a QK kernel, with the heads in a group and the threads in a block.
struct HeadEntry {
  Entry entry;
  int heads, block = kHeadBlock;
  bool is_decode = false;
};

// With blocks of its own for each token, as a decode entry point expects: see find_group.
inline Dim3 decode_grid(const HeadGrid& grid, Tokens tokens, int groups_per_block) {
  return {ceil_div(grid.groups_per_token.value, groups_per_block), tokens.per_batch, tokens.batches};
}

inline i64 lanes_per_token(const QkParams& p, HeadLayout layout) {
  return i64(p.part[0].heads + p.part[1].heads + p.part[2].heads) * layout.lanes;
}

// How many threads the decode entry point, which has one head in a group, would need.
inline i64 decode_threads(const QkParams& p, Tokens tokens, HeadLayout layout) {
  return tokens.count() * lanes_per_token(p, layout);
}

inline void set_prefetch(QkParams& p, Tokens tokens, HeadLayout layout) {
  p.grid.tokens_ahead =
      prefetch_distance(tokens.per_batch, lanes_per_token(p, layout) * layout.pairs * 2 * sizeof(bf16));
}

// Completes `params.qk` with its grid, and launches.
template <class Params>
void launch_qk(HeadEntry& chosen, const Target& target, Params& params, Tokens tokens, HeadLayout layout, Pdl pdl) {
  QkParams& p = params.qk;
  p.grid = make_grid(tokens, chosen.heads, p.part[0].heads, p.part[1].heads, p.part[2].heads);
  set_prefetch(p, tokens, layout);
  const int groups_per_block = chosen.block / layout.lanes;
  const Dim3 grid =
      chosen.is_decode ? decode_grid(p.grid, tokens, groups_per_block) : ceil_div(p.grid.groups, groups_per_block);
  launch(chosen.entry, target, {grid, {layout.lanes, groups_per_block}}, params, pdl);
}

// For a norm across heads: gives a token's Q one block and its K another, of whole warps. Groups beyond a part's last
// head stay idle.
template <class Params>
void launch_by_part(Entry& chosen, const Target& target, Params& params, Tokens tokens, HeadLayout layout, int head_dim,
                    Pdl pdl) {
  const HeadTensor* const part = params.qk.part;
  const int heads[] = {part[0].heads ? part[0].heads : 1, part[1].heads ? part[1].heads : 1};
  const int per_group = layout.prefill_heads, per_warp = per_group * kWarp / layout.lanes;
  const int per_block = ceil_div(heads[heads[1] > heads[0]], per_warp) * per_warp;
  const auto padded = [&](int index) { return int(ceil_div(part[index].heads, per_block) * per_block); };
  params.qk.grid = make_grid(tokens, per_group, padded(0), padded(1), padded(2));
  set_prefetch(params.qk, tokens, layout);
  for (int i = 0; i < 2; ++i) params.inverse_width[i] = 1.0f / (heads[i] * head_dim);
  const int groups = per_block / per_group;
  launch(chosen, target, {params.qk.grid.groups / groups, {layout.lanes, groups}}, params, pdl);
}

}  // namespace jk
