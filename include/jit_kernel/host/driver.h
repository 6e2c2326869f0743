// The few CUDA driver calls that launchers need, found at run time so that building needs no CUDA.
#pragma once

#include <dlfcn.h>
#include <jit_kernel/host/error.h>

namespace jk::driver {

using Handle = void*;
using Status = int;

constexpr int kMaxDevices = 128, kFirstEmulatedDevice = 126;
constexpr Status kCooperativeLaunchTooLarge = 720, kInvalidClusterSize = 912;

// CUlaunchAttribute and CUlaunchConfig, whose layout the driver's ABI fixes.
struct Attribute {
  static constexpr int kCooperative = 2, kClusterShape = 4, kPdl = 6;
  int id;
  alignas(8) int value[16];
};

struct Config {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  Attribute* attributes;
  unsigned attribute_count;
};

[[gnu::cold, gnu::noinline]] inline void* find_symbol(const char* name) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) fail("RuntimeError", "an NVIDIA driver for CUDA 12 or later is needed: %s", dlerror());
  return symbol;
}

// Fills a slot on first use. Racing threads find equivalent values, so there is no lock for a fork to inherit.
template <class Value, class Find>
Value lazily(Value& slot, Find find) {
  Value value = __atomic_load_n(&slot, __ATOMIC_ACQUIRE);
  if (!value) __atomic_store_n(&slot, value = find(), __ATOMIC_RELEASE);
  return value;
}

[[gnu::cold, gnu::noinline]] inline const char* error_name(Status status) {
  const char* name = nullptr;
  reinterpret_cast<Status (*)(Status, const char**)>(find_symbol("cuGetErrorName"))(status, &name);
  return name ? name : "an unknown error";
}

template <class... Params>
struct Call {
  const char* name;
  Handle address = nullptr;

  Status unchecked(Params... args) {
    return reinterpret_cast<Status (*)(Params...)>(lazily(address, [&] { return find_symbol(name); }))(args...);
  }
  void operator()(Params... args) {
    if (const Status status = unchecked(args...))
      fail("RuntimeError", "%s failed with %s (%d)", name, error_name(status), status);
  }
};

inline Call<unsigned> init{"cuInit"};
inline Call<int*, int> get_device{"cuDeviceGet"};
inline Call<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
inline Call<Handle*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
inline Call<Handle*> get_context{"cuCtxGetCurrent"};
inline Call<int*> get_context_device{"cuCtxGetDevice"};
inline Call<Handle> push_context{"cuCtxPushCurrent_v2"};
inline Call<Handle*> pop_context{"cuCtxPopCurrent_v2"};
inline Call<Handle*, const void*, void*, void*, unsigned, void*, void*, unsigned> load_library{"cuLibraryLoadData"};
inline Call<Handle*, Handle> get_module{"cuLibraryGetModule"};
inline Call<Handle*, Handle, const char*> get_kernel{"cuLibraryGetKernel"};
inline Call<int*, int, Handle, int> get_kernel_attribute{"cuKernelGetAttribute"};
inline Call<int, int, Handle, int> set_kernel_attribute{"cuKernelSetAttribute"};
inline Call<void**, unsigned long*, Handle, const char*> get_global{"cuLibraryGetGlobal"};
inline Call<void**, unsigned long*, Handle, const char*> get_managed{"cuLibraryGetManaged"};
inline Call<Handle*, Handle> get_function{"cuKernelGetFunction"};
inline Call<int*, Handle, int, unsigned long> get_occupancy{"cuOccupancyMaxActiveBlocksPerMultiprocessor"};
inline Call<void*, int, unsigned, void*, const void*, const void*, const void*, const void*, int, int, int, int>
    encode_tensor_map{"cuTensorMapEncodeTiled"};
inline Call<const Config*, Handle, void**, void**> launch_kernel{"cuLaunchKernelEx"};

// Whether the stream has only some of the GPU's SMs. Drivers before CUDA 12.4 have no such streams.
inline bool is_in_green_context(Handle stream) {
  static const auto get =
      reinterpret_cast<Status (*)(Handle, Handle*)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamGetGreenCtx"));
  Handle context = nullptr;
  return get && !get(stream, &context) && context;
}

// Makes a context of the device current for a scope. A fresh thread has none, and others may have another device's.
// One that is on the device already, such as a green context, stays.
class DeviceScope {
 public:
  explicit DeviceScope(int index) {
    static Handle contexts[kMaxDevices];
    JK_REQUIRE(index >= 0 && index < kMaxDevices);
    const Handle wanted = lazily(contexts[index], [&] { return primary_context(index); });
    Handle current;
    get_context(&current);
    if ((pushed_ = current != wanted && !(current && is_current_context_on(index)))) push_context(wanted);
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    Handle popped;
    if (pushed_) pop_context.unchecked(&popped);
  }

 private:
  [[gnu::cold, gnu::noinline]] static bool is_current_context_on(int index) {
    int wanted, current;
    get_device(&wanted, index);
    return !get_context_device.unchecked(&current) && current == wanted;
  }

  [[gnu::cold, gnu::noinline]] static Handle primary_context(int index) {
    int device;
    Handle context;
    init(0);
    get_device(&device, index);
    retain_primary_context(&context, device);
    return context;
  }

  bool pushed_;
};

}  // namespace jk::driver
