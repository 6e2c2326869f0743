#include <jit_kernel/host/heads.h>
#include <jit_kernel/host/python.h>

#include "params.h"

namespace jk {

using Optional = const OptionalTensor&;

// `which` is 0 for K and 1 for V.
void describe_cache(KvStore& store, int which, const Tensor& cache, int lead, const Tensor& scale, int heads) {
  JK_REQUIRE(cache.is<Cache>());
  store.cache[which] = as_heads(cache, lead, kHeadDim);
  JK_REQUIRE(store.cache[which].heads == heads);
  if (!scale) return;
  JK_REQUIRE(kSame<Cache, e4m3> && scale.is<float>() && scale.ndim <= 1);
  JK_REQUIRE(scale.numel() == 1 || scale.numel() == heads);
  store.scale[which] = scale.data;
  store.scale_stride[which] = scale.ndim ? scale.stride(0) : 0;
}

void qk_norm_rope(const Tensor& q, const Tensor& k, const Tensor& positions, const Tensor& table, OptionalInt head_dim,
                  bool is_neox, bool norm, double eps, Optional q_weight, Optional k_weight, double weight_offset,
                  Optional axis_map, Optional v, Optional k_cache, Optional v_cache, Optional slots, Optional k_scale,
                  Optional v_scale, Pdl pdl) {
  const bool has_axes = bool(axis_map);
  const int lead = positions.ndim - has_axes;
  JK_REQUIRE((lead == 1 || lead == 2) && is_neox != kInterleave && q.is<T>() && k.is<T>() && same_sizes(q, k, lead));
  JK_REQUIRE(head_dim.given ? head_dim.value == kHeadDim : q.ndim == lead + 2);
  JK_REQUIRE((norm || (!q_weight && !k_weight)) && is_finite(weight_offset));

  QkRopeParams params{};
  QkParams& p = params.qk;
  p.part[0] = as_heads(q, lead, kHeadDim);
  p.part[1] = as_heads(k, lead, kHeadDim);
  p.positions = as_indices(positions, q, lead, has_axes);
  p.norm = as_head_norm<T, kHeadDim>(q_weight, k_weight, eps);
  params.norm = norm;
  params.axes = 1;
  p.norm.weight_offset = weight_offset;
  params.table = as_angle_table<T>(table, kHeadDim);
  p.rotary_pairs = table.size(1) / 2;
  if (has_axes) {
    JK_REQUIRE(axis_map.is_index() && axis_map.ndim == 1 && axis_map.size(0) == p.rotary_pairs);
    JK_REQUIRE(positions.size(0) > 0 && positions.size(0) <= kMaxAxes);
    params.axis_map = {.data = axis_map.data, .token_stride = axis_map.stride(0), .wide = axis_map.is<i64>()};
    params.axes = positions.size(0);
  }

  if constexpr (!kStores) {
    JK_REQUIRE(!v && !k_cache && !v_cache && !slots && !k_scale && !v_scale);
  } else {
    KvStore& store = params.store;
    const int cache_lead = k_cache.ndim == 4 ? 2 : 1;
    JK_REQUIRE(v.is<T>() && same_sizes(q, v, lead));
    JK_REQUIRE((v_cache.ndim == 4) == (k_cache.ndim == 4) && same_sizes(k_cache, v_cache, cache_lead));
    p.part[2] = as_heads(v, lead, kHeadDim);
    describe_cache(store, 0, k_cache, cache_lead, k_scale, p.part[1].heads);
    describe_cache(store, 1, v_cache, cache_lead, v_scale, p.part[2].heads);
    store.slots = as_indices(slots, q, lead);
    const Tokens pages(k_cache, cache_lead);
    store.capacity = pages.count();
    JK_REQUIRE(store.capacity <= INT32_MAX);
    store.page_size = make_divisor<u32>(store.capacity ? pages.per_batch : 1);
  }

  // The first four are written.
  const Tensor* const all[] = {&q,        &k,        &k_cache,  &v_cache, &v,       &positions, &table,
                               &q_weight, &k_weight, &axis_map, &slots,   &k_scale, &v_scale};
  for (int i = 0; i < 13; ++i) {
    if (!*all[i]) continue;
    JK_REQUIRE(same_device(q, *all[i]) && (i >= 4 || is_writable(*all[i])));
    for (int written = 0; written < i && written < 4; ++written) JK_REQUIRE(!overlap(*all[written], *all[i]));
  }

  constexpr int kPairs = Shape::kPairs;
  bool aligned = table.is_aligned(kPairs);
  const Tensor* const in_pairs[] = {&q, &k, &v, &k_cache, &v_cache, &q_weight, &k_weight};
  for (const Tensor* tensor : in_pairs) aligned &= tensor->is_aligned(kPairs << kInterleave);
  launch_qk<kHeadDim>(params, q.device, Tokens(q, lead), aligned, pdl, [&](i64 threads) -> HeadForm& {
    static HeadForm few{{"few_heads"}, 1, kHeadBlock}, many{{"many_heads"}, Shape::kManyHeads, kGroupedBlock};
    static HeadForm by_axis{{"by_axis"}, Shape::kManyHeads, kGroupedBlock};
    return has_axes ? by_axis : is_small_launch(threads) ? few : many;
  });
}

}  // namespace jk

JK_EXPORT(qk_norm_rope, jk::qk_norm_rope)
