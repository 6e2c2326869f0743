// Chooses each row's next token: repetition penalty, banned tokens, temperature, top-k, top-p and min-p, in that order.
//
// A block takes a row. A token's key is its score over its index, so all keys differ, and a cut is found by bisection
// however many scores are equal. Masses are integers, and the draw is a race between tokens. So neither depends on the
// order in which threads find the candidates, and a seed repeats the result.
#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/entry.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
constexpr int N = kVector<T>, kBlock = SampleParams::kBlock;
constexpr u32 kInfinityBits = 0x7f800000;
constexpr float kUnitMass = 0x1p40f;  // a lighter token than 2^-40 of the best has none

__device__ __forceinline__ float score_of(u64 key) { return from_ordered_bits(key >> 32); }

// Of the keys on both sides of a pivot: the weight and the least of those from it on, and the greatest below it.
struct Sides {
  u64 weight = 0, least_above = ~0ull, greatest_below = 0;

  static __device__ __forceinline__ Sides of(u64 key, u64 weight, u64 pivot) {
    return key >= pivot ? Sides{weight, key, 0} : Sides{0, ~0ull, key};
  }

  __device__ __forceinline__ void add(const Sides& other) {
    weight += other.weight;
    least_above = min(least_above, other.least_above), greatest_below = max(greatest_below, other.greatest_below);
  }
};

__device__ __forceinline__ u64 warp_max(u64 value) {
  const u32 high = ptx::warp_max(value >> 32);
  return u64(high) << 32 | ptx::warp_max(value >> 32 == high ? u32(value) : 0);
}

__device__ __forceinline__ Sides over_warp(const Sides& own) {
  u64 weight = 0;
#pragma unroll
  for (int shift = 0; shift < 64; shift += 22)
    weight += u64(ptx::warp_sum(u32(own.weight >> shift) & 0x3fffff)) << shift;
  return {weight, ~warp_max(~own.least_above), warp_max(own.greatest_below)};
}

__device__ __noinline__ Sides over_block(Sides own) {
  __shared__ u64 of_warp[3][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  own = over_warp(own);
  __syncthreads();  // the last call's are read
  if (lane == 0)
    of_warp[0][warp] = own.weight, of_warp[1][warp] = own.least_above, of_warp[2][warp] = own.greatest_below;
  __syncthreads();
  return over_warp({of_warp[0][lane], of_warp[1][lane], of_warp[2][lane]});
}

// The greatest key in [low, high] from which on the keys weigh at least `wanted`, or `low` if there is none.
// `own_sides(pivot)` gives those of this thread's share of them.
template <class OwnSides>
__device__ __forceinline__ u64 find_cut(u64 low, u64 high, u64 wanted, OwnSides own_sides) {
  while (low < high) {
    const Sides all = over_block(own_sides(high - (high - low) / 2));
    if (all.weight >= wanted) {
      low = all.least_above;
    } else {
      high = all.greatest_below;
    }
  }
  return low;
}

// An exponential variable, from SplitMix64. It is accurate near zero, where an unlikely token wins.
__device__ __forceinline__ float waiting_time(u64 seed, u32 token) {
  u64 bits = seed + (token + 1ull) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return -log1pf(-__ull2float_rz((bits ^ bits >> 31) | 1) * 0x1p-64f);
}

template <bool kAligned>
class Row {
 public:
  __device__ __forceinline__ explicit Row(const SampleParams& p)
      : p_(p), logits_(p.logits + blockIdx.x * p.stride), marks_(p.marks + blockIdx.x * p.marks_stride) {}

  // Calls `visit(token, key of its score)` for this thread's share of the vocabulary.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    constexpr int kInFlight = kAligned ? 5 : 1;
    const u32 wanted = (p_.penalty != 1 ? p_.kSeen : 0) | (p_.bans ? p_.kBanned : 0);
#pragma unroll 1
    for (int first = threadIdx.x * N; first < p_.vocabulary; first += kInFlight * kBlock * N) {
      Chunk<T, N, kAligned> logits[kInFlight];
      u32 marks[kInFlight][2] = {};
#pragma unroll
      for (int c = 0; c < kInFlight; ++c) {
        const int start = first + c * kBlock * N;
        logits[c].load(logits_ + start * sizeof(T), Span{p_.vocabulary - start});
        load_if<N>(wanted && start < p_.vocabulary, reinterpret_cast<const char*>(marks_ + start), marks[c]);
      }
#pragma unroll
      for (int c = 0; c < kInFlight; ++c) {
        const int start = first + c * kBlock * N;
        if (start >= p_.vocabulary) break;
        float scores[N];
#pragma unroll
        for (int i = 0; i < N; ++i) scores[i] = logits[c][i];
        if ((marks[c][0] | marks[c][1]) & wanted * 0x01010101u) {
#pragma unroll
          for (int i = 0; i < N; ++i) scores[i] = processed(scores[i], marks[c][i / 4] >> i % 4 * 8 & wanted);
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {
          // Adding zero makes both zeros one, and every NaN the greatest key.
          if (kAligned || start + i < p_.vocabulary) visit(start + i, ordered_bits(scores[i] + 0.0f));
        }
      }
    }
  }

 private:
  __device__ __forceinline__ float processed(float score, u32 marks) const {
    const float penalised = score < 0 ? score * p_.penalty : score / p_.penalty;
    return marks & p_.kBanned ? -__uint_as_float(kInfinityBits) : marks ? penalised : score;
  }

  const SampleParams& p_;
  const char* const logits_;
  const u8* const marks_;
};

// This thread's share of the candidates from a cut on. Mostly that is one, which stays in a register.
struct Kept {
  const u64* candidates;
  int count;
  u64 first, cut;

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for (int i = threadIdx.x; i < count; i += kBlock) {
      if (const u64 key = i < kBlock ? first : candidates[i]; key >= cut) visit(key);
    }
  }
};

// `own` is this thread's best key, and `best` the row's.
template <bool kAligned>
__device__ __forceinline__ u32 draw(const SampleParams& p, const Row<kAligned>& row, u64 own, u64 best) {
  __shared__ int count;
  const float top = score_of(best), exponent = kLog2E / p.temperature;
  const auto weight = [&](u64 key) { return ptx::exp2((score_of(key) - top) * exponent); };
  const auto mass = [&](u64 key) { return u64(weight(key) * kUnitMass); };
  const u64 highest = best | 0xffffffffu;

  // Only few tokens can pass a cut. The k-th best of the threads' bests is no better than the k-th best token, and
  // tokens that weigh less than (1 - p) / vocabulary each are too light to stay even together.
  u32 bound = 0;
  if (p.top_k && p.top_k <= kBlock) {
    bound = find_cut(0, highest, p.top_k, [&](u64 pivot) { return Sides::of(own, 1, pivot); }) >> 32;
  } else if (!p.top_k && p.top_p < 1) {
    bound = ordered_bits(top + (__log2f((1 - p.top_p) / p.vocabulary) - 1) / exponent);
  }
  u64* const candidates = p.candidates + i64(blockIdx.x) * p.vocabulary;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  Sides all;
  if (own >> 32 >= bound || !p.top_k) {
    row.for_each([&](u32 token, u32 score) {
      if (score >= bound) {
        candidates[atomicAdd(&count, 1)] = u64(score) << 32 | token;
      } else if (!p.top_k) {
        all.weight += mass(u64(score) << 32);
      }
    });
  }
  __syncthreads();
  Kept kept{candidates, count, threadIdx.x < count ? candidates[threadIdx.x] : 0, u64(bound) << 32};

  if (p.top_k) {  // it keeps every token with the k-th score
    kept.cut = find_cut(kept.cut, highest, p.top_k, [&](u64 pivot) {
      Sides sides;
      kept.for_each([&](u64 key) { sides.add(Sides::of(key >> 32 << 32, 1, pivot)); });
      return sides;
    });
  }
  if (p.top_p < 1) {  // it cuts among equal scores as a stable sort does
    kept.for_each([&](u64 key) { all.weight += mass(key); });
    const u64 wanted = max(u64(ceil(double(p.top_p) * over_block(all).weight)), 1ull);
    kept.cut = find_cut(kept.cut, highest, wanted, [&](u64 pivot) {
      Sides sides;
      kept.for_each([&](u64 key) { sides.add(Sides::of(key, mass(key), pivot)); });
      return sides;
    });
  }
  Sides race;
  kept.for_each([&](u64 key) {
    const float pace = weight(key) >= p.min_p ? weight(key) / waiting_time(p.seeds[blockIdx.x], key) : 0;
    race.greatest_below = max(race.greatest_below, u64(__float_as_uint(pace)) << 32 | u32(key));
  });
  return over_block(race).greatest_below;
}

template <bool kAligned>
__device__ __forceinline__ void sample(const SampleParams& p) {
  const Row<kAligned> row(p);
  u32 own_score = 0, own_token = 0;
  row.for_each([&](u32 token, u32 score) {
    if (score > own_score) own_score = score, own_token = token;
  });
  const u64 own = u64(own_score) << 32 | ~own_token, best = over_block({.greatest_below = own}).greatest_below;
  const bool has_distribution = fabsf(score_of(best)) < __uint_as_float(kInfinityBits);
  const u32 token = p.draws && has_distribution ? draw(p, row, own, best) : ~u32(best);
  if (threadIdx.x) return;

  i64* const state = p.state + blockIdx.x;
  i64& status = state[gridDim.x];
  u8& mark = p.marks[blockIdx.x * p.marks_stride + token];
  state[0] = status == p.kFinished ? p.pad : token;
  if (status == p.kUnfinished)
    status = p.draws && !has_distribution ? p.kNoDistribution : mark & p.kStops ? p.kFinished : status;
  if (p.report) p.report[blockIdx.x] = state[0], p.report[gridDim.x + blockIdx.x] = status;
  mark |= p.kSeen;
  ++state[2 * gridDim.x], ++state[3 * gridDim.x];
}

JK_KERNEL(JK_NAME(aligned), SampleParams, kBlock, sample<true>)
JK_KERNEL(JK_NAME(unaligned), SampleParams, kBlock, sample<false>)

}  // namespace jk
