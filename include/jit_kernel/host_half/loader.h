// What Python tells a library as it loads it: see jit_kernel/loader/host_halves.py.
// Installed packages hold the first three fields of `Loader`, so those may change only with the package format.
#pragma once

// A launch, or a question about a kernel or a variable, for the emulator.
struct EmulatorRequest {
  const char* kind;
  const char* binary;
  const char* symbol;
  void** arguments;
  long numbers[11];  // in both directions
  char error[8192];
};

struct Loader {
  char* const* command;  // builds an instance; the request follows `description` on its standard input
  const char* description;
  long description_bytes;
  void (*emulate)(EmulatorRequest*);
};

// Python replaces this number by an address in its copy of the library, since static initialisers may launch already.
extern "C" __attribute__((visibility("hidden"))) const Loader* volatile jit_kernel_loader;
