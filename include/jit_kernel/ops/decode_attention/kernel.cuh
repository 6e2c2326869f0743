// Attention of one new token for each row, whose K and V it also stores, after their QK norm and RoPE if asked.
//
// The grid is (splits, KV heads times slices of V times blocks of query heads, batch). A warp takes 16 cached tokens at
// a time, straight into the registers of the matrix units, with the query heads of a group as the rows of one product.
// The cache was written by earlier steps, so it is read before the PDL wait. The last split to finish merges all, in a
// fixed order.
#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/convert.cuh>
#include <jit_kernel/device/reduce.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
using Params = DecodeAttentionParams;
constexpr int D = JIT_HEAD_DIM, kHeads = Params::kHeads, kWarps = JIT_WARPS, kTile = 16 * kWarps;
constexpr bool kIsLatent = JIT_LATENT_DIM;  // whether a value is the start of its key
constexpr int kValueDim = kIsLatent ? JIT_LATENT_DIM : JIT_VALUE_DIM ? JIT_VALUE_DIM : D;
constexpr int kKeyBytes = D * sizeof(T), kValueBytes = kValueDim * sizeof(T), kValueAt = kIsLatent ? 0 : kKeyBytes;
constexpr int kRowBytes = kIsLatent ? kKeyBytes : kKeyBytes + kValueBytes;
// Keys, and the slice of the values that a block takes, are padded with zeros to whole warps.
constexpr int kPadded = (D + kWarp - 1) / kWarp * kWarp, kSlice = JIT_SLICE, kPerLane = kSlice / kWarp;
constexpr int kSlices = (kValueDim + kSlice - 1) / kSlice;
constexpr bool kIsWide = D > 256;                 // its keys leave no registers for a RoPE, or to hold the queries
constexpr int kValueWords = kSlice % 64 ? 2 : 4;  // in one load of V
constexpr int kLongestUnsplit = 384;              // for fewer tokens, merging costs more than splitting saves
constexpr float kNoScore = -1e30f;                // finite, so that a difference of two is no NaN

// The new token's heads: the block's of Q, and then K. The padding spreads the rows over the banks.
using NewHeads = u32[kHeads + 1][kPadded / 2 + 4];

// Whether a value has this byte of the block's slice.
__device__ __forceinline__ bool is_in_value(int slice, int byte) {
  return kValueDim % kSlice == 0 || slice * kSlice * int(sizeof(T)) + byte < kValueBytes;
}

// What a warp, a split or the whole has for one head: scores are in units of log 2, and `sums` are not yet divided.
struct Partial {
  float top = kNoScore, total = 0, sums[kPerLane] = {};
};

__device__ __forceinline__ float score_of(const Params& p, float product) {
  const float score = product * p.scale;
  return (p.softcap ? p.softcap * (2 * falling_sigmoid(score / p.softcap * (-2 * kLog2E)) - 1) : score) * kLog2E;
}

// A warp loads up to kEach of the new heads. A lane has word i of a head's first half, and its RoPE partner.
class NewHeadLoader {
 public:
  __device__ __forceinline__ NewHeadLoader(const Params& p, int kv_head, int first_head, int heads)
      : p_(p), kv_head_(kv_head), first_head_(first_head), heads_(heads) {
    for_words([&](int j, int half, int at) {
#pragma unroll
      for (int part = 0; part < 2; ++part)
        ptx::load_if<4>(!kIsWide && exists(j) && p.weights[part], p.weights[part] + at, &weights_[part][j][half]);
    });
  }

  // After the PDL wait.
  __device__ __forceinline__ void load_into(NewHeads& heads) {
    u32 words[kEach][kWords][2] = {}, cos[kWords][2] = {}, sin[kWords][2] = {};
    for_words([&](int j, int half, int at) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) ptx::load_if<4>(exists(j) && has_row(i), source(row(i)) + at, &words[i][j][half]);
      const int column = p_.by_value ? at : at - half * (kKeyBytes / 2);
      if (kIsWide) return;
      ptx::load_if<4>(exists(j) && p_.cos, p_.cos + blockIdx.z * p_.cos_stride + column, &cos[j][half]);
      ptx::load_if<4>(exists(j) && p_.cos, p_.sin + blockIdx.z * p_.sin_stride + column, &sin[j][half]);
    });
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (row(i) > kHeads) break;
      const bool is_key = row(i) == kHeads;
      if (!kIsWide && p_.cos && (is_key ? p_.turns_key : has_row(i))) turn(words[i], is_key, cos, sin);
      if (int(threadIdx.x % kWarp) < (kPadded - D) / 2) heads[row(i)][D / 2 + threadIdx.x % kWarp] = 0;
      for_words([&](int j, int half, int at) {
        if (exists(j)) heads[row(i)][at / 4] = words[i][j][half];
      });
    }
  }

 private:
  static constexpr int kEach = (kHeads + kWarps) / kWarps, kWords = (D / 4 + kWarp - 1) / kWarp;
  using Words = u32[kWords][2];

  static __device__ __forceinline__ bool exists(int j) { return j * kWarp + threadIdx.x % kWarp < D / 4; }
  static __device__ __forceinline__ int row(int i) { return i * kWarps + threadIdx.x / kWarp; }
  __device__ __forceinline__ bool has_row(int i) const { return row(i) < heads_ || row(i) == kHeads; }

  template <class Body>
  static __device__ __forceinline__ void for_words(Body body) {
#pragma unroll
    for (int n = 0; n < 2 * kWords; ++n)
      body(n / 2, n % 2, (n / 2 * kWarp + threadIdx.x % kWarp) * 4 + n % 2 * (kKeyBytes / 2));
  }

  __device__ __forceinline__ const char* source(int row) const {
    const Params::Heads& part = p_.parts[row >= kHeads];
    return part.base + blockIdx.z * part.batch_stride +
           (row < kHeads ? first_head_ + row : kv_head_) * part.head_stride;
  }

  __device__ __forceinline__ void turn(Words& words, bool is_key, const Words& cos, const Words& sin) const {
    float squares = 0;
    for_words([&](int j, int half, int) {
#pragma unroll
      for (int i = 0; i < 2; ++i) squares = fmaf(unpack<T>(words[j][half], i), unpack<T>(words[j][half], i), squares);
    });
    const float scale = p_.normalises ? ptx::rsqrt(reduce_lanes(squares, kWarp, Sum{}) / D + p_.eps) : 1.0f;
    const float offset = p_.weights[is_key] ? p_.weight_offset : 1.0f;
#pragma unroll
    for (int j = 0; j < kWords; ++j) {
      float x[2][2], y[2][2];  // by half, then by value of the word
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const u32 weight = is_key ? weights_[1][j][n / 2] : weights_[0][j][n / 2];
        x[n / 2][n % 2] = unpack<T>(words[j][n / 2], n % 2) * scale * (unpack<T>(weight, n % 2) + offset);
      }
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float partner = n / 2 ? x[0][n % 2] : -x[1][n % 2];
        y[n / 2][n % 2] =
            fmaf(x[n / 2][n % 2], unpack<T>(cos[j][n / 2], n % 2), partner * unpack<T>(sin[j][n / 2], n % 2));
      }
      words[j][0] = pack<T>(y[0]), words[j][1] = pack<T>(y[1]);
    }
  }

  const Params& p_;
  const int kv_head_, first_head_, heads_;
  u32 weights_[2][kWords][2] = {};
};

// A warp's walk over the cached tokens [first, end), 16 of each kTile.
class CachedTokens {
 public:
  __device__ __forceinline__ CachedTokens(const char* keys, int slice, int first, int end)
      : keys_(keys),
        values_(keys + kValueAt + slice * kSlice * sizeof(T)),
        slice_(slice),
        end_(end),
        at_(first + threadIdx.x / kWarp * 16) {
    load_keys(at_), load_values(at_);
    // Where the kernel before still runs, that is time to fetch more than registers hold.
#pragma unroll
    for (int n = 0; n < 2 * ((kRowBytes + 255) / 256); ++n) {
      const int token = at_ + (1 + n % 2) * kTile + threadIdx.x % 16;
      const int byte = n / 2 * 256 + (threadIdx.x & 16) * 8;
      ptx::prefetch_l2_if(token < end_ && byte < kRowBytes, row(keys_, token) + byte);
    }
  }

  // Leaves for each head the warp's top score and total, and its sums.
  __device__ __forceinline__ void attend(const Params& p, const NewHeads& heads, float (&scores)[kHeads][2],
                                         float (&sums_out)[kHeads][kSlice + 4], int count) {
    const auto query_at = [&](int c) { return *reinterpret_cast<const uint4*>(&heads[group()][c * 16 + part() * 4]); };
    uint4 queries[kPadded / 32];
#pragma unroll
    for (int c = 0; c < kPadded / 32 && !kIsWide; ++c) queries[c] = query_at(c);
    float sums[kSlice / 16][4] = {}, top = kNoScore, total = 0;
#pragma unroll 1
    for (; at_ < end_; at_ += kTile) {
      float products[2][4] = {}, weights[4];
#pragma unroll
      for (int n = 0; n < kPadded / 16; ++n) {
        if (kIsWide && n % 2 == 0) queries[n / 2] = query_at(n / 2);
        const u32(&key)[4] = keys_held_[n % 2][n / 2];
        ptx::mma<T>(products[n % 2], queries[n / 2].x, 0, queries[n / 2].y, 0, key[0], key[1]);
        ptx::mma<T>(products[n % 2], queries[n / 2].z, 0, queries[n / 2].w, 0, key[2], key[3]);
      }
      load_keys(at_ + kTile);
      float new_top = top;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] = at_ + token(i) < end_ ? score_of(p, products[i / 2][i % 2]) : 2 * kNoScore;
        new_top = fmaxf(new_top, weights[i]);
      }
      new_top = reduce_lanes(new_top, 4, [](float a, float b) { return fmaxf(a, b); });
      const float kept = ptx::exp2(top - new_top);
      top = new_top, total *= kept;
#pragma unroll
      for (int i = 0; i < 4; ++i) total += weights[i] = ptx::exp2(weights[i] - top);
      // The second product is transposed: its rows are two neighbouring values of V, and its columns the heads.
      const float of_column[] = {__shfl_sync(~0u, kept, part() * 8), __shfl_sync(~0u, kept, part() * 8 + 4)};
      const u32 first_pair = pack<T>(weights), second_pair = pack<T>(weights + 2);
#pragma unroll
      for (int word = 0; word < kSlice / 16; ++word) {
        const auto of_tokens = [&](int i, u32 halves) {
          const int load = word / kValueWords, at = word % kValueWords;
          return __byte_perm(values_held_[i][load][at], values_held_[i + 1][load][at], halves);
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[word][i] *= of_column[i % 2];
        ptx::mma<T>(sums[word], of_tokens(0, 0x5410), of_tokens(0, 0x7632), of_tokens(2, 0x5410), of_tokens(2, 0x7632),
                    first_pair, second_pair);
      }
      load_values(at_ + kTile);
    }
    total = reduce_lanes(total, 4, Sum{});
    if (part() == 0) scores[group()][0] = top, scores[group()][1] = total;
#pragma unroll
    for (int n = 0; n < kSlice / 8; ++n) {
      const int word = n / 2, head = part() * 2 + n % 2;
      const int dim = 2 * ((word / kValueWords * 8 + group()) * kValueWords + word % kValueWords);
      if (head < count) *reinterpret_cast<float2*>(&sums_out[head][dim]) = {sums[word][n % 2], sums[word][n % 2 + 2]};
    }
  }

 private:
  static __device__ __forceinline__ int group() { return threadIdx.x % kWarp / 4; }
  static __device__ __forceinline__ int part() { return threadIdx.x % 4; }
  // Of the 16, the one whose score is this lane's i-th.
  static __device__ __forceinline__ int token(int i) { return i / 2 * 8 + part() * 2 + i % 2; }

  __device__ __forceinline__ const char* row(const char* base, int index) const {
    return base + i64(index) * kRowBytes;
  }

  __device__ __forceinline__ void load_keys(int first) {
#pragma unroll
    for (int n = 0; n < kPadded / 16; ++n) {
      const int index = first + n % 2 * 8 + group(), byte = n / 2 * 64 + part() * 16;
      ptx::stream_if(index < end_ && (D == kPadded || byte < kKeyBytes), row(keys_, index) + byte,
                     keys_held_[n % 2][n / 2]);
    }
  }

  __device__ __forceinline__ void load_values(int first) {
#pragma unroll
    for (int n = 0; n < 4 * kValueLoads; ++n) {
      const int index = first + token(n % 4), offset = (n / 4 * 8 + group()) * kValueWords * 4;
      ptx::stream_if(index < end_ && is_in_value(slice_, offset), row(values_, index) + offset,
                     values_held_[n % 4][n / 4]);
    }
  }

  static constexpr int kValueLoads = kSlice / 16 / kValueWords;

  const char *const keys_, *const values_;
  const int slice_, end_;
  int at_;
  u32 keys_held_[2][kPadded / 32][4], values_held_[4][kValueLoads][kValueWords];
};

__device__ __forceinline__ float value_of(const u32* words, int dim) {
  return unpack<T>(words[dim / 2] >> dim % 2 * 16, 0);
}

// The partial of the new token and the sink alone. A lane has every 32nd value of a head.
__device__ __forceinline__ Partial of_new_token(const Params& p, const u32* query, const u32* key, const u32* value,
                                                float sink) {
  const int lane = threadIdx.x % kWarp;
  float product = 0;
#pragma unroll
  for (int dim = 0; dim < kPadded; dim += kWarp)
    product = fmaf(value_of(query, dim + lane), value_of(key, dim + lane), product);
  const float score = score_of(p, reduce_lanes(product, kWarp, Sum{}));
  Partial partial{.top = p.sinks ? fmaxf(score, sink) : score};
  const float weight = ptx::exp2(score - partial.top);
  partial.total = weight + (p.sinks ? ptx::exp2(sink - partial.top) : 0);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) partial.sums[i] = weight * value_of(value, i * kWarp + lane);
  return partial;
}

__device__ __forceinline__ Partial of_all_splits(const float* first, int splits) {
  constexpr int kStride = kHeads * (kSlice + 2);
  const int lane = threadIdx.x % kWarp;
  float tops[2], totals[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool exists = i * kWarp + lane < splits;
    tops[i] = exists ? __ldcg(first + (i * kWarp + lane) * kStride + kSlice) : kNoScore;
    totals[i] = exists ? __ldcg(first + (i * kWarp + lane) * kStride + kSlice + 1) : 0;
  }
  Partial all{reduce_lanes(fmaxf(tops[0], tops[1]), kWarp, [](float a, float b) { return fmaxf(a, b); })};
  const float factors[] = {ptx::exp2(tops[0] - all.top), ptx::exp2(tops[1] - all.top)};
  all.total = reduce_lanes(factors[0] * totals[0] + factors[1] * totals[1], kWarp, Sum{});
  for (int start = 0; start < splits; start += 8) {
    float sums[8][kPerLane];
#pragma unroll
    for (int n = 0; n < 8 * kPerLane; ++n) {
      const int split = start + n / kPerLane;
      sums[n / kPerLane][n % kPerLane] =
          split < splits ? __ldcg(first + split * kStride + n % kPerLane * kWarp + lane) : 0;
    }
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const float factor = __shfl_sync(~0u, start < kWarp ? factors[0] : factors[1], start + s);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) all.sums[i] = fmaf(factor, sums[s][i], all.sums[i]);
    }
  }
  return all;
}

__device__ __forceinline__ void decode_attention(const Params& p) {
  alignas(16) __shared__ NewHeads heads;
  alignas(16) __shared__ float sums[kWarps][kHeads][kSlice + 4];
  __shared__ u32 value[kSlice / 2];
  __shared__ float scores[kWarps][kHeads][2];
  __shared__ bool is_last;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, split = blockIdx.x;
  const int kv_head = blockIdx.y % p.kv_heads, slice = blockIdx.y / p.kv_heads % kSlices;
  const int skipped = blockIdx.y / p.kv_heads / kSlices * kHeads;
  const int first_head = kv_head * p.group + skipped, count = min(p.group - skipped, kHeads);

  const CachePlace place = *p.place;
  const int length = p.lengths[blockIdx.z] - place.first;  // this and `first` count slots
  const int first = max(p.pads[blockIdx.z] - place.first, length + 1 - place.window);
  const int tiles = max((length - first + kTile - 1) / kTile, 1);
  const int tiles_each = length - first <= kLongestUnsplit ? tiles : (tiles + gridDim.x - 1) / gridDim.x;
  const int splits = (tiles + tiles_each - 1) / tiles_each;
  if (split >= splits) return;
  char* const keys = place.address + (i64(blockIdx.z) * p.kv_heads + kv_head) * place.slots * kRowBytes;
  const int start = first + split * tiles_each * kTile;
  CachedTokens cached(keys, slice, start, min(length, start + tiles_each * kTile));
  NewHeadLoader loader(p, kv_head, first_head, count);
  const float sink = load_one_if<T>(p.sinks && lane < count, p.sinks + (first_head + lane) * sizeof(T)) * kLog2E;
  const int slice_at = slice * kSlice * sizeof(T), value_at = slice_at + threadIdx.x * 4;
  const bool has_value = threadIdx.x < kSlice / 2 && is_in_value(slice, threadIdx.x * 4);
  const Params::Heads& v = p.parts[2];

  wait_for_inputs(p.pdl);
  u32 word = 0;
  ptx::load_if<4>(has_value, v.base + blockIdx.z * v.batch_stride + kv_head * v.head_stride + value_at, &word);
  loader.load_into(heads);
  if (threadIdx.x < kSlice / 2) value[threadIdx.x] = word;
  __syncthreads();
  if (split == 0 && skipped == 0) {
    char* const row = keys + i64(length) * kRowBytes;
    ptx::store_if<4>(!kIsLatent && has_value, row + kValueAt + value_at, &word);
    for (int n = threadIdx.x; n < D / 2 && slice == 0; n += kWarps * kWarp)
      ptx::store_if<4>(true, row + n * 4, &heads[kHeads][n]);
  }
  cached.attend(p, heads, scores[warp], sums[warp], count);
  __syncthreads();

  const int set = blockIdx.z * gridDim.y + blockIdx.y;
  float* const partials = p.partials + i64(set) * gridDim.x * kHeads * (kSlice + 2);
  const auto finish = [&](int head, const Partial& all) {
    char* const out = p.out + (i64(blockIdx.z) * p.kv_heads * p.group + first_head + head) * kValueBytes + slice_at;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int byte = (i * kWarp + lane) * sizeof(T);
      store_one_if<T>(is_in_value(slice, byte), out + byte, all.sums[i] * ptx::reciprocal(all.total));
    }
  };
  for (int head = warp; head < count; head += kWarps) {
    Partial own =
        split == 0 ? of_new_token(p, heads[head], heads[kHeads], value, __shfl_sync(~0u, sink, head)) : Partial{};
    float top = own.top;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) top = fmaxf(top, scores[w][head][0]);
    const float kept = ptx::exp2(own.top - top);
    own.total *= kept;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) own.sums[i] *= kept;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float factor = ptx::exp2(scores[w][head][0] - top);
      own.total = fmaf(factor, scores[w][head][1], own.total);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) own.sums[i] = fmaf(factor, sums[w][head][i * kWarp + lane], own.sums[i]);
    }
    if (splits == 1) {
      finish(head, own);
      continue;
    }
    float* const mine = partials + (split * kHeads + head) * (kSlice + 2);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) mine[i * kWarp + lane] = own.sums[i];
    if (lane == 0) mine[kSlice] = top, mine[kSlice + 1] = own.total;
  }
  if (splits == 1) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(reinterpret_cast<u32*>(p.arrivals + set), splits - 1) == splits - 1;  // which wraps to zero
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  for (int head = warp; head < count; head += kWarps)
    finish(head, of_all_splits(partials + head * (kSlice + 2), splits));
}

JK_KERNEL(JK_NAME(step), Params, kWarps* kWarp, decode_attention)

}  // namespace jk
