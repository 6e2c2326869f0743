// What the kernels that jit_kernel/generate/glue writes are made of. A value is a float or an i64, whatever its dtype.
#pragma once

#include <jit_kernel/device/convert.cuh>
#include <jit_kernel/device/reduce.cuh>

namespace jk::glue {

template <class T>
constexpr bool kIsHalf = kSame<T, bf16> || kSame<T, f16>;
template <class T>
using Value = Choose<kIsHalf<T> || kSame<T, float>, float, i64>;

// Returns the value that a tensor of this dtype would hold.
template <class T, class From>
__device__ __forceinline__ Value<T> rounded(From value) {
  if constexpr (kIsHalf<T>) {
    return unpack<T>(pack_pair<T>(value, 0), 0);
  } else {
    return T(value);
  }
}

template <class T>
__device__ __forceinline__ Value<T> load(bool wanted, const unsigned char* base, i64 at) {
  u32 words[2] = {};
  ptx::load_if<sizeof(T)>(wanted, reinterpret_cast<const char*>(base) + at * sizeof(T), words);
  if constexpr (kSame<Value<T>, float>) {
    return unpack<T>(words[0], 0);
  } else {
    return T(u64(words[1]) << 32 | words[0]);
  }
}

template <class T>
__device__ __forceinline__ void store(unsigned char* base, i64 at, Value<T> value) {
  if constexpr (kIsHalf<T>) {
    reinterpret_cast<u16*>(base)[at] = pack_pair<T>(value, 0);
  } else {
    reinterpret_cast<T*>(base)[at] = value;
  }
}

// An index outside its table ends the kernel with an error, as it does in torch.
__device__ __forceinline__ i64 checked(i64 index, i64 size) {
  if (u64(index) >= u64(size)) __trap();
  return index;
}

__device__ __forceinline__ float larger(float a, float b) { return a > b || a != a ? a : b; }
__device__ __forceinline__ float smaller(float a, float b) { return a < b || a != a ? a : b; }

// Each of these takes `kRows` dense rows of `kWidth` values in shared memory, with a warp for a row.
template <int kRows, int kWidth, class Op>
__device__ __forceinline__ void reduce_rows(const float* in, float* out, float first, Op op) {
  for (int row = threadIdx.x / kWarp; row < kRows; row += blockDim.x / kWarp) {
    float totals[4] = {first, first, first, first};
#pragma unroll
    for (int i = 0; i < (kWidth + kWarp - 1) / kWarp; ++i) {
      const int at = i * kWarp + threadIdx.x % kWarp;
      if (at < kWidth) totals[i % 4] = op(totals[i % 4], in[row * kWidth + at]);
    }
    const float total = reduce_lanes(op(op(totals[0], totals[1]), op(totals[2], totals[3])), kWarp, op);
    if (threadIdx.x % kWarp == 0) out[row] = total;
  }
}

template <int kRows, int kWidth, int>
__device__ __forceinline__ void sum_rows(const float* in, float* out) {
  reduce_rows<kRows, kWidth>(in, out, 0, Sum{});
}

template <int kRows, int kWidth, int>
__device__ __forceinline__ void max_rows(const float* in, float* out) {
  reduce_rows<kRows, kWidth>(in, out, __uint_as_float(0xff800000), larger);
}

// The places of the largest values, in falling order. A NaN counts as the largest, and of equals the first wins.
template <int kRows, int kWidth, int kCount>
__device__ __forceinline__ void top_of_rows(const float* in, i64* out) {
  constexpr int kPerLane = (kWidth + kWarp - 1) / kWarp;
  const int lane = threadIdx.x % kWarp;
  for (int row = threadIdx.x / kWarp; row < kRows; row += blockDim.x / kWarp) {
    u32 keys[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const bool exists = i * kWarp + lane < kWidth;
      const float value = in[row * kWidth + (exists ? i * kWarp + lane : 0)];
      keys[i] = !exists ? 0 : value != value ? ~0u : ordered_bits(value);
    }
#pragma unroll 1
    for (int rank = 0; rank < kCount; ++rank) {
      u32 best = 0, place = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (keys[i] > best) best = keys[i], place = i * kWarp + lane;
      }
      place = ptx::warp_min(ptx::warp_max(best) == best ? place : ~0u);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = i * kWarp + lane == place ? 0 : keys[i];
      if (lane == 0) out[row * kCount + rank] = place;
    }
  }
}

}  // namespace jk::glue
