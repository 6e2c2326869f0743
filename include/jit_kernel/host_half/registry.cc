// Registers a library's kernels with CUDA's runtime, as nvcc's code does. So every function of that runtime knows them.
//
// A unit either has its device code embedded, or is lazy. The linker sends all calls that take a kernel or a variable
// through the wrappers below, and the first such call for a lazy instance has another process build it. That must not
// be a call into Python: the caller may hold a lock, such as a static's guard, for which a thread waits with the GIL.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>

#include "loader.h"

extern "C" {
void** __cudaRegisterFatBinary(void* wrapper);
void __cudaRegisterFatBinaryEnd(void** handle);
void __cudaRegisterFunction(void** handle, const void* address, const char* symbol, const char* name, int limit, void*,
                            void*, void*, void*, void*);
void __cudaRegisterVar(void** handle, const void* address, const char* symbol, const char* name, int is_extern,
                       size_t size, int is_constant, int is_global);

// jit_kernel/compiler/host_code.py and halves.py write these tables.
struct Row {
  const void* address;
  const void** stub;  // null for a variable
};
struct Unit {
  const Row* rows;
  long count;
  const char* image;  // null if it is lazy
  const char* name;
};
// The linker gathers them in the section of this name.
__attribute__((weak, visibility("hidden"))) extern const Unit __start_jit_kernel_units[], __stop_jit_kernel_units[];
}

const Loader* volatile jit_kernel_loader = reinterpret_cast<const Loader*>(0x4c4e4b5f54494a7f);

namespace {

long unit_count() { return __stop_jit_kernel_units - __start_jit_kernel_units; }
const Unit& unit_at(long number) { return __start_jit_kernel_units[number]; }

struct Instance {
  long unit, index;
  std::atomic<bool> is_registered{false};
};

// Neither is ever destroyed, since static destructors may launch too.
std::unordered_map<const void*, Instance>* instances;
std::mutex* registering;

// An image has the offset of its binary, and then a string "index size is_constant symbol" for each row that it serves.
void add(long unit, const char* image) {
  struct Wrapper {
    int magic, version;
    const void *binary, *unused;
  };
  const std::lock_guard<std::mutex> lock(*registering);
  const char* const binary = image + *reinterpret_cast<const long*>(image);
  void** const handle = __cudaRegisterFatBinary(new Wrapper{0x466243b1, 1, binary, nullptr});
  const auto for_each_new = [&](auto action) {
    for (const char* line = image + sizeof(long); *line; line += std::strlen(line) + 1) {
      long index, size;
      int is_constant, start;
      std::sscanf(line, "%ld %ld %d %n", &index, &size, &is_constant, &start);
      const Row& row = unit_at(unit).rows[index];
      if (!instances->at(row.address).is_registered) action(row, line + start, size, is_constant);
    }
  };
  for_each_new([&](const Row& row, const char* symbol, long size, int is_constant) {
    if (row.stub) return __cudaRegisterFunction(handle, row.address, symbol, symbol, -1, {}, {}, {}, {}, {});
    __cudaRegisterVar(handle, row.address, symbol, symbol, 0, size, is_constant, 0);
  });
  __cudaRegisterFatBinaryEnd(handle);
  for_each_new([&](const Row& row, auto...) { instances->at(row.address).is_registered = true; });
}

// The driver may read the binary at any later time.
void add_copy(std::string_view name, const char* image, size_t size) {
  void* const copy = std::aligned_alloc(64, (size + 63) / 64 * 64);
  if (!copy) throw std::bad_alloc();
  std::memcpy(copy, image, size);
  for (long unit = 0; unit < unit_count(); ++unit) {
    if (name == unit_at(unit).name) add(unit, static_cast<const char*>(copy));
  }
}

void send_all(int socket, const char* data, long size) {
  for (long sent; size > 0; data += sent, size -= sent) {
    while ((sent = send(socket, data, size, MSG_NOSIGNAL)) < 0 && errno == EINTR) continue;
    if (sent < 0) return;  // the reply is then missing, which is reported
  }
}

// A request has the unit's name, the row, whether it is the first, and the architecture of each GPU.
std::string request_for(long unit, long index) {
  static std::atomic<bool> has_asked{false};
  std::string line = unit_at(unit).name + (" " + std::to_string(index)) + (has_asked.exchange(true) ? " 0" : " 1");
  int count = 0, major = 0, minor = 0;
  if (cudaGetDeviceCount(&count)) count = 0;
  for (int device = 0; device < count; ++device) {
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    line += " " + std::to_string(10 * major + minor);
  }
  return line + "\n";
}

// The reply starts with its size. If that is negative, the rest is an error.
std::string reply_to(const std::string& request) {
  const Loader& loader = *jit_kernel_loader;
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) throw std::runtime_error(std::strerror(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  pid_t child;
  const int failure = posix_spawn(&child, loader.command[0], &actions, nullptr, loader.command, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  send_all(ends[0], loader.description, loader.description_bytes);
  send_all(ends[0], request.data(), request.size());
  std::string reply;
  char buffer[1 << 14];
  for (long count; (count = read(ends[0], buffer, sizeof buffer)) > 0 || (count < 0 && errno == EINTR);) {
    if (count > 0) reply.append(buffer, count);
  }
  close(ends[0]);
  if (failure) throw std::runtime_error(std::string("a kernel's build could not be started: ") + strerror(failure));
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  long size = 0;
  if (reply.size() >= sizeof size) std::memcpy(&size, reply.data(), sizeof size);
  if (reply.size() != sizeof size + std::labs(size)) throw std::runtime_error("a kernel's build was killed");
  if (size < 0) throw std::runtime_error(reply.substr(sizeof size));
  return reply.substr(sizeof size);
}

// Has a row built, or with -1 all of the unit's. The reply has images, each after its unit's name and its size.
void fetch(long unit, long index) {
#ifdef JIT_KERNEL_PACKAGE
  require_loader();
#endif
  const std::string reply = reply_to(request_for(unit, index));
  long size;
  for (const char* at = reply.data(); at < reply.data() + reply.size(); at += sizeof size + size) {
    const std::string_view name = at;
    std::memcpy(&size, at += name.size() + 1, sizeof size);
    add_copy(name, at + sizeof size, size);
  }
}

// A failure is an exception, since host code may never look at a status.
const void* ready(const void* address) {
  const auto found = instances->find(address);
  if (found == instances->end() || found->second.is_registered) return address;
  if (!unit_at(found->second.unit).image) fetch(found->second.unit, found->second.index);
  if (found->second.is_registered) return address;
  throw std::runtime_error("host code names device code that only nvcc builds; set JIT_KERNEL_COMPILER=nvcc");
}

__attribute__((constructor(101))) void start() {
  instances = new std::unordered_map<const void*, Instance>;
  registering = new std::mutex;
  for (long number = 0; number < unit_count(); ++number) {
    const Unit& unit = unit_at(number);
    for (long index = 0; index < unit.count; ++index) {
      const Row& row = unit.rows[index];
      if (row.stub) *row.stub = row.address;
      Instance& instance = (*instances)[row.address];
      instance.unit = number;
      instance.index = index;
    }
  }
#ifdef JIT_KERNEL_PACKAGE
  prepare();
#endif
  for (long number = 0; number < unit_count(); ++number) {
    if (unit_at(number).image) add(number, unit_at(number).image);
  }
}

}  // namespace

extern "C" {
// nvcc gives host code these as well.
__attribute__((weak)) double rsqrt(double x) noexcept { return 1 / std::sqrt(x); }
__attribute__((weak)) float rsqrtf(float x) noexcept { return float(rsqrt(x)); }

#ifndef JIT_KERNEL_PACKAGE  // which wraps in its own way
__attribute__((visibility("default"))) void jit_kernel_add(const char* unit, const char* image, size_t size) {
  add_copy(unit, image, size);
}

#define WRAP(name, parameters, ...)     \
  cudaError_t __real_##name parameters; \
  cudaError_t __wrap_##name parameters { return __real_##name(__VA_ARGS__); }
using P = const void*;
using Config = const cudaLaunchConfig_t*;
using Kind = cudaMemcpyKind;
// clang-format off
WRAP(cudaLaunchKernel, (P k, dim3 g, dim3 b, void** a, size_t n, cudaStream_t s), ready(k), g, b, a, n, s)
WRAP(cudaLaunchCooperativeKernel, (P k, dim3 g, dim3 b, void** a, size_t n, cudaStream_t s), ready(k), g, b, a, n, s)
WRAP(cudaLaunchKernelExC, (Config c, P k, void** a), c, ready(k), a)
WRAP(cudaFuncSetAttribute, (P k, cudaFuncAttribute a, int v), ready(k), a, v)
WRAP(cudaFuncGetAttributes, (cudaFuncAttributes* a, P k), a, ready(k))
WRAP(cudaFuncSetCacheConfig, (P k, cudaFuncCache c), ready(k), c)
WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* o, P k, int b, size_t n), o, ready(k), b, n)
WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int* o, P k, int b, size_t n, unsigned f), o, ready(k), b, n, f)
WRAP(cudaOccupancyAvailableDynamicSMemPerBlock, (size_t* o, P k, int n, int b), o, ready(k), n, b)
WRAP(cudaOccupancyMaxActiveClusters, (int* o, P k, Config c), o, ready(k), c)
WRAP(cudaOccupancyMaxPotentialClusterSize, (int* o, P k, Config c), o, ready(k), c)
WRAP(cudaGetSymbolAddress, (void** o, P v), o, ready(v))
WRAP(cudaGetSymbolSize, (size_t* o, P v), o, ready(v))
WRAP(cudaMemcpyToSymbol, (P v, P from, size_t n, size_t at, Kind k), ready(v), from, n, at, k)
WRAP(cudaMemcpyFromSymbol, (void* to, P v, size_t n, size_t at, Kind k), to, ready(v), n, at, k)
WRAP(cudaMemcpyToSymbolAsync, (P v, P from, size_t n, size_t at, Kind k, cudaStream_t s), ready(v), from, n, at, k, s)
WRAP(cudaMemcpyFromSymbolAsync, (void* to, P v, size_t n, size_t at, Kind k, cudaStream_t s), to, ready(v), n, at, k, s)
// clang-format on
#endif
}
