// Writes out bytes that arrived inside the kernel's parameters, a word per thread.
#include <jit_kernel/device/entry.cuh>
#include <jit_kernel/device/memory.cuh>

#include "params.h"

namespace jk {

template <int kBytes>
__device__ __forceinline__ void upload(const UploadParams<kBytes>& p) {
  const int offset = (blockIdx.x * kUploadBlock + threadIdx.x) * 4;
  if (offset >= p.bytes) return;
  const u32 word = as_memory(p.payload)[offset / 4];
  char* const out = p.out + offset;

  // The next kernel is never released early: attention kernels read lengths like these before their own wait.
  wait_without_release();
  const bool whole = offset + 4 <= p.bytes && reinterpret_cast<u64>(out) % 4 == 0;
  store_if<4>(whole, out, &word);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 byte = word >> 8 * i;
    store_if<1>(!whole && offset + i < p.bytes, out + i, &byte);
  }
}

JK_KERNEL(JK_NAME(tiny), UploadParams<kTinyPayload>, kUploadBlock, upload)
JK_KERNEL(JK_NAME(small), UploadParams<kSmallPayload>, kUploadBlock, upload)
JK_KERNEL(JK_NAME(medium), UploadParams<kMediumPayload>, kUploadBlock, upload)
JK_KERNEL(JK_NAME(large), UploadParams<kLargePayload>, kUploadBlock, upload)

}  // namespace jk
