// Raising Python exceptions from a launcher.
#pragma once

namespace jk {

// Caught where the call came in from Python.
struct Raised {
  const char* kind;
  char message[512];
};

// `kind` names the Python exception: "ValueError", "TypeError" or "RuntimeError".
[[noreturn, gnu::cold, gnu::noinline, gnu::format(printf, 2, 3)]] inline void fail(const char* kind, const char* format,
                                                                                   ...) {
  Raised error{kind, {}};
  __builtin_va_list values;
  __builtin_va_start(values, format);
  __builtin_vsnprintf(error.message, sizeof error.message, format, values);
  __builtin_va_end(values);
  throw error;
}

}  // namespace jk

#define JK_REQUIRE(...) ((__VA_ARGS__) ? void() : ::jk::fail("ValueError", "expected %s", #__VA_ARGS__))
