// A reduction whose warps lie in several blocks of a cluster, on sm_90 and later. The cluster spans gridDim.x.
#pragma once

#include <jit_kernel/device/reduce.cuh>

namespace jk {

// Gives the bits that RowReduction would if the cluster's warps, in the order of their blocks, were one block.
// Every thread calls ptx::cluster_arrive() after it constructs its reductions, and ptx::cluster_wait() before it uses
// one. Each warp sends its value to every block. A block waits for them all, so none exits while it is written to.
template <class Op, int kMaxWarps>
class ClusterReduction {
 public:
  __device__ __forceinline__ explicit ClusterReduction(bool needed = true) {
    if (!needed) return;
    __shared__ Inbox inbox;
    const u32 lane = threadIdx.x % kWarp;
    own_ = ptx::opaque(u32(__cvta_generic_to_shared(&inbox)));
    if (threadIdx.x >= warps() && threadIdx.x < kMaxWarps) inbox.of_warp[threadIdx.x] = 0;
    if (threadIdx.x == 0) ptx::init_mbarrier(own_ + kBarrier);
    __syncwarp();  // the arrival of thread 0 then publishes the zeros
    theirs_ = ptx::address_in_block(own_, lane < gridDim.x ? lane : 0);
    slot_ = lane < gridDim.x ? theirs_ + int((blockIdx.x * blockDim.x + threadIdx.x) / kWarp * 4) : -1;
  }

  __device__ __forceinline__ int address() const { return slot_; }

  __device__ __forceinline__ float operator()(float value) const {
    ptx::expect_bytes(own_ + kBarrier, warps() * 4);
    value = reduce_lanes(value, kWarp, Op{});
    ptx::send_and_wait(slot_, __float_as_uint(value), theirs_ + kBarrier, own_ + kBarrier);
    return reduce_shared<kMaxWarps>(own_, Op{});
  }

 private:
  struct alignas(16) Inbox {
    float of_warp[kMaxWarps];
    u64 barrier;
  };
  static constexpr int kBarrier = kMaxWarps * 4;

  static __device__ __forceinline__ u32 warps() { return blockDim.x / kWarp * gridDim.x; }

  int own_, theirs_, slot_;  // in shared memory: this block's inbox, that of block `lane`, and this warp's place there
};

}  // namespace jk
