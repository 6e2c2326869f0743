// A reduction whose warps lie in several blocks of a cluster, on sm_90 and later. The cluster spans gridDim.x.
#pragma once

#include <jit_kernel/device/reduce.cuh>

namespace jk {

// Every thread of the cluster calls both, in this order: after it constructs its reductions, and before it uses one.
__device__ __forceinline__ void announce_to_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
__device__ __forceinline__ void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Gives the bits that RowReduction would if the cluster's warps, in the order of their blocks, were one block.
// Each warp sends its value to every block. A block waits for them all, so none exits while it is written to.
template <class Op, int kMaxWarps>
class ClusterReduction {
 public:
  __device__ __forceinline__ explicit ClusterReduction(bool needed = true) {
    if (!needed) return;
    __shared__ Inbox inbox;
    const u32 lane = threadIdx.x % kWarp;
    asm volatile("mov.b32 %0, %1;" : "=r"(own_) : "r"(u32(__cvta_generic_to_shared(&inbox))));
    if (threadIdx.x >= warps() && threadIdx.x < kMaxWarps) inbox.of_warp[threadIdx.x] = 0;
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(own_ + kBarrier)
                   : "memory");
    }
    __syncwarp();  // the arrival of thread 0 then publishes the zeros
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs_) : "r"(own_), "r"(lane < gridDim.x ? lane : 0));
    slot_ = lane < gridDim.x ? theirs_ + int((blockIdx.x * blockDim.x + threadIdx.x) / kWarp * 4) : -1;
  }

  __device__ __forceinline__ int address() const { return slot_; }

  __device__ __forceinline__ float operator()(float value) const {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %0, 0; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %2; }" ::"r"(
            threadIdx.x),
        "r"(own_ + kBarrier), "r"(warps() * 4)
        : "memory");
    value = reduce_lanes(value, kWarp, Op{});
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, -1;"
        "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
        "wait: mbarrier.try_wait.parity.shared::cta.b64 p, [%3], 0; @!p bra wait; }" ::"r"(slot_),
        "r"(__float_as_uint(value)), "r"(theirs_ + kBarrier), "r"(own_ + kBarrier)
        : "memory");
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
