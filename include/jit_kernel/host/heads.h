// Describes attention heads to a kernel.
#pragma once

#include <jit_kernel/heads.h>
#include <jit_kernel/host/launch.h>

namespace jk {

constexpr i64 kMaxHeads = 1 << 20;
constexpr i64 kMaxHeadDim = 1 << 20;

inline bool is_finite(double value) { return __builtin_isfinite(value); }

// `lead` leading dimensions (1 or 2), then [heads, head_dim] or [heads * head_dim]. No heads for None.
[[gnu::noinline]] inline HeadTensor as_heads(const Tensor& tensor, int lead, i64 head_dim) {
  if (!tensor) return {};
  const bool flat = tensor.ndim == lead + 1;
  JK_REQUIRE((flat || tensor.ndim == lead + 2) && tensor.has_dense_rows());
  JK_REQUIRE(flat ? tensor.size(-1) % head_dim == 0 : tensor.size(-1) == head_dim);
  const i64 heads = flat ? tensor.size(-1) / head_dim : tensor.size(lead);
  JK_REQUIRE(heads <= kMaxHeads);
  const i64 head_stride = flat ? head_dim * tensor.itemsize() : tensor.stride(lead);
  return {tensor.data, lead == 2 ? tensor.stride(0) : 0, tensor.stride(lead - 1), head_stride, int(heads)};
}

// `lead` dimensions like those of `like`, after one more for the axis if `has_axes`.
[[gnu::noinline]] inline IndexTensor as_indices(const Tensor& tensor, const Tensor& like, int lead,
                                                bool has_axes = false) {
  JK_REQUIRE(tensor.is_index() && tensor.ndim == lead + has_axes && like.ndim > lead);
  for (int d = 0; d < lead; ++d) JK_REQUIRE(tensor.size(d + has_axes) == like.size(d));
  return {tensor.data, lead == 2 ? tensor.stride(-2) : 0, tensor.stride(-1), has_axes ? tensor.stride(0) : 0,
          tensor.is<i64>()};
}

// [positions, rotary_dim]: cosines, then sines.
template <class T>
AngleTable as_angle_table(const Tensor& table, i64 head_dim) {
  JK_REQUIRE(is_parameter<T>(table, 2) && table.size(1) > 0 && table.size(1) % 2 == 0 && table.size(1) <= head_dim);
  JK_REQUIRE(table.size(0) <= INT32_MAX);
  const char* sines = table.data + table.size(1) / 2 * table.itemsize();
  return {table.data, sines, table.stride(0), table.stride(0), table.size(0), table.is<float>()};
}

struct Tokens {
  i64 batches, per_batch;

  Tokens(const Tensor& like, int lead) : batches(lead == 2 ? like.size(0) : 1), per_batch(like.size(lead - 1)) {}
  i64 count() const { return batches * per_batch; }
};

inline HeadGrid make_grid(Tokens tokens, int heads_per_group, int q_heads, int k_heads, int v_heads) {
  const u32 k_begin = ceil_div(q_heads, heads_per_group);
  const u32 v_begin = k_begin + ceil_div(k_heads, heads_per_group);
  const u32 per_token = v_begin + ceil_div(v_heads, heads_per_group);
  const i64 groups = tokens.count() * per_token;
  if (groups == 0) return {};
  if (groups > INT32_MAX) fail("ValueError", "one call takes at most 2^31 - 1 heads over all tokens; split the batch");
  return {u32(groups), make_divisor(per_token), make_divisor<u32>(tokens.per_batch), k_begin, v_begin};
}

template <class T, int kHeadDim>
HeadNorm as_head_norm(const Tensor& q_weight, const Tensor& k_weight, double eps) {
  JK_REQUIRE(!q_weight || (is_parameter<T>(q_weight, 1) && q_weight.size(0) == kHeadDim));
  JK_REQUIRE(!k_weight || (is_parameter<T>(k_weight, 1) && k_weight.size(0) == kHeadDim));
  JK_REQUIRE(eps >= 0 && is_finite(eps));
  return {{q_weight.data, k_weight.data}, {q_weight.is<float>(), k_weight.is<float>()}, 0.0f, float(eps)};
}

// A form of a QK kernel, with the heads in a group and the threads in a block.
struct HeadForm {
  Entry entry;
  int heads, block;
};

// Completes `params.qk` with its grid, and launches. For aligned tensors, `choose` is told how many threads
// a form with one head in a group would have, and returns a HeadForm&.
template <int kHeadDim, class Params, class Chooser>
void launch_qk(Params& params, DLDevice device, Tokens tokens, bool aligned, Pdl pdl, Chooser choose) {
  using Shape = HeadShape<kHeadDim>;
  static HeadForm unaligned{{"unaligned"}, 1, kHeadBlock};
  QkParams& p = params.qk;
  const i64 heads = tokens.count() * (p.part[0].heads + p.part[1].heads + p.part[2].heads);
  HeadForm& form = aligned && p.rotary_pairs % Shape::kPairs == 0 ? choose(heads * Shape::kLanes) : unaligned;
  p.grid = make_grid(tokens, form.heads, p.part[0].heads, p.part[1].heads, p.part[2].heads);
  const int groups_per_block = form.block / Shape::kLanes;
  launch(form.entry, device, {ceil_div(p.grid.groups, groups_per_block), Shape::kLanes, groups_per_block}, params, pdl);
}

}  // namespace jk
