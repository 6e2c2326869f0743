#pragma once

#include <jit_kernel/types.h>

namespace jk {

// A launch costs more the larger its parameters, hence several sizes. The largest keeps under the 4 KiB
// that every driver allows.
constexpr int kTinyPayload = 256;
constexpr int kSmallPayload = 512;
constexpr int kMediumPayload = 1024;
constexpr int kLargePayload = 4032;
constexpr int kUploadBlock = 128;

template <int kBytes>
struct UploadParams {
  char* out;
  int bytes;
  alignas(16) u32 payload[kBytes / 4];
};

}  // namespace jk
