// What an emulated kernel and the emulated driver share.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

struct Machine {
  uint3 thread, block, block_size, grid_size;
  void (*barrier)();
  unsigned (*shuffle)(unsigned value, int lane);  // gives the value of that lane of the warp
  void (*fault)(int status);                      // the launch then fails with this CUresult
};

// A compiled module exports one as `emulated_<name>` for each entry point.
struct EmulatedEntry {
  void (*run)(Machine*, void** arguments);
  int max_threads;
};

constexpr int kMisalignedAddress = 716, kIllegalInstruction = 715;
