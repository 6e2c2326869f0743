// Launches the kernels of this module's device files. The one header that a launcher must include.
#pragma once

#include <jit_kernel/host/driver.h>
#include <jit_kernel/host/export.h>
#include <jit_kernel/host/overlap.h>
#include <jit_kernel/host/tuning.h>

extern "C" [[gnu::visibility("hidden")]] const unsigned char jit_kernel_cubin[];

namespace jk {

// An `extern "C" __global__` function with one parameter. Give it static storage, to look it up only once.
struct Entry {
  const char* name;
  driver::Handle kernel = nullptr;
};

struct LaunchShape {
  i64 blocks;
  int threads_x;
  int threads_y = 1;
  i64 blocks_y = 1;
  int cluster_blocks = 1;  // along x; more than 1 needs sm_90
};

template <class Int>
Divisor<Int> make_divisor(Int value) {
  return {value, ~Int(0) / value};
}

namespace detail {

[[gnu::cold, gnu::noinline]] inline driver::Handle library() {
  static driver::Handle slot;
  return driver::lazily(slot, [] {
    driver::Handle loaded;
    driver::load_library(&loaded, jit_kernel_cubin, nullptr, nullptr, 0, nullptr, nullptr, 0);
    return loaded;
  });
}

[[gnu::noinline]] inline void launch(Entry& entry, DLDevice device, LaunchShape shape, const void* params, Pdl pdl) {
  if (device.device_type != kDLCUDA) fail("RuntimeError", "the kernel needs tensors on an NVIDIA GPU");
  if (shape.blocks == 0) return;
  JK_REQUIRE(shape.blocks <= INT32_MAX && shape.blocks_y <= UINT16_MAX);
  const driver::DeviceScope scope(device.device_id);
  const driver::Handle kernel = driver::lazily(entry.kernel, [&] {
    driver::Handle found;
    driver::get_kernel(&found, library(), entry.name);
    return found;
  });
  driver::Attribute attributes[2];
  u32 count = 0;
  if (JIT_KERNEL_ARCH >= 90 && pdl.wanted) attributes[count++] = {driver::Attribute::kDependentLaunch, {1}};
  if (shape.cluster_blocks > 1) attributes[count++] = {driver::Attribute::kClusterShape, {shape.cluster_blocks, 1, 1}};
  const driver::Config config{
      .grid = {u32(shape.blocks), u32(shape.blocks_y), 1},
      .block = {u32(shape.threads_x), u32(shape.threads_y), 1},
      .shared_bytes = 0,
      .stream = TVMFFIEnvGetStream(kDLCUDA, device.device_id),
      .attributes = attributes,
      .attribute_count = count,
  };
  void* arguments[] = {const_cast<void*>(params)};
  driver::launch_kernel(&config, kernel, arguments, nullptr);
}

// Has the driver load the cubin, so that a probe learns now whether it can.
inline void prepare(i64 device) {
  const driver::DeviceScope scope(device);
  driver::Handle module;
  driver::get_module(&module, library());
}

}  // namespace detail

// Runs on torch's current stream. Pass a Pdl only to a kernel that calls wait_for_inputs().
template <class Params>
void launch(Entry& entry, DLDevice device, LaunchShape shape, const Params& params, Pdl pdl = {false}) {
  detail::launch(entry, device, shape, &params, pdl);
}

}  // namespace jk

// Weak, since several files of a module may include this header.
#pragma weak __tvm_ffi_jit_kernel_prepare
JK_EXPORT(jit_kernel_prepare, jk::detail::prepare)
