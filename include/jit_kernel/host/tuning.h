// What launchers go by when they choose between a kernel's entry points. All entry points give the same bits.
#pragma once

#include <jit_kernel/host/driver.h>
#include <jit_kernel/types.h>

namespace jk {

// While the GPU has room for more threads, as in decode, latency counts and each thread should do the least.
// After that, as in prefill, bandwidth counts and each should keep more loads in flight.
inline bool is_small_launch(i64 threads) { return threads <= 65536; }

// A matrix product seldom lets the next kernel start early, and leaves the caches cold. Each instruction before the
// first load then counts, so a decode entry point finds its row by blockIdx.y, with no division.
template <int N>
bool is_decode(const RowMap<N>& rows) {
  return rows.inner_dims == 0 && rows.count <= 128;
}

// In prefill each thread also has L2 fetch a later row, which keeps more bytes in flight than registers can hold.
// How many rows later: much further, and L2 would drop them unused. 0 for so few that all are in flight at once.
inline u16 prefetch_distance(i64 rows, i64 row_bytes) {
  const i64 ahead = (3 << 20) / (row_bytes < 64 ? 64 : row_bytes);
  return 4 * ahead < rows ? ahead : 0;
}

// An H100 (25 GB/s for each SM) is fastest with about 32 KB of loads in flight on each, and loses 1%
// with twice that. An H200 (36 GB/s) needs twice that, or loses 5%.
inline bool has_fast_memory(int index) {
  if (index >= driver::kFirstEmulatedDevice) return index > driver::kFirstEmulatedDevice;
  constexpr int kSmCount = 16, kMemoryKilohertz = 36, kBusBits = 37;
  int device, sms = 0, kilohertz = 0, bits = 0;
  driver::get_device(&device, index);
  driver::get_attribute.unchecked(&sms, kSmCount, device);
  driver::get_attribute.unchecked(&kilohertz, kMemoryKilohertz, device);
  driver::get_attribute.unchecked(&bits, kBusBits, device);
  return sms && 2e3 * kilohertz * bits / 8 / sms > 28e9;
}

}  // namespace jk
