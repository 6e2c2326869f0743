#include <jit_kernel/device/chunk.cuh>
#include <jit_kernel/device/entry.cuh>

#include "params.h"

__device__ void softcap_values(const SoftcapParams& p) {
  // A thread takes JIT_UNROLL values, kBlock apart.
  const jk::i64 first = jk::i64(blockIdx.x) * kBlock * JIT_UNROLL + threadIdx.x;
  const jk::Span span{int(min(p.count - first, jk::i64(kBlock * JIT_UNROLL))), kBlock};
  using Values = jk::Chunk<T, JIT_UNROLL, /*aligned*/ false>;

  jk::wait_for_inputs();
  Values x;
  x.load(p.input + first * sizeof(T), span);
  float y[JIT_UNROLL];
  for (int i = 0; i < JIT_UNROLL; ++i) y[i] = p.cap * tanhf(x[i] / p.cap);
  Values::rounded(y).store(p.out + first * sizeof(T), span);
}

JK_KERNEL(softcap, SoftcapParams, kBlock, softcap_values)
