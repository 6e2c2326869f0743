// What a mixture of experts needs around its products: the choice of experts, and the weighted sum of their results.
#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/reduce.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;

// A softmax and its largest values, for one token. Of equal logits, the lower expert comes first.
__device__ __forceinline__ void route(const RouteParams& p) {
  constexpr int kPerLane = RouteParams::kMaxExperts / kWarp;
  const int lane = threadIdx.x;
  const char* const logits = p.logits + i64(blockIdx.x) * p.experts * sizeof(T);
  wait_for_inputs(p.pdl);
  u32 keys[kPerLane] = {};  // the logit in the high half, so that it sorts, and the expert in the low
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    load_if<2>(i * kWarp + lane < p.experts, logits + (i * kWarp + lane) * 2, keys + i);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const u32 high = ordered_bits(__uint_as_float(keys[i] << 16)) & 0xffff0000u;
    keys[i] = i * kWarp + lane < p.experts ? high | (0xffff - i * kWarp - lane) : 0;
  }
  const auto logit = [](u32 key) { return unpack<T>(__float_as_uint(from_ordered_bits(key)), 1); };

  u32 mine = 0, last = ~0u;
  for (int slot = 0; slot < p.slots; ++slot) {
    u32 best = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) best = max(best, keys[i] < last ? keys[i] : 0);
    last = __reduce_max_sync(~0u, best);
    mine = lane == slot ? last : mine;
  }
  const float top = logit(__shfl_sync(~0u, mine, 0));
  const auto weight = [&](u32 key) { return key ? ptx::exp2((logit(key) - top) * kLog2E) : 0.0f; };
  float total = p.renormalises ? weight(mine) : 0;
  if (!p.renormalises) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) total += weight(keys[i]);
  }
  const float share = weight(mine) / reduce_lanes(total, kWarp, Sum{});
  if (lane >= p.slots) return;
  const i64 at = i64(blockIdx.x) * p.slots + lane;
  p.chosen[at] = min(int(~mine & 0xffff), p.experts - 1);  // a NaN may have no key below `last`
  if (p.shares_f32) {
    reinterpret_cast<float*>(p.shares)[at] = share;
  } else {
    store_one_if<T>(true, p.shares + at * sizeof(T), share);
  }
}

__device__ __forceinline__ void combine(const CombineParams& p) {
  const int column = blockIdx.x * p.kBlock + threadIdx.x, first = blockIdx.y * p.slots;
  const i64 at = (i64(blockIdx.y) * p.width + column) * sizeof(T);
  wait_for_inputs(p.pdl);
  if (column >= p.width) return;
  float sum = load_one_if<T>(p.residual, p.residual + at);
  for (int start = first; start < first + p.slots; start += 8) {
    Chunk<T, 1, false> parts[8], shares[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Span exists{first + p.slots - start - i};
      parts[i].load(p.parts + (i64(start + i) * p.width + column) * sizeof(T), exists);
      shares[i].load(p.shares + (start + i) * value_size<T>(p.shares_f32), exists, p.shares_f32);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(parts[i][0], shares[i][0], sum);
  }
  store_one_if<T>(true, p.out + at, sum);
}

JK_KERNEL(JK_NAME(route), RouteParams, kWarp, route)
JK_KERNEL(JK_NAME(combine), CombineParams, CombineParams::kBlock, combine)

}  // namespace jk
