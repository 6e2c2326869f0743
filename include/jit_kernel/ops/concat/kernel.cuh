// Joins rows of two tensors, whatever their element type.
#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/memory.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"

namespace jk {

constexpr int kBlock = ConcatParams::kBlock;
constexpr int kPrefillUnits = ConcatParams::kPrefillUnits;

template <int kBytes, int kUnits>
__device__ __forceinline__ void concat(const ConcatParams& p) {
  const char* from[kUnits];
  char* to[kUnits];
  bool exists[kUnits];
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    const auto [number, column] = divide((u64(blockIdx.x) * kUnits + u) * kBlock + threadIdx.x, p.width);
    const Row<3> row = find_row(p.rows, number);
    exists[u] = number < p.rows.count;
    to[u] = row.of[0] + column * kBytes;
    from[u] = (column < p.left_width ? row.of[1] : row.of[2] - p.left_width * kBytes) + column * kBytes;
    hoist_above_pdl_wait(to[u], from[u]);
  }

  wait_for_inputs(p.pdl);
  u32 words[kUnits][4] = {};
#pragma unroll
  for (int u = 0; u < kUnits; ++u) load_if<kBytes>(exists[u], from[u], words[u]);
#pragma unroll
  for (int u = 0; u < kUnits; ++u) store_if<kBytes>(exists[u], to[u], words[u]);
}

JK_KERNEL(JK_NAME(decode), ConcatParams, kBlock, concat<16, 1>)
JK_KERNEL(JK_NAME(by_16), ConcatParams, kBlock, concat<16, kPrefillUnits>)
JK_KERNEL(JK_NAME(by_4), ConcatParams, kBlock, concat<4, kPrefillUnits>)
JK_KERNEL(JK_NAME(by_2), ConcatParams, kBlock, concat<2, kPrefillUnits>)
JK_KERNEL(JK_NAME(by_1), ConcatParams, kBlock, concat<1, kPrefillUnits>)

}  // namespace jk
