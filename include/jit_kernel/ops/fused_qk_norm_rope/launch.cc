#include <jit_kernel/host/heads.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class FusedQkNormRope : public runtime::Launcher {
 public:
  explicit FusedQkNormRope(runtime::Settings settings) : Launcher(settings) { JK_REQUIRE(head_dim_ <= kWidestHead); }

  void run(const Target& target, const Tensor& qkv, i64 heads_q, i64 heads_k, i64, i64, double eps,
           const Tensor& q_weight, const Tensor& k_weight, double base, bool, const Tensor& positions, double factor,
           double low, double high, double attention_factor, OptionalInt rotary_dim, Pdl pdl) {
    const Rope rope{base, factor, low, high, rotary_dim.given ? rotary_dim.value : head_dim_, yarn_};
    const i64 head_bytes = head_dim_ * qkv.itemsize();
    FusedParams<kWidestHead> params;
    params.qk = {
        .positions = as_indices(positions),
        .norm = as_head_norm(q_weight, k_weight, 0, eps),
        .rotary_pairs = int(rope.rotary_dim / 2),
        .part = {{qkv.data, 0, qkv.stride(0), head_bytes, int(heads_q)},
                 {qkv.data + heads_q * head_bytes, 0, qkv.stride(0), head_bytes, int(heads_k)}},
    };
    params.attention_factor = attention_factor;
    __builtin_memcpy(params.frequencies, frequencies_of(rope).turns, head_dim_ / 2 * sizeof(u64));
    const int run = layout_.pairs << interleave_;
    const bool aligned = qkv.is_aligned(run) && q_weight.is_aligned(run) && k_weight.is_aligned(run) &&
                         params.qk.rotary_pairs % layout_.pairs == 0;
    const Tokens tokens(qkv, 1);
    launch_qk(aligned ? choose(decode_threads(params.qk, tokens, layout_)) : unaligned_, target, params, tokens,
              layout_, pdl);
  }

 private:
  static constexpr int kWidestHead = 512;

  struct Rope {
    double base, factor, low, high;
    i64 rotary_dim;
    bool yarn;

    bool operator==(const Rope&) const = default;
  };

  struct Frequencies {
    u64 turns[kWidestHead / 2];
  };

  [[gnu::cold, gnu::noinline]] static void compute_frequencies(const Rope& rope, Frequencies& out) {
    const double ramp = (rope.low == rope.high ? rope.high + 0.001 : rope.high) - rope.low;
    out = {};
    for (int i = 0; i < rope.rotary_dim / 2; ++i) {
      long double frequency = __builtin_pow(rope.base, -2.0 * i / rope.rotary_dim);
      if (rope.yarn) {
        const double mix = __builtin_fmin(__builtin_fmax((i - rope.low) / ramp, 0.0), 1.0);
        frequency *= 1 - mix + mix / rope.factor;
      }
      const long double turns = frequency / 6.283185307179586476925286766559L;
      out.turns[i] = u64((turns - __builtin_floorl(turns)) * 0x1p64L);
    }
  }

  // Computing them takes as long as a launch. The layers of a process's models alternate between very few.
  static const Frequencies& frequencies_of(const Rope& rope) {
    constexpr int kKept = 8;
    static thread_local struct {
      Rope rope[kKept];
      Frequencies frequencies[kKept];
      u32 misses;
    } recent;
    for (int i = 0; i < kKept; ++i) {
      if (recent.rope[i] == rope) return recent.frequencies[i];
    }
    const int oldest = recent.misses++ % kKept;
    recent.rope[oldest] = rope;
    compute_frequencies(rope, recent.frequencies[oldest]);
    return recent.frequencies[oldest];
  }

  HeadEntry& choose(i64 threads) {
    if (is_small_launch(threads)) return decode_;
    return has_two_head_entry(head_dim_) && (is_small_launch(threads / 8) || !fast_memory_) ? two_heads_ : prefill_;
  }

  const int head_dim_ = macro("HEAD_DIM");
  const bool interleave_ = macro("INTERLEAVE"), yarn_ = macro("YARN"), fast_memory_ = has_fast_memory();
  const HeadLayout layout_{head_dim_};
  HeadEntry decode_{entry("decode"), 1, kHeadBlock, true}, two_heads_{entry("two_heads"), 2, kTwoHeadBlock};
  HeadEntry prefill_{entry("prefill"), layout_.prefill_heads}, unaligned_{entry("unaligned"), 1};
};

JK_LAUNCHER(FusedQkNormRope)

}  // namespace jk
