#include <jit_kernel/host/launch.h>
#include <jit_kernel/host/python.h>

#include "params.h"

namespace jk {

constexpr i64 kMaxBytes = 65536;

// Sends up to kBytes from `offset` on, and returns how many.
template <int kBytes>
int send(Entry& entry, const Tensor& input, const Tensor& output, i64 offset, i64 remaining, Pdl pdl) {
  UploadParams<kBytes> p;
  p.out = output.data + offset;
  p.bytes = remaining < kBytes ? remaining : kBytes;
  __builtin_memcpy(p.payload, input.data + offset, p.bytes);
  launch(entry, output.device, {ceil_div(p.bytes, 4 * kBlock), kBlock}, p, pdl);
  return p.bytes;
}

void copy_to_gpu_no_ce(const Tensor& input, const Tensor& output, Pdl pdl) {
  static Entry tiny{"tiny"}, small{"small"}, medium{"medium"}, large{"large"};
  JK_REQUIRE(input.device.device_type == kDLCPU || input.device.device_type == kDLCUDAHost);
  JK_REQUIRE(same_dtype(input, output) && same_shape(input, output) && input.is_contiguous() && output.is_contiguous());
  const i64 bytes = input.numel() * input.itemsize();
  JK_REQUIRE(input.itemsize() > 0 && bytes <= kMaxBytes &&
             (!same_device(input, output) || same_or_apart(output, input)));
  for (i64 done = 0; done < bytes;) {
    const i64 rest = bytes - done;
    done += rest <= kTinyPayload     ? send<kTinyPayload>(tiny, input, output, done, rest, pdl)
            : rest <= kSmallPayload  ? send<kSmallPayload>(small, input, output, done, rest, pdl)
            : rest <= kMediumPayload ? send<kMediumPayload>(medium, input, output, done, rest, pdl)
                                     : send<kLargePayload>(large, input, output, done, rest, pdl);
  }
}

}  // namespace jk

JK_EXPORT(copy_to_gpu_no_ce, jk::copy_to_gpu_no_ce)
