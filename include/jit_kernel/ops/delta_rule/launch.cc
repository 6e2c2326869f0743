#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class DeltaRule : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& decay,
           const Tensor& beta, const Tensor& state, const Tensor& out, const Tensor& new_state, bool normalises,
           const Tensor& gate, const Tensor& gain, double eps, bool is_sigmoid, bool in_step) {
    const auto heads = [](const Tensor& x) {
      DeltaRuleParams::Heads found{x.data};
      for (int dim = 0; x && dim < x.ndim; ++dim) found.strides[dim] = x.stride(dim);
      return found;
    };
    DeltaRuleParams p{
        .preloads = in_step,
        .normalises = normalises,
        .is_sigmoid = is_sigmoid,
        .tokens = int(v.size(1)),
        .group = int(v.size(2) / k.size(2)),
        .eps = float(eps),
        .q = heads(q),
        .k = heads(k),
        .v = heads(v),
        .decay = heads(decay),
        .beta = heads(beta),
        .gate = heads(gate),
        .gain = gain.data,
        .state = reinterpret_cast<const float*>(state.data),
        .new_state = reinterpret_cast<float*>(new_state.data),
        .out = out.data,
    };
    launch(entry_, target, {{v.size(2), v.size(0)}, int(v.size(3) * p.kLanes)}, p, Pdl{});
  }

 private:
  Entry entry_ = entry("tokens");
};

JK_LAUNCHER(DeltaRule)

}  // namespace jk
