#include <jit_kernel/host/heads.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class ModelRope : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
           const Tensor& q_out, const Tensor& k_out, bool, bool by_value, bool norm, bool across, double eps,
           const Tensor& q_weight, const Tensor& k_weight, double weight_offset) {
    const auto heads = [&](const Tensor& tensor) { return as_heads(tensor, 2, head_dim_); };
    const auto angles = [](const Tensor& tensor) {
      return HeadTensor{tensor.data, tensor.stride(0), tensor.stride(1)};
    };
    ModelRopeParams params{
        .qk = {.norm = as_head_norm(q_weight, k_weight, weight_offset, eps),
               .rotary_pairs = int(cos.size(2) >> by_value),
               .part = {heads(q), heads(k)}},
        .out = {heads(q_out), heads(k_out)},
        .angles = {angles(cos), angles(sin)},
        .angles_f32 = cos.is<float>(),
        .by_value = by_value,
        .norm = norm,
    };
    bool aligned = cos.is_aligned(layout_.pairs) && sin.is_aligned(layout_.pairs);
    aligned &= params.qk.rotary_pairs % layout_.pairs == 0;
    for (const Tensor* tensor : {&q, &k, &q_weight, &k_weight, &q_out, &k_out}) {
      aligned &= tensor->is_aligned(layout_.pairs << interleave_);
    }
    const Tokens tokens(q, 2);
    const bool is_decode = !across && is_small_launch(decode_threads(params.qk, tokens, layout_));
    HeadEntry& chosen = !aligned ? unaligned_ : is_decode ? decode_ : prefill_;
    if (across) return launch_by_part(chosen.entry, target, params, tokens, layout_, head_dim_, Pdl{});
    launch_qk(chosen, target, params, tokens, layout_, Pdl{});
  }

 private:
  const int head_dim_ = macro("HEAD_DIM");
  const bool interleave_ = macro("INTERLEAVE");
  const HeadLayout layout_{head_dim_};
  HeadEntry decode_{entry("decode"), 1, kHeadBlock, true}, prefill_{entry("prefill"), layout_.prefill_heads};
  HeadEntry unaligned_{entry("unaligned"), 1};
};

JK_LAUNCHER(ModelRope)

}  // namespace jk
