#include <jit_kernel/host/heads.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Rotary : public runtime::Launcher {
 public:
  using Launcher::Launcher;

 protected:
  static constexpr int kPairs = RotaryParams::kPairs;
  const int run_ = kPairs << macro("INTERLEAVE");  // neighbouring values that a thread holds

  void rotate(const Target& target, RotaryParams& p, Tokens tokens, bool aligned, bool full_table, Pdl pdl) {
    aligned = aligned && p.pairs % kPairs == 0;
    const int per_head = ceil_div(p.pairs, kPairs);
    const i64 threads = tokens.count() * (p.in[0].heads + p.in[1].heads) * per_head;
    const bool grouped = aligned && (full_table || !is_small_launch(threads));
    p.grid = make_grid(tokens, grouped ? p.kPrefillHeads : 1, p.in[0].heads, p.in[1].heads, 0);
    const int lanes = per_head < kHeadBlock ? per_head : kHeadBlock;
    const int groups_per_block = kHeadBlock / lanes < 64 ? kHeadBlock / lanes : 64;
    Entry& chosen = full_table ? (aligned ? full_ : full_unaligned_)
                    : grouped  ? prefill_
                    : aligned  ? decode_
                               : unaligned_;
    const Dim3 grid{ceil_div(p.grid.groups, groups_per_block), ceil_div(per_head, lanes)};
    launch(chosen, target, {grid, {lanes, groups_per_block}}, p, pdl);
  }

 private:
  Entry decode_ = entry("decode"), prefill_ = entry("prefill"), unaligned_ = entry("unaligned");
  Entry full_ = entry("full_table"), full_unaligned_ = entry("full_table_unaligned");
};

// In place, with the table's row given by the token's position.
struct RotaryByPosition : Rotary {
  using Rotary::Rotary;

  void run(const Target& target, const Tensor& positions, const Tensor& query, const Tensor& key, i64 head_size,
           const Tensor& table, bool, Pdl pdl) {
    const int lead = positions.ndim;
    RotaryParams p{.positions = as_indices(positions), .table = as_angle_table(table), .pairs = int(table.size(1) / 2)};
    p.in[0] = p.out[0] = as_heads(query, lead, head_size);
    p.in[1] = p.out[1] = as_heads(key, lead, head_size);
    const bool aligned =
        head_size % run_ == 0 && query.is_aligned(run_) && key.is_aligned(run_) && table.is_aligned(kPairs);
    rotate(target, p, Tokens(query, lead), aligned, false, pdl);
  }
};

// From x into out, with the table's row given by the token's index.
struct RotaryByToken : Rotary {
  using Rotary::Rotary;

  void run(const Target& target, const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out, Pdl pdl,
           bool, bool) {
    const int lead = x.ndim - 2, row_dim = cos.ndim == 4;
    const i64 dim = x.size(-1);
    RotaryParams p{
        .table = {cos.data, sin.data, cos.stride(row_dim), sin.stride(row_dim), cos.size(row_dim), cos.is<float>()},
        .pairs = int(dim / 2),
        .in = {as_heads(x, lead, dim)},
        .out = {as_heads(out, lead, dim)},
    };
    const bool full_table = cos.size(-1) == dim;
    const int table_run = full_table ? run_ : kPairs;
    const bool aligned =
        x.is_aligned(run_) && out.is_aligned(run_) && cos.is_aligned(table_run) && sin.is_aligned(table_run);
    rotate(target, p, Tokens(x, lead), aligned, full_table, pdl);
  }
};

JK_LAUNCHER(RotaryByPosition)
JK_LAUNCHER(RotaryByToken)

}  // namespace jk
