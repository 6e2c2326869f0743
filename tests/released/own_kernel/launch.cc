#include <jit_kernel/host/launch.h>

#include "params.h"

void softcap(const jk::Tensor& input, const jk::Tensor& out, double cap) {
  static jk::Entry entry{"softcap"};
  JK_REQUIRE(input.is<T>() && out.is<T>() && jk::same_shape(input, out) && jk::same_device(input, out));
  JK_REQUIRE(input.is_contiguous() && out.is_contiguous());
  if (cap <= 0) jk::fail("ValueError", "softcap: cap must be positive, got %g", cap);
  const SoftcapParams params{input.data, out.data, input.numel(), float(cap)};
  jk::launch(entry, input.device, {jk::ceil_div(params.count, kBlock * JIT_UNROLL), kBlock}, params, jk::Pdl{});
}

JK_EXPORT(softcap, softcap)
