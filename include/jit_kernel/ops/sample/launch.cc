#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Sample : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& logits, const Tensor& state, const Tensor& marks,
           const Tensor& candidates, const Tensor& seeds, i64 pad, double penalty, bool bans, double temperature,
           i64 top_k, double top_p, double min_p, const Tensor& report) {
    const int vocabulary = logits.size(1), vector = 16 / logits.itemsize();
    JK_REQUIRE(marks.is_aligned(8));
    SampleParams p{
        .draws = bool(seeds),
        .bans = bans,
        .vocabulary = vocabulary,
        .top_k = top_k < vocabulary ? int(top_k) : 0,
        .penalty = float(penalty),
        .temperature = float(temperature),
        .top_p = float(top_p),
        .min_p = float(min_p),
        .logits = logits.data,
        .stride = logits.stride(0),
        .marks = reinterpret_cast<u8*>(marks.data),
        .marks_stride = marks.stride(0),
        .candidates = reinterpret_cast<u64*>(candidates.data),
        .seeds = reinterpret_cast<const i64*>(seeds.data),
        .pad = pad,
        .state = reinterpret_cast<i64*>(state.data),
        .report = reinterpret_cast<i64*>(report.data),
    };
    const bool aligned = vocabulary % vector == 0 && logits.is_aligned(vector);
    // Without PDL, since the next step reads the lengths before its own wait.
    launch(aligned ? aligned_ : unaligned_, target, {logits.size(0), p.kBlock}, p, Pdl{false});
  }

 private:
  Entry aligned_ = entry("aligned"), unaligned_ = entry("unaligned");
};

JK_LAUNCHER(Sample)

}  // namespace jk
