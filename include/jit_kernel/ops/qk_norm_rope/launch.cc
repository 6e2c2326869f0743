#include <jit_kernel/host/heads.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class QkNormRope : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& q, const Tensor& k, const Tensor& positions, const Tensor& table,
           OptionalInt, bool, bool norm, double eps, const Tensor& q_weight, const Tensor& k_weight,
           double weight_offset, const Tensor& axis_map, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
           const Tensor& slots, const Tensor& k_scale, const Tensor& v_scale, Pdl pdl) {
    const bool has_axes = bool(axis_map);
    const int lead = positions.ndim - has_axes;
    QkRopeParams params{
        .qk = {.positions = as_indices(positions, has_axes),
               .norm = as_head_norm(q_weight, k_weight, weight_offset, eps),
               .rotary_pairs = int(table.size(1) / 2),
               .part = {as_heads(q, lead, head_dim_), as_heads(k, lead, head_dim_), as_heads(v, lead, head_dim_)}},
        .norm = norm,
        .axes = has_axes ? u32(positions.size(0)) : 1,
        .table = as_angle_table(table),
        .axis_map = as_indices(axis_map),
    };
    if (k_cache) {
      const int cache_lead = k_cache.ndim == 4 ? 2 : 1;
      const Tokens pages(k_cache, cache_lead);
      const auto scale_stride = [](const Tensor& scale) { return scale.ndim > 0 ? scale.stride(0) : 0; };
      params.store = {
          .slots = as_indices(slots),
          .capacity = u64(pages.count()),
          .page_size = make_divisor<u32>(pages.count() ? pages.per_batch : 1),
          .cache = {as_heads(k_cache, cache_lead, head_dim_), as_heads(v_cache, cache_lead, head_dim_)},
          .scale = {k_scale.data, v_scale.data},
          .scale_stride = {scale_stride(k_scale), scale_stride(v_scale)},
      };
    }

    bool aligned = table.is_aligned(layout_.pairs) && params.qk.rotary_pairs % layout_.pairs == 0;
    for (const Tensor* tensor : {&q, &k, &v, &k_cache, &v_cache, &q_weight, &k_weight}) {
      aligned &= tensor->is_aligned(layout_.pairs << interleave_);
    }
    const Tokens tokens(q, lead);
    const bool is_decode = is_small_launch(decode_threads(params.qk, tokens, layout_));
    launch_qk(!aligned    ? unaligned_
              : has_axes  ? by_axis_
              : is_decode ? decode_
                          : prefill_,
              target, params, tokens, layout_, pdl);
  }

 private:
  const int head_dim_ = macro("HEAD_DIM");
  const bool interleave_ = macro("INTERLEAVE");
  const HeadLayout layout_{head_dim_};
  HeadEntry decode_{entry("decode"), 1, kHeadBlock}, prefill_{entry("prefill"), layout_.prefill_heads, kGroupedBlock};
  HeadEntry by_axis_{entry("by_axis"), layout_.prefill_heads, kGroupedBlock},
      unaligned_{entry("unaligned"), 1, kHeadBlock};
};

JK_LAUNCHER(QkNormRope)

}  // namespace jk
