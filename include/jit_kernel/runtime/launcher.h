// The base of the built-in ops' launchers. Python has checked a launcher's arguments, so it checks nothing.
#pragma once

#include <jit_kernel/host/entry.h>
#include <jit_kernel/host/tensor.h>
#include <jit_kernel/host/tuning.h>
#include <jit_kernel/runtime/cpython.h>

#include <string>
#include <utility>

namespace jk::runtime {

// One argument, which converts itself to the type of a launcher's parameter.
struct Value {
  enum Kind : u64 { kNone, kBool, kInt, kFloat, kTensor } kind = kNone;
  union {
    i64 integer = 0;
    double number;
  };
  Tensor tensor;

  operator const Tensor&() const { return tensor; }
  operator i64() const { return integer; }
  operator bool() const { return integer; }
  operator double() const { return kind == kFloat ? number : integer; }
  operator OptionalInt() const { return {kind != kNone, integer}; }
  operator Pdl() const { return {kind == kNone || integer}; }
};

// One variant's cubin on one device. A subclass takes its constants and entry points in member initialisers, and
// has `void run(const Target&, ...)`, whose further parameters are the fields of its op's Python class, in order.
class Launcher {
 public:
  explicit Launcher(Settings settings)
      : target_{settings.address<driver::Handle>("library"), int(settings.integer("device")),
                int(settings.integer("arch")), nullptr},
        macros_{settings.kept("macros")} {}

  void call(void* stream, const Value* const* fields) {
    Target target = target_;
    target.stream = stream;
    unpack_(this, target, fields);
  }

  const Target& target() const { return target_; }

  // Each JK_LAUNCHER adds one to the list.
  struct Kind {
    const char* name;
    Launcher* (*make)(Settings);
    long fields;
    const Kind* next = std::exchange(first, this);
    static inline const Kind* first;
  };

  template <class Derived, class... Params>
  static Kind describe(const char* name, void (Derived::*)(const Target&, Params...)) {
    const auto make = [](Settings settings) -> Launcher* {
      Launcher* const launcher = new Derived(settings);
      launcher->unpack_ = [](Launcher* self, const Target& target, const Value* const* fields) {
        [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
          static_cast<Derived*>(self)->run(target, fields[kIndex]->operator Params()...);
        }(std::index_sequence_for<Params...>{});
      };
      return launcher;
    };
    return {name, make, sizeof...(Params)};
  }

 protected:
  // What the device code sees as JIT_<name>.
  int macro(const char* name) const { return macros_.integer(name); }
  bool macro_is(const char* name, const char* word) const { return !__builtin_strcmp(macros_.text(name), word); }

  // The entry point JK_NAME(suffix).
  Entry entry(const char* suffix) const {
    return {(new std::string(std::string("jk_") + macros_.text("OP") + "_" + suffix))->c_str()};
  }

  int arch() const { return target_.arch; }
  bool has_fast_memory() const { return jk::has_fast_memory(target_.device); }

 private:
  const Target target_;
  const Settings macros_;
  void (*unpack_)(Launcher*, const Target&, const Value* const*);
};

}  // namespace jk::runtime

#define JK_LAUNCHER(Class) inline const auto k##Class = ::jk::runtime::Launcher::describe<Class>(#Class, &Class::run);
