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
           const Tensor& slots, const Tensor& k_scale, const Tensor& v_scale, Pdl pdl, bool across, const Tensor& q_out,
           const Tensor& k_out) {
    const bool has_axes = bool(axis_map);
    const bool batched = positions.ndim - has_axes == 2 || q.ndim == 4 || (q.ndim == 3 && q.size(2) != head_dim_);
    const int lead = batched ? 2 : 1;
    const int v_dim = v.ndim == lead + 2 ? v.size(-1) : v_cache.ndim > 2 ? v_cache.size(-1) : head_dim_;
    QkRopeParams params{
        .qk = {.positions = as_indices(positions, has_axes),
               .norm = as_head_norm(q_weight, k_weight, weight_offset, eps),
               .rotary_pairs = int(table.size(1) / 2),
               .part = {as_heads(q, lead, head_dim_), as_heads(k, lead, head_dim_), as_heads(v, lead, v_dim)}},
        .norm = norm,
        .axes = has_axes ? u32(positions.size(0)) : 1,
        .table = as_angle_table(table),
        .axis_map = as_indices(axis_map),
        .v_pairs = v_dim / 2,
    };
    params.out[0] = q_out ? as_heads(q_out, lead, head_dim_) : params.qk.part[0];
    params.out[1] = k_out ? as_heads(k_out, lead, head_dim_) : params.qk.part[1];
    if (k_cache) {
      const int cache_lead = k_cache.ndim == 4 ? 2 : 1;
      KvStore& store = params.store = as_slots(slots, Tokens(k_cache, cache_lead));
      store.cache[0] = as_heads(k_cache, cache_lead, head_dim_), store.cache[1] = as_heads(v_cache, cache_lead, v_dim);
      for (int i = 0; const Tensor* scale : {&k_scale, &v_scale}) {
        store.scale[i] = scale->data;
        store.scale_stride[i++] = scale->ndim > 0 ? scale->stride(0) : 0;
      }
    }

    bool aligned = table.is_aligned(layout_.pairs) && params.qk.rotary_pairs % layout_.pairs == 0;
    for (const Tensor* tensor : {&q, &k, &v, &k_cache, &v_cache, &q_weight, &k_weight, &q_out, &k_out}) {
      aligned &= tensor->is_aligned(layout_.pairs << interleave_);
    }
    const Tokens tokens(q, lead);
    const bool is_decode = !across && is_small_launch(decode_threads(params.qk, tokens, layout_));
    HeadEntry& chosen = !aligned ? unaligned_ : has_axes ? by_axis_ : is_decode ? decode_ : prefill_;
    if (across) return launch_by_part(chosen.entry, target, params, tokens, layout_, head_dim_, pdl);
    launch_qk(chosen, target, params, tokens, layout_, pdl);
  }

 private:
  const int head_dim_ = macro("HEAD_DIM");
  const bool interleave_ = macro("INTERLEAVE");
  const HeadLayout layout_{head_dim_};
  HeadEntry decode_{entry("decode"), 1, kHeadBlock, true}, prefill_{entry("prefill"), layout_.prefill_heads};
  HeadEntry by_axis_{entry("by_axis"), layout_.prefill_heads}, unaligned_{entry("unaligned"), 1};
};

JK_LAUNCHER(QkNormRope)

}  // namespace jk
