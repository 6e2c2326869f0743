// Writes a group's K or V heads into their slot of a cache.
#pragma once

#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/head_group.cuh>
#include <jit_kernel/device/math.cuh>
#include <jit_kernel/device/pairs.cuh>

namespace jk {

template <class Cache, int P, bool kInterleave, int kHeads, bool kAligned>
class CacheWriter {
 public:
  // Before wait_for_inputs(). A group of Q heads loads and stores nothing.
  __device__ __forceinline__ CacheWriter(const KvStore& store, const HeadGroup& group, const PairRun& run, int heads)
      : store_(store), cache_(store.cache[group.part / 2]), heads_(group.part ? heads : 0) {
    slot_address_ = group.address(store.slots);
    first_ = run.in<kInterleave>(cache_.data + group.first_head * cache_.head_stride, sizeof(Cache));
    scales_ = store.scale[group.part / 2];
    scale_stride_ = store.scale_stride[group.part / 2];
    first_scale_ = scales_ + group.first_head * scale_stride_;
    compute_now(slot_address_, first_.side[0], first_.side[1], int(store.page_size.inverse));
  }

  __device__ __forceinline__ void load() {
    slot_.load(slot_address_, store_.slots.wide, heads_ > 0);
#pragma unroll
    for (int h = 0; h < (kScaled ? kHeads : 0); ++h) {
      scale_[h] = load_float_if(scales_ && h < heads_, first_scale_ + h * scale_stride_, 1.0f);
    }
  }

  // Waits for the slot. A negative one is a huge unsigned one.
  __device__ __forceinline__ void find_slot() {
    const auto [page, row] = divide(u32(slot_.value()), store_.page_size);
    first_ = first_ + (page * cache_.batch_stride + row * cache_.token_stride);
    if (u64(slot_.value()) >= store_.capacity) heads_ = 0;
  }

  __device__ __forceinline__ void store(int h, const PairRun& run, PairValues<P> values) const {
    if constexpr (kScaled) {
      const float inverse = fast_reciprocal(scale_[h]);
#pragma unroll
      for (int i = 0; i < 2 * P; ++i) values.side[i / P][i % P] *= inverse;
    }
    Pairs<Cache, P, kInterleave, kAligned>::store(cursor(h), wanted(h, run), values);
  }

  // Bit for bit, if the cache has the input's type.
  template <class T>
  __device__ __forceinline__ void copy(int h, const PairRun& run,
                                       const Pairs<T, P, kInterleave, kAligned>& from) const {
    if constexpr (kScaled) {
      store(h, run, from.values());
    } else {
      from.copy_to(cursor(h), wanted(h, run));
    }
  }

 private:
  static constexpr bool kScaled = kSame<Cache, e4m3>;

  __device__ __forceinline__ Cursor cursor(int h) const { return first_ + h * cache_.head_stride; }
  __device__ __forceinline__ PairRun wanted(int h, const PairRun& run) const { return run.only_if(h < heads_); }

  const KvStore& store_;
  const HeadTensor& cache_;
  int heads_;
  Cursor first_;
  const char *slot_address_, *scales_, *first_scale_;
  i64 scale_stride_;
  Index slot_;
  float scale_[kHeads];
};

}  // namespace jk
