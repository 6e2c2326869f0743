#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class DecodeAttention : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  // The kernel finds the cache through `place`.
  void run(const Target& target, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
           const Tensor& /* cache */, const Tensor& place, const Tensor& lengths, const Tensor& pads,
           const Tensor& partials, const Tensor& arrivals, double scale, double softcap, const Tensor& cos,
           const Tensor& sin, bool norm, double eps, const Tensor& q_weight, const Tensor& k_weight,
           double weight_offset, bool turns_key, const Tensor& sinks, bool /* is_latent */) {
    for (const Tensor* each : {&q, &k, &v, &cos, &sin, &q_weight, &k_weight}) {
      if (!each->is_aligned(2)) fail("ValueError", "decode_attention: heads and angles must be aligned to 4 bytes");
    }
    const auto heads = [](const Tensor& x) { return DecodeAttentionParams::Heads{x.data, x.stride(0), x.stride(1)}; };
    DecodeAttentionParams p{
        .normalises = norm,
        .by_value = cos && cos.size(1) == q.size(2),
        .turns_key = turns_key,
        .group = int(q.size(1) / k.size(1)),
        .kv_heads = int(k.size(1)),
        .scale = float(scale),
        .softcap = float(softcap),
        .eps = float(eps),
        .weight_offset = float(weight_offset),
        .parts = {heads(q), heads(k), heads(v)},
        .weights = {q_weight.data, k_weight.data},
        .sinks = sinks.data,
        .cos = cos.data,
        .sin = sin.data,
        .cos_stride = cos ? cos.stride(0) : 0,
        .sin_stride = cos ? sin.stride(0) : 0,
        .place = reinterpret_cast<const CachePlace*>(place.data),
        .lengths = reinterpret_cast<const i64*>(lengths.data),
        .pads = reinterpret_cast<const i64*>(pads.data),
        .out = out.data,
        .partials = reinterpret_cast<float*>(partials.data),
        .arrivals = reinterpret_cast<int*>(arrivals.data),
    };
    launch(entry_, target, {{partials.size(2), partials.size(1), q.size(0)}, threads_}, p, Pdl{});
  }

 private:
  const int threads_ = macro("WARPS") * kWarp;
  Entry entry_ = entry("step");
};

JK_LAUNCHER(DecodeAttention)

}  // namespace jk
