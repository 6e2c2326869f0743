#include <jit_kernel/host/heads.h>
#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Rotary : public runtime::Launcher {
 public:
  using Launcher::Launcher;

 protected:
  static constexpr int kPairs = RotaryParams::kPairs, kMaxGridY = 65535;
  const int run_ = kPairs << macro("INTERLEAVE");  // neighbouring values that a thread holds

  void rotate(const Target& target, RotaryParams& p, Tokens tokens, int itemsize, bool aligned, bool full_table,
              Pdl pdl) {
    aligned = aligned && p.pairs % kPairs == 0;
    const int per_head = ceil_div(p.pairs, kPairs);
    const i64 threads = tokens.count() * (p.in[0].heads + p.in[1].heads) * per_head;
    const bool decode =
        aligned && !full_table && is_small_launch(threads) && per_head <= kHeadBlock && tokens.count() <= kMaxGridY;
    const bool grouped = aligned && !decode;
    p.grid = make_grid(tokens, grouped ? p.kPrefillHeads : 1, p.in[0].heads, p.in[1].heads, 0);
    p.grid.tokens_ahead =
        prefetch_distance(tokens.per_batch, i64(p.in[0].heads + p.in[1].heads) * p.pairs * 2 * itemsize);
    const int lanes = per_head < kHeadBlock ? per_head : kHeadBlock;
    const int groups_per_block = kHeadBlock / lanes < 64 ? kHeadBlock / lanes : 64;
    Entry& chosen = full_table ? (aligned ? full_ : full_unaligned_)
                    : grouped  ? prefill_
                    : decode   ? decode_
                               : unaligned_;
    const Dim3 grid = decode ? decode_grid(p.grid, tokens, groups_per_block)
                             : Dim3{ceil_div(p.grid.groups, groups_per_block), ceil_div(per_head, lanes)};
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
    rotate(target, p, Tokens(query, lead), query.itemsize(), aligned, false, pdl);
  }
};

// From x into out, with the table's row given by the token's index.
struct RotaryByToken : Rotary {
  using Rotary::Rotary;

  void run(const Target& target, const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out, Pdl pdl,
           bool, bool) {
    const int lead = x.ndim - 2, row_dim = cos.ndim > 2;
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
    Tokens tokens(x, lead);
    if (!row_dim || cos.size(0) == 1) return rotate(target, p, tokens, x.itemsize(), aligned, full_table, pdl);

    // Each batch element has a table of its own. They make one long sequence where the strides allow, as they mostly
    // do.
    const i64 length = tokens.per_batch;
    const auto joins = [&](const Tensor& tensor) {
      return length == 1 || tensor.stride(0) == length * tensor.stride(1);
    };
    const bool joined = joins(x) && joins(out) && joins(cos) && joins(sin);
    const int step_dim = length == 1 ? 0 : 1;
    const i64 launches = joined ? 1 : tokens.batches;
    tokens.per_batch = p.table.rows = joined ? tokens.count() : length, tokens.batches = 1;
    p.in[0].token_stride = x.stride(step_dim), p.out[0].token_stride = out.stride(step_dim);
    p.table.cos_stride = cos.stride(step_dim), p.table.sin_stride = sin.stride(step_dim);
    for (i64 batch = 0; batch < launches; ++batch) {
      rotate(target, p, tokens, x.itemsize(), aligned, full_table, pdl);
      p.in[0].data += x.stride(0), p.out[0].data += out.stride(0);
      p.table.cos += cos.stride(0), p.table.sin += sin.stride(0);
    }
  }
};

JK_LAUNCHER(RotaryByPosition)
JK_LAUNCHER(RotaryByToken)

}  // namespace jk
