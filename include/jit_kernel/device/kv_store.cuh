// Writes a group's K or V heads into their slot of a cache.
#pragma once

#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/head_group.cuh>
#include <jit_kernel/device/pairs.cuh>

namespace jk {

// Keeps the heads, rounded, and works out their addresses only at the end, when registers are free.
template <class Cache, int P, bool kInterleave, int kHeads, bool kAligned, bool kUsed>
class CacheWriter {
 public:
  // Before wait_for_inputs(). A group of Q heads loads and stores nothing.
  __device__ __forceinline__ CacheWriter(const KvStore& store, const HeadGroup& group, int heads)
      : store_(store), group_(group), heads_(group.part ? heads : 0), slot_address_(group.address(store.slots)) {
    // In decode latency counts, and a first read of the parameters is slow.
    if (kHeads == 1 && kUsed)
      hoist_above_pdl_wait(slot_address_, cache().data, int(cache().head_stride), int(store.capacity));
  }

  __device__ __forceinline__ void load() {
    slot_.load(slot_address_, store_.slots.wide, heads_ > 0);
    const char* const scales = store_.scale[kv_index()];
#pragma unroll
    for (int h = 0; h < (kScaled ? kHeads : 0); ++h) {
      const i64 offset = (group_.first_head + h) * store_.scale_stride[kv_index()];
      scale_[h] = load_float_if(scales && h < heads_, scales + offset, 1.0f);
    }
  }

  __device__ __forceinline__ void keep(int h, PairValues<P> values) {
    if constexpr (kScaled) {
      if (heads_ == 0) return;
      const float inverse = ptx::reciprocal(scale_[h]);
#pragma unroll
      for (int i = 0; i < 2 * P; ++i) values.side[i / P][i % P] *= inverse;
    }
    kept_[h] = Kept::rounded(values);
  }

  // Bit for bit, if the cache has the input's type.
  template <class T>
  __device__ __forceinline__ void keep(int h, const Pairs<T, P, kInterleave, kAligned>& loaded) {
    if constexpr (kScaled) {
      keep(h, loaded.values());
    } else {
      kept_[h] = loaded;
    }
  }

  __device__ __forceinline__ void store(const PairRun& run) const {
    if (heads_ == 0 || u64(slot_.value()) >= store_.capacity) return;  // a negative slot is a huge unsigned one
    const auto [page, row] = divide(u32(slot_.value()), store_.page_size);
    const Cursor first =
        run.in<kInterleave>(HeadGroup{page, row, group_.part, group_.first_head}.address(cache()), sizeof(Cache));
#pragma unroll
    for (int h = 0; h < kHeads; ++h) kept_[h].store(first + h * cache().head_stride, run.only_if(h < heads_));
  }

 private:
  static constexpr bool kScaled = kSame<Cache, e4m3>;
  using Kept = Pairs<Cache, P, kInterleave, kAligned>;

  __device__ __forceinline__ u32 kv_index() const { return group_.part / 2; }  // 0 for K, 1 for V
  __device__ __forceinline__ const HeadTensor& cache() const { return store_.cache[kv_index()]; }

  const KvStore& store_;
  const HeadGroup& group_;
  const int heads_;
  const char* const slot_address_;
  Index slot_;
  float scale_[kHeads];
  Kept kept_[kHeads];
};

}  // namespace jk
