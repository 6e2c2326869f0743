#include <jit_kernel/runtime/launcher.h>

#include <algorithm>

#include "params.h"

namespace jk {

class Product : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& out, const Tensor& weight, const Tensor& bias,
           const Tensor& out2, const Tensor& weight2, const Tensor& bias2, const Tensor& out3, const Tensor& weight3,
           const Tensor& bias3, OptionalInt gate, const Tensor& gain, double eps, bool adds_one, const Tensor& residual,
           const Tensor& experts, bool in_step, const Tensor& out4, const Tensor& weight4, const Tensor& bias4,
           const Tensor& up) {
    // Python's check does not see addresses.
    for (const Tensor* each : {&input, &weight, &weight2, &weight3, &weight4, &gain}) {
      if (!each->is_aligned(8)) fail("ValueError", "matvec: the input and the weights must be aligned to 16 bytes");
    }
    const int width = input.size(-1), slots = experts ? experts.size(1) : 1;
    const int tokens = experts ? experts.size(0) : input.numel() / width;
    const bool is_by_slot = experts && input.ndim == 3;  // which is dense, even where one slot has no stride
    const auto layer = [](const Tensor& matrix, const Tensor& added, const Tensor& result) -> ProductParams::Layer {
      if (!matrix) return {.first_block = 0x7fffffff};
      return {matrix.data, matrix.stride(-2),           added.data, result.data, int(matrix.size(-2)),
              0x7fffffff,  result && result.is<float>()};
    };
    ProductParams p{
        .preloads = in_step && !experts,
        .releases_now = in_step && tokens == 1,
        .gated = gate.given && !up,
        .gates_given = bool(up),
        .adds_one = adds_one,
        .input_by_slot = is_by_slot,
        .function = int(gate.value),
        .tokens = tokens,
        .width = width,
        .eps = float(eps),
        .input = input.data,
        .input_stride = is_by_slot ? width * input.itemsize() : input.stride(-2),
        .gain = gain.data,
        .given = up ? up.data : residual.data,
        .experts = reinterpret_cast<const i64*>(experts.data),
        .expert_stride = experts ? weight.stride(0) : 0,
        .slots = slots,
        .layers = {layer(weight, bias, out), layer(weight2, bias2, out2), layer(weight3, bias3, out3),
                   layer(weight4, bias4, out4)},
    };
    const int copies = experts ? tokens * slots : 1;
    const i64 rows = i64(p.layers[0].rows + p.layers[1].rows + p.layers[2].rows + p.layers[3].rows) * copies;
    const auto [tile, warps] = tokens == 1 ? for_one_token(width, rows) : for_several(width, rows, p.gated);
    int blocks = 0;
    for (ProductParams::Layer& each : p.layers) {
      if (!each.out) continue;
      each.first_block = blocks;
      blocks += ceil_div(each.rows, p.gated ? tile / 2 : tile);
    }
    Entry& entry = tokens == 1 ? one_[tile / 8] : several_[tile / 16];
    launch(entry, target, {{blocks, copies}, warps * kWarp}, p, Pdl{});
  }

 private:
  struct Tiling {
    int rows, warps;  // of a block
  };

  // A thread holds 8 chunks of weights. Two even passes over the width beat one, and blocks of over 8 warps lose.
  static Tiling for_one_token(int width, i64 rows) {
    if (width > 2048 && rows >= 4096) {  // where small blocks keep more of the memory busy
      const int pieces = ceil_div(width, 16 * kWarp);
      return {4, int(ceil_div(pieces, ceil_div(pieces, 4)))};
    }
    const int tile = rows >= 2048 || width > 4096 ? 8 : 4, pieces = ceil_div(width, 64 / tile * kWarp);
    if (pieces > 8) return {tile, int(ceil_div(pieces, ceil_div(pieces, 8)))};
    return {tile, tile == 8 && pieces % 2 == 0 ? pieces / 2 : pieces};
  }

  // Each block reads all of the input, so it takes more rows where there are many. Few blocks need more warps.
  static Tiling for_several(int width, i64 rows, bool is_gated) {
    const int tile = rows >= 16384 ? 32 : rows >= 2048 || is_gated ? 16 : 8;
    const int warps = rows <= 160 * tile ? 16 : rows <= 256 * tile ? 8 : width < 1024 ? 2 : 4;
    return {tile, std::min<int>(ceil_div(width, tile == 8 ? 128 : 64), warps)};
  }

  Entry one_[2] = {entry("one_by_4"), entry("one_by_8")};
  Entry several_[3] = {entry("several_by_8"), entry("several_by_16"), entry("several_by_32")};
};

JK_LAUNCHER(Product)

}  // namespace jk
