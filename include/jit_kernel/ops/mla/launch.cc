#include <jit_kernel/host/heads.h>
#include <jit_kernel/runtime/launcher.h>

#include <bit>

#include "params.h"

namespace jk {

class Mla : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& q_pe, const Tensor& latent, const Tensor& weight,
           const Tensor& positions, const Tensor& table, const Tensor& cache, const Tensor& slots, double eps, bool,
           const Tensor& scale, Pdl pdl) {
    const int lead = positions.ndim, pairs = table.size(1) / 2, width = latent.size(-1), rank = width - 2 * pairs;
    const int cache_lead = cache.ndim == 2 ? 1 : 2;
    const u32 lanes = std::bit_ceil(u32(ceil_div(pairs, kPairs)));
    MlaParams p{
        .positions = as_indices(positions),
        .table = as_angle_table(table),
        .query = as_heads(q_pe, lead, 2 * pairs),
        .latent = as_heads(latent, lead, width),
        .pairs = pairs,
        .lane_shift = std::countr_zero(lanes),
        .rank = rank,
        .inverse_rank = 1.0f / rank,
        .eps = float(eps),
        .weight = weight.data,
        .weight_f32 = weight.is<float>(),
        .store = as_slots(slots, Tokens(cache, cache_lead)),
    };
    p.store.cache[0] = as_heads(cache, cache_lead, width);
    p.store.scale[0] = scale.data;

    const bool aligned = pairs % kPairs == 0 && rank % kValues == 0 && rank <= kWarp * p.kHeldChunks * kValues &&
                         table.is_aligned(kPairs) && q_pe.is_aligned(query_run_) && latent.is_aligned(kValues) &&
                         weight.is_aligned(kValues) && cache.is_aligned(kValues);
    const Tokens tokens(latent, lead);
    const bool prefill = aligned && !is_small_launch(tokens.count() * (p.query.heads * lanes + kWarp));
    p.grid = make_grid(tokens, kWarp / lanes * (prefill ? p.kPrefillHeads : 1), p.query.heads, 1, 0);
    p.grid.tokens_ahead = prefetch_distance(tokens.per_batch, (p.query.heads * 2 * pairs + width) * latent.itemsize());
    const int warps = kHeadBlock / kWarp;
    Entry& chosen = prefill ? prefill_ : aligned ? decode_ : unaligned_;
    launch(chosen, target, {ceil_div(p.grid.groups, warps), {kWarp, warps}}, p, pdl);
  }

 private:
  static constexpr int kPairs = MlaParams::kPairs, kValues = MlaParams::kValues;

  const int query_run_ = kPairs << macro("INTERLEAVE");  // neighbouring values that a thread holds
  Entry decode_ = entry("decode"), prefill_ = entry("prefill"), unaligned_ = entry("unaligned");
};

JK_LAUNCHER(Mla)

}  // namespace jk
