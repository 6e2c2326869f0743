#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class TransposedProduct : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& out, const Tensor& weight, const Tensor& experts) {
    if (!weight.is_aligned(8)) fail("ValueError", "transposed_matvec: the weights must be aligned to 16 bytes");
    TransposedParams p{
        .pairs = int(experts.numel()),
        .slots = int(experts.size(1)),
        .rows = int(weight.size(1)),
        .columns = int(weight.size(2)),
        .experts = reinterpret_cast<const i64*>(experts.data),
        .weight = weight.data,
        .expert_stride = weight.stride(0),
        .row_stride = weight.stride(1),
        .input = input.data,
        .input_strides = {input.stride(0), input.stride(1)},
        .out = out.data,
        .out_strides = {out.stride(0), out.stride(1)},
    };
    // Where two blocks on each of Hopper's SMs hold the whole grid, each thread can have twice as many loads in flight.
    const int tiles = ceil_div(p.columns, p.kColumns);
    Entry& for_one = p.pairs * tiles <= 2 * 132 ? one_in_few_blocks_ : one_;
    launch(experts.size(0) == 1 ? for_one : several_, target, {{p.pairs, tiles}, p.kBlock}, p, Pdl{});
  }

 private:
  Entry one_ = entry("one"), one_in_few_blocks_ = entry("one_in_few_blocks"), several_ = entry("several");
};

JK_LAUNCHER(TransposedProduct)

}  // namespace jk
