#include <jit_kernel/host/heads.h>
#include <jit_kernel/host/python.h>

#include "params.h"

namespace jk {

struct Rope {
  double base, factor, low, high;
  i64 rotary_dim;

  bool operator==(const Rope&) const = default;
};

[[gnu::cold, gnu::noinline]] void compute_frequencies(const Rope& rope, Frequencies& out) {
  const double ramp = (rope.low == rope.high ? rope.high + 0.001 : rope.high) - rope.low;
  out = {};
  for (int i = 0; i < rope.rotary_dim / 2; ++i) {
    long double frequency = __builtin_pow(rope.base, -2.0 * i / rope.rotary_dim);
    if (JIT_YARN) {
      const double mix = __builtin_fmin(__builtin_fmax((i - rope.low) / ramp, 0.0), 1.0);
      frequency *= 1 - mix + mix / rope.factor;
    }
    const long double turns = frequency / 6.283185307179586476925286766559L;
    out.turns[i] = u64((turns - __builtin_floorl(turns)) * 0x1p64L);
  }
}

// Computing them takes as long as a launch. A model's layers alternate between very few.
const Frequencies& frequencies_of(const Rope& rope) {
  constexpr int kKept = 4;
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

void fused_qk_norm_rope(const Tensor& qkv, i64 heads_q, i64 heads_k, i64 heads_v, i64 head_dim, double eps,
                        const Tensor& q_weight, const Tensor& k_weight, double base, bool is_neox,
                        const Tensor& positions, double factor, double low, double high, double attention_factor,
                        OptionalInt rotary_dim, Pdl pdl) {
  const Rope rope{base, factor, low, high, rotary_dim.given ? rotary_dim.value : kHeadDim};
  JK_REQUIRE(head_dim == kHeadDim && is_neox != kInterleave && (factor != 1) == JIT_YARN);
  JK_REQUIRE(u64(heads_q) <= kMaxHeads && u64(heads_k) <= kMaxHeads && u64(heads_v) <= kMaxHeads);
  JK_REQUIRE(qkv.is<T>() && qkv.ndim == 2 && qkv.has_dense_rows());
  JK_REQUIRE(qkv.size(1) == (heads_q + heads_k + heads_v) * kHeadDim);
  JK_REQUIRE(rope.rotary_dim > 0 && rope.rotary_dim <= kHeadDim && rope.rotary_dim % 2 == 0);
  JK_REQUIRE(base > 0 && factor > 0 && is_finite(base) && is_finite(factor));
  JK_REQUIRE(is_finite(low) && is_finite(high) && is_finite(attention_factor));
  JK_REQUIRE(same_device(qkv, q_weight, k_weight, positions) && is_writable(qkv, q_weight, k_weight, positions));

  constexpr i64 kHeadBytes = kHeadDim * sizeof(T);
  FusedParams params;
  params.qk = {
      .positions = as_indices(positions, qkv, 1),
      .norm = as_head_norm<T, kHeadDim>(q_weight, k_weight, eps),
      .rotary_pairs = int(rope.rotary_dim / 2),
      .part = {{qkv.data, 0, qkv.stride(0), kHeadBytes, int(heads_q)},
               {qkv.data + heads_q * kHeadBytes, 0, qkv.stride(0), kHeadBytes, int(heads_k)}},
  };
  params.attention_factor = attention_factor;
  params.frequencies = frequencies_of(rope);
  constexpr int kRun = Shape::kPairs << kInterleave;
  const bool aligned = qkv.is_aligned(kRun) && q_weight.is_aligned(kRun) && k_weight.is_aligned(kRun);
  launch_qk<kHeadDim>(params, qkv.device, Tokens(qkv, 1), aligned, pdl, [&](i64 threads) -> HeadForm& {
    static HeadForm few{{"few_heads"}, 1, kHeadBlock}, two{{"two_heads"}, 2, kTwoHeadBlock};
    static HeadForm many{{"many_heads"}, Shape::kManyHeads, kGroupedBlock};
    if (is_small_launch(threads)) return few;
    return kHasTwoHeads && (is_small_launch(threads / 8) || !has_fast_memory(qkv.device)) ? two : many;
  });
}

}  // namespace jk

JK_EXPORT(fused_qk_norm_rope, jk::fused_qk_norm_rope)
