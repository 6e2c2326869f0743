#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Route : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& logits, const Tensor& shares, const Tensor& chosen, bool renormalises) {
    RouteParams p{
        .renormalises = renormalises,
        .shares_f32 = shares.is<float>(),
        .experts = int(logits.size(1)),
        .slots = int(chosen.size(1)),
        .logits = logits.data,
        .chosen = reinterpret_cast<i64*>(chosen.data),
        .shares = shares.data,
    };
    launch(entry_, target, {logits.size(0), kWarp}, p, Pdl{});
  }

 private:
  Entry entry_ = entry("route");
};

class Combine : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& parts, const Tensor& shares, const Tensor& out, const Tensor& residual) {
    CombineParams p{
        .shares_f32 = shares.is<float>(),
        .width = int(parts.size(2)),
        .slots = int(parts.size(1)),
        .parts = parts.data,
        .shares = shares.data,
        .residual = residual.data,
        .out = out.data,
    };
    launch(entry_, target, {{ceil_div(p.width, p.kBlock), parts.size(0)}, p.kBlock}, p, Pdl{});
  }

 private:
  Entry entry_ = entry("combine");
};

JK_LAUNCHER(Route)
JK_LAUNCHER(Combine)

}  // namespace jk
