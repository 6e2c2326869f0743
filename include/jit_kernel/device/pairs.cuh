// How a head falls into the pairs that RoPE turns.
#pragma once

#include <jit_kernel/device/chunk.cuh>

namespace jk {

// Addresses of a thread's first pair in one head: of its first and its second value.
struct Cursor {
  char* side[2];

  __device__ __forceinline__ Cursor operator+(i64 bytes) const { return {side[0] + bytes, side[1] + bytes}; }
};

// A thread's run of pairs. Pairs past `rotary` do not turn: they only share out the rest of the head,
// its first half on side 0 and its second on side 1.
struct PairRun {
  int first;
  int rotary;  // pairs that turn
  int total;   // pairs in the head
  bool exists;

  __device__ __forceinline__ PairRun only_if(bool wanted) const { return {first, rotary, total, exists && wanted}; }
  __device__ __forceinline__ bool turns(int i) const { return first + i < rotary; }

  __device__ __forceinline__ int neox_index(int side, int i) const {
    return first + i + (turns(i) ? side * rotary : side ? total : rotary);
  }

  template <bool kInterleave>
  __device__ __forceinline__ Cursor in(const char* head, int value_size) const {
    char* const at = const_cast<char*>(head);
    if (kInterleave) return {at + u32(2 * first * value_size), at + u32(2 * first * value_size)};
    return {at + u32(neox_index(0, 0) * value_size), at + u32(neox_index(1, 0) * value_size)};
  }
};

template <int P>
struct PairValues {
  float side[2][P];
};

// P pairs of a head, as loaded. With kWhole, a run that exists has all P of them.
template <class T, int P, bool kInterleave, bool kAligned, bool kWhole = true>
class Pairs {
 public:
  __device__ __forceinline__ void load(const Cursor& at, const PairRun& run, bool f32 = false) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) chunk_[c].load(at.side[c], Place{run, c}, f32);
  }

  __device__ __forceinline__ PairValues<P> values() const {
    PairValues<P> values;
#pragma unroll
    for (int i = 0; i < 2 * P; ++i) values.side[i % 2][i / 2] = chunk_[i % kChunks][i / kChunks];
    return values;
  }

  __device__ __forceinline__ void store(const Cursor& at, const PairRun& run) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) chunk_[c].store(at.side[c], Place{run, c});
  }

  static __device__ __forceinline__ Pairs rounded(const PairValues<P>& values) {
    float flat[kChunks][kSize];
#pragma unroll
    for (int i = 0; i < 2 * P; ++i) flat[i % kChunks][i / kChunks] = values.side[i % 2][i / 2];
    Pairs pairs;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) pairs.chunk_[c] = Part::rounded(flat[c]);
    return pairs;
  }

 private:
  static constexpr int kChunks = kInterleave ? 1 : 2;
  static constexpr int kSize = 2 * P / kChunks;
  using Part = Chunk<T, kSize, kAligned>;

  struct Place {
    PairRun run;
    int side;

    __device__ __forceinline__ int offset(int i) const {
      return kInterleave ? i : run.neox_index(side, i) - run.neox_index(side, 0);
    }
    __device__ __forceinline__ bool valid(int i) const {
      return run.exists && (kWhole || i == 0 || run.first + (kInterleave ? i / 2 : i) < run.total);
    }
  };

  Part chunk_[kChunks];
};

}  // namespace jk
