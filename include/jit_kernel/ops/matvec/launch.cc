#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Matvec : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& out, const Tensor& weight, const Tensor& bias,
           const Tensor& weight2, const Tensor& bias2, const Tensor& weight3, const Tensor& bias3, OptionalInt gate) {
    const int width = input.size(-1), vector = 16 / input.itemsize();
    bool aligned = width % vector == 0 && input.is_aligned(vector);
    const auto layer = [&](const Tensor& matrix, const Tensor& added) -> MatvecParams::Linear {
      if (!matrix) return {};
      aligned = aligned && matrix.is_aligned(vector);
      return {matrix.data, matrix.stride(0), added.data, int(matrix.size(0))};
    };
    MatvecParams p{
        .input = input.data,
        .out = out.data,
        .width = width,
        .outputs = int(out.size(-1)),
        .gated = gate.given,
        .function = int(gate.value),
        .layers = {layer(weight, bias), layer(weight2, bias2), layer(weight3, bias3)},
    };
    launch(aligned ? aligned_ : unaligned_, target, {ceil_div(p.outputs, p.kWarps), {kWarp, p.kWarps}}, p, Pdl{});
  }

 private:
  Entry aligned_ = entry("aligned"), unaligned_ = entry("unaligned");
};

JK_LAUNCHER(Matvec)

}  // namespace jk
