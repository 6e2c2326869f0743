// Launches the kernels of this module's device files. The one header that a module's own launcher must include.
#pragma once

#include <jit_kernel/host/entry.h>
#include <jit_kernel/host/export.h>

extern "C" [[gnu::visibility("hidden")]] const unsigned char jit_kernel_cubin[];

namespace jk {
namespace detail {

inline driver::Handle own_library() {
  static driver::Handle slot;
  return driver::lazily(slot, [] {
    driver::init(0);
    return load_library(jit_kernel_cubin);
  });
}

inline void prepare(i64 device) {
  const driver::DeviceScope scope(device);
  load_on_current_device(own_library());
}

}  // namespace detail

// Runs on torch's current stream. Pass a Pdl only to a kernel that calls wait_for_inputs().
template <class Params>
void launch(Entry& entry, DLDevice device, LaunchShape shape, const Params& params, Pdl pdl = {false}) {
  if (device.device_type != kDLCUDA) fail("RuntimeError", "the kernel needs tensors on an NVIDIA GPU");
  const int index = device.device_id;
  launch(entry, Target{detail::own_library(), index, JIT_KERNEL_ARCH, TVMFFIEnvGetStream(kDLCUDA, index)}, shape,
         params, pdl);
}

}  // namespace jk

// Weak, since several files of a module may include this header.
#pragma weak __tvm_ffi_jit_kernel_prepare
JK_EXPORT(jit_kernel_prepare, jk::detail::prepare)
