// Which heads a row of threads works on.
#pragma once

#include <jit_kernel/heads.h>

#include <jit_kernel/device/memory.cuh>
#include <jit_kernel/device/rows.cuh>

namespace jk {

struct HeadGroup {
  u32 batch, token;
  u32 part;
  u32 first_head;

  __device__ __forceinline__ char* address(const HeadTensor& tensor) const {
    return tensor.data + batch * tensor.batch_stride + token * tensor.token_stride + first_head * tensor.head_stride;
  }

  __device__ __forceinline__ const char* address(const IndexTensor& tensor) const {
    return tensor.data + batch * tensor.batch_stride + token * tensor.token_stride;
  }
};

// Groups are numbered through all tokens. In decode they are numbered within a token, which is blockIdx.y in the batch
// blockIdx.z, so that nothing is divided.
__device__ __forceinline__ u32 group_number() { return blockIdx.x * blockDim.y + threadIdx.y; }

template <bool kDecode = false>
__device__ __forceinline__ bool has_group(const HeadGrid& grid) {
  return group_number() < (kDecode ? grid.groups_per_token.value : grid.groups);
}

template <int kHeads, bool kDecode = false>
__device__ __forceinline__ HeadGroup find_group(const HeadGrid& grid) {
  const u32 number = group_number();
  const auto [flat_token, group] = kDecode ? Quotient<u32>{0, number} : divide(number, grid.groups_per_token);
  const auto [batch, token] =
      kDecode ? Quotient<u32>{blockIdx.z, blockIdx.y} : divide(flat_token, grid.tokens_per_batch);
  const u32 k_begin = grid.k_begin, v_begin = grid.v_begin;
  const u32 begin = group >= v_begin ? v_begin : group >= k_begin ? k_begin : 0;
  return {batch, token, u32(group >= k_begin) + (group >= v_begin), (group - begin) * kHeads};
}

// In decode, has L2 fetch this token's position or slot while the other addresses are worked out. Further loads depend
// on it. That is safe before the PDL wait.
__device__ __forceinline__ void prefetch_index(const IndexTensor& tensor) {
  ptx::prefetch_l2_if(group_number() == 0 && tensor.data, HeadGroup{blockIdx.z, blockIdx.y}.address(tensor));
}

// In prefill, has L2 fetch a later token's value at this place.
__device__ __forceinline__ void prefetch_ahead(const HeadGrid& grid, const HeadGroup& group, const HeadTensor& tensor,
                                               const char* at, bool exists) {
  const bool wanted = exists && grid.tokens_ahead && group.token + grid.tokens_ahead < grid.tokens_per_batch.value;
  ptx::prefetch_l2_if(wanted, at + grid.tokens_ahead * tensor.token_stride);
}

// An int32 or int64. Like a Chunk, it is not waited for until it is used.
class Index {
 public:
  __device__ __forceinline__ void load(const char* address, bool wide, bool wanted = true) {
    wide_ = wide;
    low_ = high_ = 0;
    load_if<4>(wanted, address, &low_);
    load_if<4>(wanted, address + (wide ? 4 : 0), &high_);  // under its own predicate, ptxas issues it late
  }

  __device__ __forceinline__ i64 value() const { return u64(wide_ ? high_ : int(low_) >> 31) << 32 | low_; }

 private:
  u32 low_, high_;
  bool wide_;
};

}  // namespace jk
