// Launches an entry point of a loaded cubin.
#pragma once

#include <jit_kernel/host/driver.h>
#include <jit_kernel/types.h>

namespace jk {

// An `extern "C" __global__` function. Give it static storage, to look it up only once.
struct Entry {
  const char* name;
  driver::Handle kernel = nullptr;
  bool opted_in[driver::kMaxDevices] = {};
};

struct Dim3 {
  i64 x, y, z;

  constexpr Dim3(i64 x = 1, i64 y = 1, i64 z = 1) : x(x), y(y), z(z) {}
  constexpr i64 count() const { return x * y * z; }
};

// Dynamic shared memory. A type of its own, so that it cannot be mistaken for a dimension.
struct SharedBytes {
  i64 count;

  constexpr explicit SharedBytes(i64 count = 0) : count(count) {}
};

struct LaunchShape {
  Dim3 grid, block;
  SharedBytes shared{0};
  Dim3 cluster{};  // more than one block needs sm_90
};

// Whether to use programmatic dependent launch where the GPU has it. An `enable_pdl` of None means yes.
struct Pdl {
  bool wanted = true;
};

struct OptionalInt {
  bool given;
  i64 value;
};

template <class Int>
Divisor<Int> make_divisor(Int value) {
  return {value, ~Int(0) / value};
}

// Where a launch goes.
struct Target {
  driver::Handle library;
  int device;
  int arch;
  driver::Handle stream;

  bool is_emulated() const { return device >= driver::kFirstEmulatedDevice; }
};

// What the stream of an emulated device points to.
struct EmulatedStream {
  virtual void launch(const Entry&, const Target&, const LaunchShape&, void** arguments, Pdl, bool is_cooperative) = 0;
};

namespace detail {

// Raises the limits that a kernel must opt in to: all of the GPU's shared memory, and clusters of over 8 blocks.
[[gnu::cold, gnu::noinline]] inline bool opt_in(driver::Handle kernel, const Target& target) {
  constexpr int kMaxSharedOptIn = 97;                                          // CUdevice_attribute
  constexpr int kStaticShared = 1, kMaxDynamicShared = 8, kLargeCluster = 14;  // CUfunction_attribute
  int device, available, used;
  driver::get_device(&device, target.device);
  driver::get_attribute(&available, kMaxSharedOptIn, device);
  driver::get_kernel_attribute(&used, kStaticShared, kernel, device);
  driver::set_kernel_attribute(kMaxDynamicShared, available - used, kernel, device);
  if (target.arch >= 90) driver::set_kernel_attribute.unchecked(kLargeCluster, 1, kernel, device);
  return true;
}

// The driver's handle, ready for a launch of this shape.
inline driver::Handle kernel_for(Entry& entry, const Target& target, const LaunchShape& shape) {
  const driver::Handle kernel = driver::lazily(entry.kernel, [&] {
    driver::Handle found;
    driver::get_kernel(&found, target.library, entry.name);
    return found;
  });
  if (shape.shared.count || shape.cluster.count() > 8) {
    driver::lazily(entry.opted_in[target.device], [&] { return opt_in(kernel, target); });
  }
  return kernel;
}

}  // namespace detail

// Returns the driver's status. An empty grid launches nothing.
[[gnu::noinline]] inline driver::Status try_launch(Entry& entry, const Target& target, const LaunchShape& shape,
                                                   void** arguments, Pdl pdl, bool is_cooperative = false) {
  const auto& [grid, block, shared, cluster] = shape;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return 0;
  // The driver takes 32 bits of each, and judges those itself.
  if (grid.x > 0x7fffffff)
    fail("ValueError", "%s needs %lld blocks, but a launch takes at most 2^31 - 1; pass fewer rows in each call",
         entry.name, grid.x);
  JK_REQUIRE(u64(grid.x | grid.y | grid.z | block.x | block.y | block.z | shared.count) <= 0x7fffffff);
  JK_REQUIRE(u64(cluster.x | cluster.y | cluster.z) <= 0xffff);
  if (target.is_emulated()) {
    static_cast<EmulatedStream*>(target.stream)->launch(entry, target, shape, arguments, pdl, is_cooperative);
    return 0;
  }
  const driver::DeviceScope scope(target.device);
  const driver::Handle kernel = detail::kernel_for(entry, target, shape);
  driver::Attribute attributes[3];
  u32 count = 0;
  if (is_cooperative) attributes[count++] = {driver::Attribute::kCooperative, {1}};
  if (target.arch >= 90 && pdl.wanted) attributes[count++] = {driver::Attribute::kPdl, {1}};
  if (cluster.count() != 1) {
    attributes[count++] = {driver::Attribute::kClusterShape, {int(cluster.x), int(cluster.y), int(cluster.z)}};
  }
  const driver::Config config{
      .grid = {u32(grid.x), u32(grid.y), u32(grid.z)},
      .block = {u32(block.x), u32(block.y), u32(block.z)},
      .shared_bytes = u32(shared.count),
      .stream = target.stream,
      .attributes = attributes,
      .attribute_count = count,
  };
  return driver::launch_kernel.unchecked(&config, kernel, arguments, nullptr);
}

inline int blocks_per_sm(Entry& entry, const Target& target, const LaunchShape& shape) {
  const driver::DeviceScope scope(target.device);
  driver::Handle function;
  int blocks;
  driver::get_function(&function, detail::kernel_for(entry, target, shape));
  driver::get_occupancy(&blocks, function, shape.block.count(), shape.shared.count);
  return blocks;
}

inline int sm_count(const Target& target) {
  constexpr int kSmCount = 16;  // CUdevice_attribute
  int device, count;
  driver::get_device(&device, target.device);
  driver::get_attribute(&count, kSmCount, device);
  return count;
}

inline void check_launch(driver::Status status, const Entry& entry, const LaunchShape& shape) {
  if (!status) return;
  const auto& [grid, block, shared, cluster] = shape;
  fail("RuntimeError",
       "launching %s with grid (%lld, %lld, %lld), block (%lld, %lld, %lld), %lld bytes of dynamic shared memory and "
       "clusters of %lld failed with %s (%d)",
       entry.name, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared.count, cluster.count(),
       driver::error_name(status), status);
}

// For an entry point whose one parameter is a struct.
template <class Params>
void launch(Entry& entry, const Target& target, const LaunchShape& shape, Params&& params, Pdl pdl) {
  if constexpr (requires { params.pdl = PdlFlag{}; }) params.pdl = {.is_off = !pdl.wanted};
  void* arguments[] = {const_cast<void*>(static_cast<const void*>(&params))};
  check_launch(try_launch(entry, target, shape, arguments, pdl), entry, shape);
}

inline driver::Handle load_library(const void* cubin) {
  driver::Handle library;
  driver::load_library(&library, cubin, nullptr, nullptr, 0, nullptr, nullptr, 0);
  return library;
}

// Loading is lazy. This makes it happen, so that a probe learns now whether the device takes the cubin.
inline void load_on_current_device(driver::Handle library) {
  driver::Handle module;
  driver::get_module(&module, library);
}

}  // namespace jk
