// What launchers go by when they choose between a kernel's forms. All forms give the same bits.
#pragma once

#include <jit_kernel/host/driver.h>
#include <jit_kernel/types.h>

namespace jk {

// While the GPU has room for more threads, latency counts and each should do the least. After that
// bandwidth counts, and each should keep more loads in flight.
inline bool is_small_launch(i64 threads) { return threads <= 65536; }

namespace detail {

// Peak bytes a second for each SM; 0 if the driver does not say.
[[gnu::cold, gnu::noinline]] inline double bandwidth_per_sm(int index) {
  constexpr int kSmCount = 16, kMemoryKilohertz = 36, kBusBits = 37;
  int device, sms = 0, kilohertz = 0, bits = 0;
  driver::get_device(&device, index);
  driver::get_attribute.unchecked(&sms, kSmCount, device);
  driver::get_attribute.unchecked(&kilohertz, kMemoryKilohertz, device);
  driver::get_attribute.unchecked(&bits, kBusBits, device);
  return sms ? 2e3 * kilohertz * bits / 8 / sms : 0;
}

}  // namespace detail

// An H100 (25 GB/s for each SM) is fastest with about 32 KB of loads in flight on each, and loses 1%
// with twice that. An H200 (36 GB/s) needs twice that, or loses 5%.
inline bool has_fast_memory(DLDevice device) {
  enum Answer : char { kUnknown, kNo, kYes };
  static char answers[driver::kMaxDevices];
  if (device.device_type != kDLCUDA || u32(device.device_id) >= driver::kMaxDevices) return false;
  char answer = __atomic_load_n(&answers[device.device_id], __ATOMIC_RELAXED);
  if (answer == kUnknown) {
    answer = detail::bandwidth_per_sm(device.device_id) > 28e9 ? kYes : kNo;
    __atomic_store_n(&answers[device.device_id], answer, __ATOMIC_RELAXED);
  }
  return answer == kYes;
}

}  // namespace jk
