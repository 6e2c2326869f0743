// Activations, alone or as a gate on the second half of the row or on another tensor.
#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/rows.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
constexpr Function kFunction = Function::JIT_FUNCTION;
constexpr bool kGated = JIT_GATED;
constexpr int kBlock = kActivationBlock;
using Joined = ActivationParams<2>;
using Apart = ActivationParams<3>;

// A thread has kCount chunks of N values. Chunks are numbered through all rows, so that a dense output is
// written in whole sectors whatever its width. In decode each row has blocks of its own instead.
template <int N, int kCount, bool kAligned = true, bool kDecode = false, int kTensors>
__device__ __forceinline__ void activation(const ActivationParams<kTensors>& p) {
  const char *gates[kCount], *ups[kCount];
  char* out[kCount];
  Span span[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    const u64 index = (u64(blockIdx.x) * kCount + c) * (kDecode ? kActivationDecodeBlock : kBlock) + threadIdx.x;
    const auto [number, chunk] = kDecode ? Quotient<u64>{blockIdx.y, index} : divide(index, p.chunks);
    if (c == 0 && (kDecode ? chunk >= p.chunks.value : number >= p.rows.count)) return;
    const Row<kTensors> row = find_row<kDecode>(p.rows, number);
    const i64 start = kAligned ? chunk * N : striped_start<N>(chunk);
    span[c] = kAligned ? Span{c == 0 || number < p.rows.count} : Span{int(min(p.width - start, i64(kWarp * N))), kWarp};
    gates[c] = row.of[0] + start * sizeof(T);
    ups[c] = kTensors == 3 ? row.of[kTensors - 1] + start * sizeof(T) : gates[c] + p.width * sizeof(T);
    out[c] = row.of[1] + start * sizeof(T);
    // A room of 0 or 1 would show the compiler that the branch is never taken.
    hoist_above_pdl_wait(gates[c], ups[c], out[c], kDecode ? -1 : span[c].room);
  }

  wait_for_inputs(p.pdl);
  Chunk<T, N, kAligned> gate[kCount], up[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    gate[c].load(gates[c], span[c]);
    if constexpr (kGated) up[c].load(ups[c], span[c]);
  }
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = activate<kFunction, T>(gate[c][i]);
      if constexpr (kGated) values[i] *= up[c][i];
    }
    Chunk<T, N, kAligned>::rounded(values).store(out[c], span[c]);
  }
}

JK_KERNEL(JK_NAME(decode), Joined, kActivationDecodeBlock, activation<kVector<T> / 2, 1, true, true>)
JK_KERNEL(JK_NAME(by_16), Joined, kBlock, activation<kVector<T>, 1>)
JK_KERNEL(JK_NAME(by_8), Joined, kBlock, if constexpr (kGated) activation<kVector<T> / 2, 1>)
JK_KERNEL(JK_NAME(by_8_twice), Joined, kBlock, activation<kVector<T> / 2, 2>)
JK_KERNEL(JK_NAME(by_4_twice), Joined, kBlock, activation<kVector<T> / 4, 2>)
// Wider values always suit 4-byte accesses.
JK_KERNEL(JK_NAME(unaligned), Joined, kBlock, if constexpr (sizeof(T) < 4) activation<kVector<T>, 1, false>)
JK_KERNEL(JK_NAME(apart), Apart, kBlock, if constexpr (kGated) activation<kVector<T>, 1>)
JK_KERNEL(JK_NAME(apart_unaligned), Apart, kBlock, if constexpr (kGated) activation<kVector<T>, 1, false>)

}  // namespace jk
