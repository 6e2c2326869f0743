// JK_EXPORT(name, function): offers a C++ function to Python through tvm-ffi's stable C ABI.
// Its parameters may be Tensor, OptionalTensor, i64, double, bool, OptionalInt and Pdl; it returns nothing.
#pragma once

#include <jit_kernel/host/entry.h>
#include <jit_kernel/host/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>

namespace jk {

namespace detail {

// One argument, which converts itself to the type of its parameter.
struct Argument {
  const TVMFFIAny& any;
  int number;

  void expect(bool ok, const char* what) const {
    if (!ok) fail("TypeError", "argument %d must be %s", number + 1, what);
  }
  bool is_none() const { return any.type_index == kTVMFFINone; }

  [[gnu::noinline]] void read(Tensor& out) const {
    expect(any.type_index == kTVMFFITensor || any.type_index == kTVMFFIDLTensorPtr, "a tensor");
    const DLTensor& t =
        any.type_index == kTVMFFITensor ? *TVMFFITensorGetDLTensorPtr(any.v_obj) : *static_cast<DLTensor*>(any.v_ptr);
    expect(t.strides || !t.ndim, "a tensor with strides");
    out = Tensor::of(t);
    // As in a tensor subclass that wraps others, or after FSDP has freed the storage.
    if (!t.data && out.numel()) fail("ValueError", "argument %d is a tensor with no memory of its own", number + 1);
  }
  void read(OptionalTensor& out) const {
    if (!is_none()) read(static_cast<Tensor&>(out));
  }
  void read(i64& out) const {
    expect(any.type_index == kTVMFFIInt, "an int");
    out = any.v_int64;
  }
  void read(OptionalInt& out) const {
    if ((out.given = !is_none())) read(out.value);
  }
  void read(double& out) const {
    expect(any.type_index == kTVMFFIFloat || any.type_index == kTVMFFIInt, "a number");
    out = any.type_index == kTVMFFIFloat ? any.v_float64 : double(any.v_int64);
  }
  void read(bool& out) const {
    expect((any.type_index == kTVMFFIBool || any.type_index == kTVMFFIInt) && any.v_uint64 <= 1, "a bool");
    out = any.v_int64;
  }
  void read(Pdl& out) const {
    if (!is_none()) read(out.wanted);
  }

  template <class T>
  T as() const {
    T value{};
    read(value);
    return value;
  }
};

template <class T>
struct Plain {
  using Type = T;
};
template <class T>
struct Plain<const T&> : Plain<T> {};

template <int... kNumbers, class... Params>
void unpack(void (*function)(Params...), const TVMFFIAny* args) {
  if constexpr (sizeof...(kNumbers) < sizeof...(Params)) {
    unpack<kNumbers..., sizeof...(kNumbers)>(function, args);
  } else {
    function(Argument{args[kNumbers], kNumbers}.template as<typename Plain<Params>::Type>()...);
  }
}

template <class... Params>
int call(void (*function)(Params...), const TVMFFIAny* args, int count) {
  try {
    if (count != sizeof...(Params)) fail("TypeError", "expected %d arguments, got %d", int(sizeof...(Params)), count);
    unpack(function, args);
    return 0;
  } catch (const Raised& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind, error.message);
    return -1;
  }
}

}  // namespace detail
}  // namespace jk

#define JK_EXPORT(name, ...)                                                                                    \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) { \
    return ::jk::detail::call(&__VA_ARGS__, args, count);                                                       \
  }
