#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Matvec : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& out, const Tensor& weight, const Tensor& bias,
           const Tensor& up_weight, const Tensor& up_bias, i64 function) {
    const MatvecParams p{
        .input = input.data,
        .out = out.data,
        .width = int(weight.size(1)),
        .rows = int(weight.size(0)),
        .first = {weight.data, weight.stride(0), bias.data},
        .up = {up_weight.data, up_weight ? up_weight.stride(0) : 0, up_bias.data},
        .function = int(function),
    };
    const int vector = 16 / input.itemsize();
    const bool aligned =
        p.width % vector == 0 && input.is_aligned(vector) && weight.is_aligned(vector) && up_weight.is_aligned(vector);
    launch(aligned ? aligned_ : unaligned_, target, {ceil_div(p.rows, p.kWarps), {kWarp, p.kWarps}}, p, Pdl{});
  }

 private:
  Entry aligned_ = entry("aligned"), unaligned_ = entry("unaligned");
};

JK_LAUNCHER(Matvec)

}  // namespace jk
