// A libcuda.so.1 whose cubins are shared libraries. A block's threads run as fibers, in turns that end at
// __syncthreads and at shuffles. Like a green context of two SMs, it refuses clusters.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <dlfcn.h>
#include <elf.h>
#include <jit_kernel/host/driver.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "machine.h"

using jk::driver::Config;
using jk::driver::Handle;

// Tests read and set this through ctypes: see `State` in __init__.py.
struct State {
  long launches;
  char kernel[128];
  unsigned grid[3], block[3], shared_bytes, pdl;
  Handle context;
  int memory_kilohertz = 2619000;  // an H100's
  volatile int hold;               // while this is 1 a launch blocks, as when the GPU's queue is full, and makes it 2
  long refused_clusters;
};
State state;

namespace {

constexpr int kMaxThreads = 1024, kMaxShared = 227 << 10, kStackBytes = 256 << 10;
constexpr int kInvalidValue = 1, kNotFound = 500, kLaunchFailed = 719, kInvalidImage = 200;
const Handle kPrimary = reinterpret_cast<Handle>(0x1000);  // a context's device is its lowest digit

struct Kernel {
  const EmulatedEntry* entry;
  std::string name;
  unsigned max_shared = 48 << 10;
};

struct Fiber {
  jmp_buf place;
  uint3 index;
  bool done;
  unsigned barriers, shuffles, shuffled[16];
};

std::mutex gpu;
thread_local std::vector<Handle> contexts;
Fiber fibers[kMaxThreads];
jmp_buf scheduler;
Machine machine;
const EmulatedEntry* running;
void** arguments;
int created, current, threads, status;
long progress;

void yield() {
  if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;; ++progress) {
    yield();
    running->run(&machine, arguments);
    fibers[current].done = true;
  }
}

void create_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0,
                      kStackBytes};
  makecontext(&context, fiber_main, 0);
  current = created++;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void barrier() {
  const unsigned count = ++fibers[current].barriers;
  ++progress;
  for (int other = threads; other--;) {
    while (!fibers[other].done && fibers[other].barriers < count) yield();
  }
}

unsigned shuffle(unsigned value, int lane) {
  Fiber &self = fibers[current], &other = fibers[current / 32 * 32 + lane];
  const unsigned turn = self.shuffles++;
  self.shuffled[turn % 16] = value;
  ++progress;
  if (&other - fibers >= threads) return ~0u;
  do yield();
  while (other.shuffles <= turn && !other.done);
  return other.shuffles > turn ? other.shuffled[turn % 16] : ~0u;  // NaN from a thread that has exited
}

[[gnu::noinline]] void resume(int index) {
  machine.thread = fibers[current = index].index;
  if (!_setjmp(scheduler)) _longjmp(fibers[index].place, 1);
}

void run_block() {
  const uint3 size = machine.block_size;
  for (unsigned i = 0; i < unsigned(threads); ++i) {
    fibers[i].index = {i % size.x, i / size.x % size.y, i / size.x / size.y};
    fibers[i].done = fibers[i].barriers = fibers[i].shuffles = 0;
  }
  for (bool live = true; live;) {
    const long before = progress;
    live = false;
    for (int i = 0; i < threads; ++i) {
      if (!fibers[i].done) resume(i);
      live |= !fibers[i].done;
    }
    if (live && progress == before) {  // a deadlock, which leaves the fibers unusable
      status = kLaunchFailed, created = 0;
      return;
    }
  }
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int*) { return kNotFound; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(Handle* context, int) { return *context = kPrimary, 0; }
int cuCtxGetCurrent(Handle* context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
int cuCtxGetDevice(int* device) { return *device = reinterpret_cast<long>(contexts.back()) % 16, 0; }
int cuCtxPushCurrent_v2(Handle context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(Handle* context) { return *context = contexts.back(), contexts.pop_back(), 0; }
int cuLibraryGetModule(Handle* module, Handle library) { return *module = library, 0; }
int cuKernelGetAttribute(int* value, int, Handle, int) { return *value = 0, 0; }
int cuGetErrorName(int, const char** name) { return *name = "an emulated error", 0; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 16 ? 132 : attribute == 36 ? state.memory_kilohertz : attribute == 37 ? 5120 : kMaxShared;
  return 0;
}

int cuKernelSetAttribute(int attribute, int value, Kernel* kernel, int) {
  if (attribute == 8) kernel->max_shared = value;
  return 0;
}

int cuLibraryLoadData(Handle* library, const Elf64_Ehdr* image, ...) {
  const ssize_t size = image->e_shoff + image->e_shnum * image->e_shentsize;
  const int file = memfd_create("emulated", MFD_CLOEXEC);  // stays open, so that its path stays unique
  if (write(file, image, size) != size) return kInvalidImage;
  return (*library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW)) ? 0 : kInvalidImage;
}

int cuLibraryGetKernel(Kernel** kernel, Handle library, const char* name) {
  const void* const entry = dlsym(library, (std::string("emulated_") + name).c_str());
  *kernel = new Kernel{static_cast<const EmulatedEntry*>(entry), name};
  return entry ? 0 : kNotFound;
}

int cuLaunchKernelEx(const Config* config, const Kernel* kernel, void** given, void**) {
  if (state.hold == 1) state.hold = 2;
  for (int waited = 0; state.hold; ++waited, usleep(1000)) {
    if (waited > 20000) return state.hold = 0, kLaunchFailed;
  }
  const std::lock_guard lock(gpu);
  state.pdl = 0;
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    if (config->attributes[i].id == jk::driver::Attribute::kPdl) state.pdl = 1;
    if (config->attributes[i].id == jk::driver::Attribute::kClusterShape)
      return ++state.refused_clusters, jk::driver::kInvalidClusterSize;
  }
  const uint3 grid{config->grid[0], config->grid[1], config->grid[2]},
      block{config->block[0], config->block[1], config->block[2]};
  threads = block.x * block.y * block.z;
  if (threads < 1 || threads > kernel->entry->max_threads || block.z > 64 || grid.y > 65535 || grid.z > 65535)
    return kInvalidValue;
  if (contexts.empty() || config->shared_bytes > kernel->max_shared) return kInvalidValue;

  ++state.launches;
  std::strncpy(state.kernel, kernel->name.c_str(), sizeof state.kernel - 1);
  std::memcpy(state.grid, config->grid, sizeof state.grid);
  std::memcpy(state.block, config->block, sizeof state.block);
  state.shared_bytes = config->shared_bytes, state.context = contexts.back();

  while (created < threads) create_fiber();
  machine = {{}, {}, block, grid, barrier, shuffle, [](int fault) { status = fault; }};
  running = kernel->entry, arguments = given, status = 0;
  for (unsigned long i = 0; i < 1ul * grid.x * grid.y * grid.z && !status; ++i) {
    machine.block = {unsigned(i % grid.x), unsigned(i / grid.x % grid.y), unsigned(i / grid.x / grid.y)};
    run_block();
  }
  return status;
}

}  // extern "C"
