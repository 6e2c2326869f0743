// Stands in for CUDA's runtime under emulation. It answers as for an H100, and hands launches to Python.
#include <cuda_runtime_api.h>

#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "loader.h"

namespace {

constexpr int kShared = 48 << 10, kSharedOptIn = 227 << 10, kSharedPerSm = 228 << 10, kSms = 132, kL2 = 50 << 20;

struct Symbol {
  const char *binary, *name;
  size_t size;
  long most_dynamic_shared = -1;  // until it is set
};

std::unordered_map<const void*, Symbol>& symbols() {
  static auto* const all = new std::unordered_map<const void*, Symbol>;
  return *all;
}

thread_local cudaError_t last_error = cudaSuccess;
thread_local std::vector<cudaLaunchConfig_t> configurations;  // an argument may launch a kernel too

cudaError_t fail(cudaError_t error) { return last_error = error; }

EmulatorRequest ask(const char* kind, const Symbol& symbol, std::initializer_list<long> numbers = {},
                    void** arguments = nullptr) {
  EmulatorRequest request{kind, symbol.binary, symbol.name, arguments, {}, "the emulator was interrupted"};
  std::memcpy(request.numbers, numbers.begin(), numbers.size() * sizeof(long));
  jit_kernel_loader->emulate(&request);
  if (*request.error) throw std::runtime_error(request.error);
  return request;
}

cudaError_t launch(const void* kernel, dim3 g, dim3 b, void** arguments, size_t shared, bool is_cooperative,
                   dim3 c = {}) {
  cudaFuncAttributes limits;
  if (const cudaError_t error = cudaFuncGetAttributes(&limits, kernel)) return error;
  const long threads = long(b.x) * b.y * b.z;
  const bool is_in_range = g.x < 1u << 31 && g.y < 1 << 16 && g.z < 1 << 16 && b.z <= 64 && threads <= 1024;
  if (!g.x || !g.y || !g.z || !threads || !is_in_range) return fail(cudaErrorInvalidConfiguration);
  if (shared > size_t(limits.maxDynamicSharedSizeBytes)) return fail(cudaErrorInvalidValue);
  if (threads > limits.maxThreadsPerBlock) return fail(cudaErrorLaunchOutOfResources);
  ask("launch", symbols()[kernel], {g.x, g.y, g.z, b.x, b.y, b.z, long(shared), c.x, c.y, c.z, is_cooperative},
      arguments);
  return cudaSuccess;
}

template <class Copy>
cudaError_t copy_symbol(const void* variable, size_t count, size_t offset, Copy copy) {
  const auto found = symbols().find(variable);
  if (found == symbols().end()) return fail(cudaErrorInvalidSymbol);
  if (offset + count > found->second.size) return fail(cudaErrorInvalidValue);
  copy(reinterpret_cast<char*>(ask("variable", found->second).numbers[0]) + offset);
  return cudaSuccess;
}

std::pair<const char*, const char*> described(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return {"cudaSuccess", "no error"};
    case cudaErrorInvalidValue:
      return {"cudaErrorInvalidValue", "invalid argument"};
    case cudaErrorInvalidConfiguration:
      return {"cudaErrorInvalidConfiguration", "invalid configuration argument"};
    case cudaErrorInvalidSymbol:
      return {"cudaErrorInvalidSymbol", "invalid device symbol"};
    case cudaErrorInvalidDevice:
      return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorInvalidDeviceFunction:
      return {"cudaErrorInvalidDeviceFunction", "invalid device function"};
    case cudaErrorMissingConfiguration:
      return {"cudaErrorMissingConfiguration", "the launch has no configuration"};
    case cudaErrorLaunchOutOfResources:
      return {"cudaErrorLaunchOutOfResources", "too many resources requested"};
    default:
      return {"cudaErrorUnknown", "unknown error"};
  }
}

}  // namespace

// The link makes every other function of CUDA's call this.
void jit_kernel_refuse(const char* name) { throw std::runtime_error(std::string("the emulator has no ") + name); }

extern "C" {
// The handle is the binary, which is the wrapper's second word.
void** __cudaRegisterFatBinary(void** wrapper) { return static_cast<void**>(wrapper[1]); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaRegisterFunction(const char* binary, const void* address, const char* name) {
  symbols()[address] = {binary, name, 0};
}
void __cudaRegisterVar(const char* binary, const void* address, const char* name, const char*, int, size_t size) {
  symbols()[address] = {binary, name, size};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  if (configurations.empty()) return fail(cudaErrorMissingConfiguration);
  const cudaLaunchConfig_t last = configurations.back();
  configurations.pop_back();
  *grid = last.gridDim, *block = last.blockDim, *shared = last.dynamicSmemBytes, *stream = last.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t) {
  return launch(kernel, grid, block, arguments, shared, false);
}
cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                                        cudaStream_t) {
  return launch(kernel, grid, block, arguments, shared, true);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  bool is_cooperative = false;
  dim3 cluster;
  for (const auto* each = config->attrs; each != config->attrs + config->numAttrs; ++each) {
    const auto& sizes = each->val.clusterDim;
    if (each->id == cudaLaunchAttributeClusterDimension) cluster = {sizes.x, sizes.y, sizes.z};
    if (each->id == cudaLaunchAttributeCooperative) is_cooperative = each->val.cooperative;
  }
  return launch(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, is_cooperative,
                cluster);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void* kernel) {
  const auto found = symbols().find(kernel);
  if (found == symbols().end()) return fail(cudaErrorInvalidDeviceFunction);
  const EmulatorRequest answer = ask("attributes", found->second);
  const long chosen = found->second.most_dynamic_shared;
  *out = {};
  out->numRegs = answer.numbers[0];
  out->sharedSizeBytes = answer.numbers[1];
  out->maxThreadsPerBlock = answer.numbers[2];
  out->maxDynamicSharedSizeBytes = chosen < 0 ? kShared - out->sharedSizeBytes : chosen;
  out->ptxVersion = out->binaryVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  cudaFuncAttributes now;
  if (const cudaError_t error = cudaFuncGetAttributes(&now, kernel)) return error;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value < 0 || value + now.sharedSizeBytes > kSharedOptIn) return fail(cudaErrorInvalidValue);
  symbols()[kernel].most_dynamic_shared = value;
  return cudaSuccess;
}
cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void* kernel, int threads, size_t shared) {
  cudaFuncAttributes now;
  if (const cudaError_t error = cudaFuncGetAttributes(&now, kernel)) return error;
  if (threads <= 0) return fail(cudaErrorInvalidValue);
  const bool fits = shared <= size_t(now.maxDynamicSharedSizeBytes) && threads <= now.maxThreadsPerBlock;
  *out = fits ? ask("occupancy", symbols()[kernel], {threads, long(shared)}).numbers[0] : 0;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void* kernel, int threads,
                                                                   size_t shared, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(out, kernel, threads, shared);
}

cudaError_t cudaMemcpyToSymbol(const void* variable, const void* from, size_t count, size_t offset, cudaMemcpyKind) {
  return copy_symbol(variable, count, offset, [&](char* to) { std::memcpy(to, from, count); });
}
cudaError_t cudaMemcpyFromSymbol(void* to, const void* variable, size_t count, size_t offset, cudaMemcpyKind) {
  return copy_symbol(variable, count, offset, [&](char* from) { std::memcpy(to, from, count); });
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return described(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return described(error).second; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* out) { return *out = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* out) { return *out = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* out) { return *out = CUDART_VERSION, cudaSuccess; }

// Each as an attribute, as a field of cudaDeviceProp, and with its value.
#define PROPERTIES(X)                                                           \
  X(MaxThreadsPerBlock, maxThreadsPerBlock, 1024)                               \
  X(MaxBlockDimX, maxThreadsDim[0], 1024)                                       \
  X(MaxBlockDimY, maxThreadsDim[1], 1024)                                       \
  X(MaxBlockDimZ, maxThreadsDim[2], 64)                                         \
  X(MaxGridDimX, maxGridSize[0], 0x7fffffff)                                    \
  X(MaxGridDimY, maxGridSize[1], 65535)                                         \
  X(MaxGridDimZ, maxGridSize[2], 65535)                                         \
  X(MaxSharedMemoryPerBlock, sharedMemPerBlock, kShared)                        \
  X(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin, kSharedOptIn)         \
  X(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor, kSharedPerSm) \
  X(ReservedSharedMemoryPerBlock, reservedSharedMemPerBlock, 1024)              \
  X(TotalConstantMemory, totalConstMem, 65536)                                  \
  X(WarpSize, warpSize, 32)                                                     \
  X(MaxRegistersPerBlock, regsPerBlock, 65536)                                  \
  X(MaxRegistersPerMultiprocessor, regsPerMultiprocessor, 65536)                \
  X(MultiProcessorCount, multiProcessorCount, kSms)                             \
  X(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor, 2048)             \
  X(MaxBlocksPerMultiprocessor, maxBlocksPerMultiProcessor, 32)                 \
  X(L2CacheSize, l2CacheSize, kL2)                                              \
  X(CooperativeLaunch, cooperativeLaunch, 1)                                    \
  X(ComputeCapabilityMajor, major, 9)                                           \
  X(ComputeCapabilityMinor, minor, 0)

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int device) {
#define ANSWER(name, field, value) \
  if (attribute == cudaDevAttr##name) return *out = value, cudaSetDevice(device);
  PROPERTIES(ANSWER)
  throw std::runtime_error("the emulator does not know this attribute of cudaDeviceGetAttribute");
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  *out = {"Emulated H100"};
  out->totalGlobalMem = 80ul << 30;
#define FILL(name, field, value) out->field = value;
  PROPERTIES(FILL)
  return cudaSetDevice(device);
}
}
