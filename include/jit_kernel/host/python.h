// Picks an op's launcher from the arguments and calls it, as a built-in Python function. It borrows the
// tensors, where tvm-ffi's own binding allocates twice for each. jit_kernel/launchers.py is the other half.
#pragma once

#include <jit_kernel/host/cpython.h>
#include <tvm/ffi/extra/c_env_api.h>

namespace jk::python {

// Set by bind().
inline Object tensor_type;
inline const DLPackExchangeAPI* exchange;
inline long type_offset;  // in an object's header

inline Object type_of(Object value) { return *reinterpret_cast<Object*>(static_cast<char*>(value) + type_offset); }

class Arguments {
 public:
  // False for a value of an unusual type. Bit i of `deciding` says that argument i counts toward the key.
  bool read(const Object* values, long count, u64 deciding) {
    if ((count_ = count) > kMaxCount) return false;
    for (int i = 0; i < count; ++i) {
      if (!convert(values[i], args_[i], tensors_[i])) return false;
      const DLTensor& tensor = tensors_[i];
      const bool is_tensor = args_[i].type_index == kTVMFFIDLTensorPtr;
      if (is_tensor && gpu_ < 0 && tensor.device.device_type == kDLCUDA) gpu_ = tensor.device.device_id;
      if (!(deciding >> i & 1)) continue;
      mix(is_tensor ? tensor.dtype.code << 16 | tensor.dtype.bits << 8 : args_[i].type_index);
      mix(!is_tensor ? args_[i].v_int64 : tensor.ndim ? tensor.shape[tensor.ndim - 1] : 0);
    }
    mix(gpu_);
    return true;
  }

  // A hash will do: a launcher refuses the arguments of a variant that it cannot compute.
  Object key() const { return from_integer(key_); }

  // On torch's current stream. False if the function raised.
  bool pass_to(TVMFFIObjectHandle function) {
    void *stream = nullptr, *before = nullptr;
    if (gpu_ >= 0 && exchange->current_work_stream(kDLCUDA, gpu_, &stream)) return false;
    TVMFFIAny result{};
    const bool done = (gpu_ < 0 || TVMFFIEnvSetStream(kDLCUDA, gpu_, stream, &before) == 0) &&
                      TVMFFIFunctionCall(function, args_, count_, &result) == 0;
    if (before != stream) TVMFFIEnvSetStream(kDLCUDA, gpu_, before, nullptr);
    if (!done) {
      TVMFFIObjectHandle error;
      TVMFFIErrorMoveFromRaised(&error);
      TVMFFIObjectDecRef(error);
    }
    return done;
  }

 private:
  static constexpr int kMaxCount = 32;

  static bool convert(Object value, TVMFFIAny& any, DLTensor& tensor) {
    const Object type = type_of(value);
    const bool is_int = type == &int_type, is_float = type == &float_type;
    const bool is_known = is_int || is_float || type == tensor_type;  // with no search through its bases
    any = {};
    if (value == &none) return true;
    if (value == &yes || value == &no) {
      any.type_index = kTVMFFIBool, any.v_int64 = value == &yes;
      return true;
    }
    if (is_known ? type == tensor_type : is_subtype(type, tensor_type)) {
      any.type_index = kTVMFFIDLTensorPtr, any.v_ptr = &tensor;
      return exchange->dltensor_from_py_object_no_sync(value, &tensor) == 0;
    }
    if (is_known ? is_float : is_subtype(type, &float_type)) {
      any.type_index = kTVMFFIFloat, any.v_float64 = as_number(value);
      return true;
    }
    if (!is_int && !is_integer(value)) return false;
    any.type_index = kTVMFFIInt, any.v_int64 = as_integer(value);
    return any.v_int64 != -1 || !failed();
  }

  void mix(u64 fact) {
    key_ = (key_ ^ fact) * 0x9e3779b97f4a7c15;
    key_ ^= key_ >> 32;
  }

  TVMFFIAny args_[kMaxCount];
  DLTensor tensors_[kMaxCount];
  long count_;
  int gpu_ = -1;
  u64 key_ = 1;
};

// The items of the tuple `state`, which Launchers makes.
enum Item { kDeciding, kAddresses, kKept, kLead, kOtherwise, kDispatchModes, kIsGradEnabled, kRequiresGrad };

inline Object key_of(Object state, const Object* values, long count) {
  Arguments arguments;
  if (arguments.read(values, count, as_integer(tuple_item(state, kDeciding)))) return arguments.key();
  forget_error();
  return share(&none);
}

inline bool try_launcher(Object state, const Object* values, long count) {
  Arguments arguments;
  if (arguments.read(values, count, as_integer(tuple_item(state, kDeciding)))) {
    const Object key = arguments.key();
    const Object address = key ? dict_item(tuple_item(state, kAddresses), key) : nullptr;
    release(key);
    if (address && arguments.pass_to(reinterpret_cast<void*>(as_integer(address)))) return true;
  }
  forget_error();
  return false;
}

inline Object run(Object state, const Object* values, long count) {
  return from_bool(try_launcher(state, values, count));
}

// Releases `answer`. An error counts as true, and stays set.
inline bool holds(Object answer) {
  const bool result = !answer || truth(answer);
  release(answer);
  return result;
}

// Whether no tracer or subclass wants to see the call, and no gradient would be lost.
inline bool is_plain(Object state, const Object* values, long count) {
  const long lead = as_integer(tuple_item(state, kLead));
  if (lead >= count || type_of(values[lead]) != tensor_type) return false;
  if (holds(invoke(tuple_item(state, kDispatchModes)))) return false;
  if (!holds(invoke(tuple_item(state, kIsGradEnabled)))) return true;
  if (failed()) return false;
  for (long i = 0; i < count; ++i) {
    const bool is_tensor = is_subtype(type_of(values[i]), tensor_type);
    if (is_tensor && holds(attribute(values[i], tuple_item(state, kRequiresGrad)))) return false;
  }
  return true;
}

inline Object call(Object state, const Object* values, long count) {
  if (is_plain(state, values, count) && try_launcher(state, values, count)) return share(&none);
  const Object args = failed() ? nullptr : new_tuple(count);
  if (!args) return nullptr;
  for (long i = 0; i < count; ++i) give_to_tuple(args, i, share(values[i]));
  const Object result = invoke_with(tuple_item(state, kOtherwise), args);
  release(args);
  return result;
}

// The tuple (call, run, key_of), or None if torch cannot lend its tensors.
inline Object bind(Object state, Object tensor, Object exchange_capsule, long header_size) {
  static struct {  // PyMethodDef
    const char* name;
    decltype(&run) function;
    int flags = 0x80;  // METH_FASTCALL
    const char* doc = nullptr;
  } methods[] = {{"call", call}, {"run", run}, {"key_of", key_of}};
  const auto* api = static_cast<const DLPackExchangeAPI*>(open_capsule(exchange_capsule, "dlpack_exchange_api"));
  if (!api || api->header.version.major != DLPACK_MAJOR_VERSION || !api->dltensor_from_py_object_no_sync) {
    forget_error();
    return share(&none);
  }
  exchange = api, tensor_type = tensor, type_offset = header_size - sizeof(Object);
  const auto bound = [&](int index) { return make_function(&methods[index], state, nullptr); };
  return build("NNN", bound(0), bound(1), bound(2));
}

}  // namespace jk::python

// The address of bind(), for ctypes.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_jit_kernel_binder(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = reinterpret_cast<int64_t>(&jk::python::bind);
  return 0;
}
