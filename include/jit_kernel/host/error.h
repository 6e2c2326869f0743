// Raising Python exceptions from a launcher.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>

namespace jk {

// Thrown once the error is recorded with tvm-ffi; JK_EXPORT catches it.
struct Raised {};

// `kind` names the Python exception: "ValueError", "TypeError" or "RuntimeError".
[[noreturn, gnu::cold, gnu::noinline, gnu::format(printf, 2, 3)]] inline void fail(const char* kind, const char* format,
                                                                                   ...) {
  char message[512];
  __builtin_va_list values;
  __builtin_va_start(values, format);
  __builtin_vsnprintf(message, sizeof message, format, values);
  __builtin_va_end(values);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  throw Raised{};
}

}  // namespace jk

// For the built-in ops this text is a last resort: their Python checks then say what is wrong, in
// the same words on every device.
#define JK_REQUIRE(...) ((__VA_ARGS__) ? void() : ::jk::fail("ValueError", "expected %s", #__VA_ARGS__))
