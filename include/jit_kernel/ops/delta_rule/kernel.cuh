// The gated delta rule, token by token, with a gated RMSNorm of its result if asked. A block takes one head of one row.
//
// The state stays in registers, where four lanes of a warp share each of its columns. So a token needs no barrier.
// Each warp stages one token in shared memory, all threads walk over those tokens, and each warp stores its result.
#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/convert.cuh>
#include <jit_kernel/device/reduce.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
using Params = DeltaRuleParams;
constexpr int K = JIT_KEY_DIM, V = JIT_VALUE_DIM, kThreads = V * Params::kLanes, kRows = K / Params::kLanes;
constexpr int kStaged = kThreads < 512 ? kThreads / kWarp : K > 128 ? 8 : 16;

struct alignas(16) Token {
  float q[K], k[K], v[V];  // the result takes the place of v
  float decay, beta;
};

// A lane's share of a head: every 32nd value.
template <int kSize>
struct Share {
  static constexpr int kCount = (kSize + kWarp - 1) / kWarp;
  float values[kCount];

  template <class Body>
  static __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i, i * kWarp + threadIdx.x % kWarp);
  }

  __device__ __forceinline__ void load(const char* head, i64 stride, bool wanted = true) {
    each([&](int i, int at) { values[i] = load_one_if<T>(wanted && at < kSize, head + at * stride); });
  }

  __device__ __forceinline__ float squares() const {
    float sum = 0;
    each([&](int i, int) { sum = fmaf(values[i], values[i], sum); });
    return reduce_lanes(sum, kWarp, Sum{});
  }

  __device__ __forceinline__ void store(float* row, float scale) const {
    each([&](int i, int at) {
      if (at < kSize) row[at] = values[i] * scale;
    });
  }
};

__device__ __forceinline__ const char* head_of(const Params::Heads& x, int token, int head) {
  return x.base + blockIdx.y * x.strides[0] + token * x.strides[1] + head * x.strides[2];
}

__device__ __forceinline__ void stage(const Params& p, int token, Token& staged, Share<V>& gate) {
  Share<K> q, k;
  Share<V> v;
  q.load(head_of(p.q, token, blockIdx.x / p.group), p.q.strides[3]);
  k.load(head_of(p.k, token, blockIdx.x / p.group), p.k.strides[3]);
  v.load(head_of(p.v, token, blockIdx.x), p.v.strides[3]);
  gate.load(head_of(p.gate, token, blockIdx.x), p.gate.strides[3], p.gate.base);
  u32 decay = 0;
  ptx::load_if<4>(true, head_of(p.decay, token, blockIdx.x), &decay);
  const float beta = load_one_if<T>(true, head_of(p.beta, token, blockIdx.x));
  q.store(staged.q, (p.normalises ? ptx::rsqrt(q.squares() + 1e-6f) : 1.0f) * ptx::rsqrt(K));
  k.store(staged.k, p.normalises ? ptx::rsqrt(k.squares() + 1e-6f) : 1.0f);
  v.store(staged.v, 1);
  if (threadIdx.x % kWarp == 0) staged.decay = expf(__uint_as_float(decay)), staged.beta = beta;
}

// Of the state, the row that is this thread's i-th. Four lanes then read 16 neighbouring values of a key.
__device__ __forceinline__ int row_of(int i) { return i / 4 * 16 + threadIdx.x % Params::kLanes * 4 + i % 4; }

__device__ __forceinline__ float product(const float (&state)[kRows], const float* vector) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) sums[i % 4] = fmaf(state[i], vector[row_of(i)], sums[i % 4]);
  return reduce_lanes(sums[0] + sums[1] + (sums[2] + sums[3]), Params::kLanes, Sum{});
}

__device__ __forceinline__ void advance(float (&state)[kRows], Token& token) {
  float& value = token.v[threadIdx.x / Params::kLanes];
  const float decay = token.decay, change = fmaf(-decay, product(state, token.k), value) * token.beta;
#pragma unroll
  for (int i = 0; i < kRows; ++i) state[i] = fmaf(token.k[row_of(i)], change, state[i] * decay);
  const float result = product(state, token.q);
  __syncwarp();
  if (threadIdx.x % Params::kLanes == 0) value = result;
}

__device__ __forceinline__ void finish(const Params& p, int token, const Token& staged, const Share<V>& gate,
                                       const Share<V>& gain) {
  Share<V> y;
  y.each([&](int i, int at) { y.values[i] = at < V ? staged.v[at] : 0; });
  const float scale = p.gate.base ? ptx::rsqrt(y.squares() / V + p.eps) : 1.0f;
  char* const out = p.out + ((i64(blockIdx.y) * p.tokens + token) * gridDim.x + blockIdx.x) * V * sizeof(T);
  y.each([&](int i, int at) {
    const float z = gate.values[i], opening = falling_sigmoid(z * -kLog2E) * (p.is_sigmoid ? 1.0f : z);
    const float factor = p.gate.base ? scale * gain.values[i] * opening : 1.0f;
    store_one_if<T>(at < V, out + at * sizeof(T), y.values[i] * factor);
  });
}

__device__ __forceinline__ void delta_rule(const Params& p) {
  __shared__ Token staged[kStaged];
  const int warp = threadIdx.x / kWarp;
  const i64 first = (i64(blockIdx.y) * gridDim.x + blockIdx.x) * K * V + threadIdx.x / Params::kLanes;
  if (!p.preloads) wait_for_inputs(p.pdl);
  float state[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    u32 word = 0;
    ptx::load_if<4>(p.state, reinterpret_cast<const char*>(p.state + first + row_of(i) * V), &word);
    state[i] = __uint_as_float(word);
  }
  Share<V> gate, gain;
  gain.load(p.gain, sizeof(T), p.gain);
  wait_for_inputs(p.pdl);
  for (int start = 0; start < p.tokens; start += kStaged) {
    const int count = min(kStaged, p.tokens - start);
    if (warp < count) stage(p, start + warp, staged[warp], gate);
    __syncthreads();
    for (int i = 0; i < count; ++i) advance(state, staged[i]);
    __syncthreads();
    if (warp < count) finish(p, start + warp, staged[warp], gate, gain);
  }
#pragma unroll
  for (int i = 0; i < kRows && p.new_state; ++i) p.new_state[first + row_of(i) * V] = state[i];
}

JK_KERNEL(JK_NAME(tokens), Params, kThreads, delta_rule)

}  // namespace jk
