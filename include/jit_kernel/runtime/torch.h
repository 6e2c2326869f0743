// What torch's dispatcher would do for a call, done in a few loads. The offsets, masks and functions come
// from jit_kernel/torch_bridge/torch_internals.py, which finds and verifies them in the running torch.
#pragma once

#include <dlfcn.h>
#include <jit_kernel/host/tensor.h>
#include <jit_kernel/runtime/cpython.h>

namespace jk::runtime {

// From a tensor's first byte to one past its last; 0 if it is empty.
inline i64 byte_span(const Tensor& tensor) {
  i64 elements = 1;
  for (int d = 0; d < tensor.ndim; ++d) {
    if (tensor.shape[d] == 0) return 0;
    elements += (tensor.shape[d] - 1) * tensor.strides[d];
  }
  return elements * tensor.itemsize();
}

class Torch {
 public:
  explicit Torch(Settings settings)
      : tensor_type_(settings.kept("tensor_type")),
        exchange_(
            static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(settings.kept("exchange"), "dlpack_exchange_api"))) {
    if (!exchange_ || exchange_->header.version.major != DLPACK_MAJOR_VERSION ||
        !exchange_->dltensor_from_py_object_no_sync) {
      fail("RuntimeError", "this torch does not offer version %d of DLPack's exchange API", DLPACK_MAJOR_VERSION);
    }
    if (settings.object("internals") != Py_None) internals_ = new Internals(Settings{settings.object("internals")});
  }

  bool is_tensor(PyObject* value) const {
    return Py_TYPE(value) == tensor_type_ || PyType_IsSubtype(Py_TYPE(value), tensor_type_);
  }

  // Whether no tracer, dispatch mode or transform is on in this thread.
  bool is_plain_thread() const {
    if (!internals_) return false;
    static thread_local const u64* keys;  // included, then excluded
    if (!keys) keys = static_cast<const u64*>(dlsym(internals_->c10, internals_->thread_keys_symbol));
    return (keys[0] & ~keys[1] & ~internals_->plain_thread_keys) == 0;
  }

  // Whether the tensor's memory holds its values, and neither autograd nor a subclass needs to see the call.
  // If so, `view` is filled. Below the dispatcher, __torch_function__ has had its turn.
  bool read_plain(PyObject* value, Tensor& view, bool below_dispatcher = false) const {
    if (!internals_) return false;
    const Internals& torch = *internals_;
    if (!below_dispatcher && Py_TYPE(value) != tensor_type_ && has_torch_function(value)) return false;
    void* impl = impl_of(value);
    if (keys_of(impl) & ~torch.plain_tensor_keys) return false;
    if (torch.requires_grad(impl) && torch.is_grad_enabled()) return false;
    if (!try_read(value, view)) return PyErr_Clear(), false;
    // FSDP frees a storage under its views, and a view's offset then hides the null pointer.
    int64_t bytes, offset;
    const i64 span = byte_span(view);
    if (torch.storage_size(&impl, &bytes) || torch.storage_offset(&impl, &offset)) return false;
    return span == 0 || offset * view.itemsize() + span <= bytes;
  }

  bool is_forward_ad_off() const {
    return internals_ && PyLong_AsLongLong(PyDict_GetItem(internals_->forward_ad, internals_->level_name)) < 0;
  }

  // For a tensor that Python has checked.
  void read(PyObject* value, Tensor& view) const {
    if (!try_read(value, view)) throw PythonError{};
  }

  // Only after read_plain. An inference tensor has no version counter.
  void bump_version(PyObject* value) const {
    void* impl = impl_of(value);
    if (!(keys_of(impl) & internals_->versioned_key)) return;
    try {
      internals_->bump_version(&impl);
    } catch (...) {  // a counter that is disabled after all, which autograd never consults
    }
  }

  void* current_stream(DLDevice device) const {
    void* stream = nullptr;
    if (device.device_type == kDLCUDA && exchange_->current_work_stream(kDLCUDA, device.device_id, &stream)) {
      throw PythonError{};
    }
    return stream;
  }

 private:
  // An at::Tensor is one pointer to its TensorImpl, so `void**` stands for a reference to one.
  struct Internals {
    Settings from;
    i64 impl_offset = from.integer("impl_offset"), keys_offset = from.integer("keys_offset");
    u64 plain_tensor_keys = PyLong_AsUnsignedLongLong(from.object("plain_tensor_keys"));
    u64 plain_thread_keys = PyLong_AsUnsignedLongLong(from.object("plain_thread_keys"));
    u64 versioned_key = PyLong_AsUnsignedLongLong(from.object("versioned_key"));
    void* c10 = from.address<void*>("c10");
    const char* thread_keys_symbol = PyBytes_AsString(from.kept("thread_keys_symbol"));
    bool (*requires_grad)(void*) = from.address<decltype(requires_grad)>("requires_grad");
    bool (*is_grad_enabled)() = from.address<decltype(is_grad_enabled)>("is_grad_enabled");
    int (*storage_size)(void**, int64_t*) = from.address<decltype(storage_size)>("storage_size");
    int (*storage_offset)(void**, int64_t*) = from.address<decltype(storage_offset)>("storage_offset");
    void (*bump_version)(void**) = from.address<decltype(bump_version)>("bump_version");
    PyObject *forward_ad = from.kept("forward_ad"), *level_name = from.kept("level_name");
    PyObject* no_torch_function = from.kept("no_torch_function");
    PyObject* torch_function_name = PyUnicode_InternFromString("__torch_function__");

    explicit Internals(Settings settings) : from(settings) {}
  };

  void* impl_of(PyObject* value) const {
    return *reinterpret_cast<void**>(reinterpret_cast<char*>(value) + internals_->impl_offset);
  }
  u64 keys_of(void* impl) const { return *reinterpret_cast<u64*>(static_cast<char*>(impl) + internals_->keys_offset); }

  bool has_torch_function(PyObject* value) const {
    PyObject* const function = PyObject_GetAttr(Py_TYPE(value), internals_->torch_function_name);
    if (!function) PyErr_Clear();
    Py_DecRef(function);
    return function != internals_->no_torch_function;
  }

  bool try_read(PyObject* value, Tensor& view) const {
    DLTensor tensor;
    if (exchange_->dltensor_from_py_object_no_sync(value, &tensor)) return false;
    view = Tensor::of(tensor);
    return true;
  }

  PyObject* const tensor_type_;
  const DLPackExchangeAPI* const exchange_;
  const Internals* internals_ = nullptr;  // without them, Python checks every call
};

inline const Torch* torch;  // set when Python binds the runtime

}  // namespace jk::runtime
