// A thread's share of a row: N values, moved as vectors if aligned and one by one if not.
//
// An address points at the first value, and a `Place` says where the others lie: offset(i) elements
// further, if valid(i). With kAligned the values are neighbours, and all exist or none.
#pragma once

#include <jit_kernel/device/convert.cuh>
#include <jit_kernel/device/memory.cuh>

namespace jk {

// Evenly spaced values, with `room` elements from the first to the end of the row.
struct Span {
  int room;
  int step = 1;

  __device__ __forceinline__ int offset(int i) const { return i * step; }
  __device__ __forceinline__ bool valid(int i) const { return i * step < room; }
};

// Where chunk number `chunk` begins if a row has no vectors to keep together. A warp's threads then
// take neighbouring elements, and each thread's values are kWarp apart.
template <int N, class Int>
__device__ __forceinline__ Int striped_start(Int chunk) {
  return chunk / kWarp * (kWarp * N) + chunk % kWarp;
}

// Holds raw bits, so that a load is not waited for until a value is used. Values that do not exist are 0.
template <class T, int N, bool kAligned>
class Chunk {
 public:
  // With `f32` the row holds floats rather than T, as weights and tables may.
  template <class Place>
  __device__ __forceinline__ void load(const char* at, const Place& place, bool f32 = false) {
    f32_ = f32 && sizeof(T) != 4;
#pragma unroll
    for (int i = 0; i < N; ++i) word_[i] = 0;
    if constexpr (kAligned) {
      load_if<kBytes>(place.valid(0), at, word_);
      if constexpr (sizeof(T) != 4) load_if<kBytes>(f32_ && place.valid(0), at + kBytes, word_ + kBytes / 4);
    } else if (f32_) {
      load_each<4>(at, place);
    } else {
      load_each<sizeof(T)>(at, place);
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    constexpr int kPerWord = kAligned ? 4 / sizeof(T) : 1;
    return f32_ ? __uint_as_float(word_[i]) : unpack<T>(word_[i / kPerWord], i % kPerWord);
  }

  template <class Place>
  __device__ __forceinline__ void store(char* at, const Place& place) const {
    if constexpr (kAligned) {
      store_if<kBytes>(place.valid(0), at, word_);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) store_if<sizeof(T)>(place.valid(i), at + i64(place.offset(i)) * sizeof(T), word_ + i);
    }
  }

  static __device__ __forceinline__ Chunk rounded(const float (&values)[N]) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < (kAligned ? kBytes / 4 : N); ++i) {
      const float alone[4] = {values[i]};
      chunk.word_[i] = pack<T>(kAligned ? values + i * (4 / sizeof(T)) : alone);
    }
    return chunk;
  }

 private:
  static constexpr int kBytes = N * sizeof(T);

  template <int kSize, class Place>
  __device__ __forceinline__ void load_each(const char* at, const Place& place) {
#pragma unroll
    for (int i = 0; i < N; ++i) load_if<kSize>(place.valid(i), at + i64(place.offset(i)) * kSize, word_ + i);
  }

  u32 word_[N];
  bool f32_ = false;
};

// Bytes per value of a weight or table.
template <class T>
__device__ __forceinline__ int value_size(bool f32) {
  return f32 ? 4 : sizeof(T);
}

}  // namespace jk
