// out = a @ b.T on Hopper. One warpgroup makes a tile of 64 by 64, while TMA keeps a ring of stages filled.
#include <cuda.h>
#include <cuda_bf16.h>

#include <cstdint>

constexpr int kTile = 64, kStages = 4;  // a row of a tile is 128 bytes, the width of the swizzle

struct Stage {
  __nv_bfloat16 a[kTile][kTile], b[kTile][kTile];
};

struct Params {
  CUtensorMap a, b;
  float* out;
  int m, n, k;
};

__device__ uint32_t in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void load_tile(void* tile, const CUtensorMap& map, int row, int column, uint64_t* filled) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(in_shared(tile)), "l"(&map), "r"(column), "r"(row), "r"(in_shared(filled))
               : "memory");
}

__device__ void wait_for(uint64_t* filled, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }"
               :
               : "r"(in_shared(filled)), "r"(parity)
               : "memory");
}

// wgmma's description of an operand: its address, 1,024 bytes from one group of 8 rows to the next, and the swizzle.
__device__ uint64_t operand(const void* tile) {
  return (in_shared(tile) & 0x3ffff) >> 4 | uint64_t(1) << 16 | uint64_t(1024 >> 4) << 32 | uint64_t(1) << 62;
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)

__device__ __forceinline__ void multiply(float (&sums)[32], const Stage& stage) {
  asm volatile("wgmma.fence.sync.aligned;" : SUMS : : "memory");
#pragma unroll
  for (int k = 0; k < kTile; k += 16) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12,"
        "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
        "%32, %33, 1, 1, 1, 0, 0;"
        : SUMS
        : "l"(operand(&stage.a[0][k])), "l"(operand(&stage.b[0][k])));
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : SUMS : : "memory");
}

__global__ void __launch_bounds__(128) matmul(const __grid_constant__ Params p) {
  extern __shared__ char memory[];
  __shared__ uint64_t filled[kStages];
  Stage* stages = reinterpret_cast<Stage*>(memory + -in_shared(memory) % 1024);  // the swizzle repeats at that size
  const int row = blockIdx.y * kTile, column = blockIdx.x * kTile, steps = (p.k + kTile - 1) / kTile;

  const auto request = [&](int step) {  // TMA fills with zeros what lies past a tensor's edge
    if (threadIdx.x != 0 || step >= steps) return;
    uint64_t* barrier = &filled[step % kStages];
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(in_shared(barrier)),
                 "n"(int(sizeof(Stage))));
    load_tile(stages[step % kStages].a, p.a, row, step * kTile, barrier);
    load_tile(stages[step % kStages].b, p.b, column, step * kTile, barrier);
  };

  if (threadIdx.x < kStages) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(in_shared(&filled[threadIdx.x])));
  }
  __syncthreads();
  for (int step = 0; step < kStages; ++step) request(step);
  float sums[32] = {};
  for (int step = 0; step < steps; ++step) {
    wait_for(&filled[step % kStages], step / kStages % 2);
    multiply(sums, stages[step % kStages]);
    __syncthreads();  // every warp has read the stage
    request(step + kStages);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int y = row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const int x = column + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (y < p.m && x < p.n) p.out[int64_t(y) * p.n + x] = sums[i];
  }
}
