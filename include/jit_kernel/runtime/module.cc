// The functions for jit_kernel/torch_bridge/native.py. They are built as one unit with every op's launch.cc.
// What these functions make is never freed: a captured graph or another thread may still use it.
#include <jit_kernel/runtime/op.h>
#include <jit_kernel/runtime/user_kernel.h>
#include <tvm/ffi/c_api.h>

namespace jk::runtime {

struct Module {
  PyObject* configure(PyObject* const* args, long) {
    const Settings settings{args[0]};
    type_offset = settings.integer("type_offset");
    torch = new Torch(settings);
    return Py_NewRef(Py_None);
  }

  // load_cubin(bytes, device) gives the library's handle.
  PyObject* load_cubin(PyObject* const* args, long) {
    const char* const cubin = PyBytes_AsString(Py_NewRef(args[0]));
    const int device = PyLong_AsLongLong(args[1]);
    driver::Handle library;
    {
      const WithoutGil released;
      const driver::DeviceScope scope(device);
      load_on_current_device(library = load_library(cubin));
    }
    return PyLong_FromVoidPtr(library);
  }

  PyObject* set_emulated_device(PyObject* const* args, long) {
    emulated_device = PyLong_AsLongLong(args[0]);
    return Py_NewRef(Py_None);
  }

  PyObject* new_launcher(PyObject* const* args, long) {
    const Settings settings{args[0]};
    for (const Launcher::Kind* kind = Launcher::Kind::first; kind; kind = kind->next) {
      if (__builtin_strcmp(kind->name, settings.text("name"))) continue;
      JK_REQUIRE(kind->fields == settings.integer("fields"));
      return PyLong_FromVoidPtr(kind->make(settings));
    }
    fail("RuntimeError", "there is no JK_LAUNCHER(%s)", settings.text("name"));
  }

  PyObject* new_op(PyObject* const* args, long) {
    Op* const op = new Op(Settings{args[0]});
    return Py_BuildValue("NNNN", as_function<&Op::call>(op), as_function<&Op::launch_if_known>(op),
                         as_function<&Op::run>(op), as_function<&Op::accept>(op));
  }

  PyObject* new_user_kernel(PyObject* const* args, long) {
    UserKernel* const kernel = new UserKernel(Settings{args[0]});
    return Py_BuildValue("NNN", PyLong_FromVoidPtr(kernel), as_function<&UserKernel::accept>(kernel),
                         as_function<&UserKernel::occupancy>(kernel));
  }

  PyObject* bind_user_variants(PyObject* const* args, long) { return UserVariants::bind(args[0]); }

  // address_of(library, device, symbol) of a variable.
  PyObject* address_of(PyObject* const* args, long) {
    const driver::Handle library = PyLong_AsVoidPtr(args[0]);
    const char* const symbol = PyBytes_AsString(args[2]);
    const driver::DeviceScope scope(PyLong_AsLongLong(args[1]));
    void* address;
    if (driver::get_managed.unchecked(&address, nullptr, library, symbol)) {
      driver::get_global(&address, nullptr, library, symbol);
    }
    return PyLong_FromVoidPtr(address);
  }

  // tensor_map(tensor, box, swizzle) gives its bytes.
  PyObject* tensor_map(PyObject* const* args, long) {
    Tensor view;
    char map[kTensorMapBytes];
    torch->read(args[0], view);
    if (const driver::Status status = encode_tensor_map(view, args[1], args[2], map)) {
      fail("ValueError", "the driver refuses this tensor map with %s (%d)", driver::error_name(status), status);
    }
    return PyBytes_FromStringAndSize(map, sizeof map);
  }

  // is_plain(*args): whether they are all plain tensors or simple scalars, and nothing traces this thread.
  PyObject* is_plain(PyObject* const* args, long count) {
    bool plain = torch->is_plain_thread() && torch->is_forward_ad_off();
    for (long i = 0; plain && i < count; ++i) {
      Value value;
      plain =
          Call::read_scalar(args[i], value) || (torch->is_tensor(args[i]) && torch->read_plain(args[i], value.tensor));
    }
    return PyBool_FromLong(plain);
  }
};

PyObject* functions() {
  static Module module;
#define JK_FUNCTION(name) #name, as_function<&Module::name>(&module)
  return Py_BuildValue("{sNsNsNsNsNsNsNsNsNsN}", JK_FUNCTION(configure), JK_FUNCTION(load_cubin),
                       JK_FUNCTION(new_launcher), JK_FUNCTION(new_op), JK_FUNCTION(new_user_kernel),
                       JK_FUNCTION(bind_user_variants), JK_FUNCTION(address_of), JK_FUNCTION(tensor_map),
                       JK_FUNCTION(is_plain), JK_FUNCTION(set_emulated_device));
#undef JK_FUNCTION
}

}  // namespace jk::runtime

// The only function that we would need from a libstdc++ newer than manylinux_2_28's.
#ifdef __GLIBCXX__
namespace std {
[[noreturn]] void __throw_bad_array_new_length();
void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std
#endif

// The address of functions(), which Python calls through ctypes.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_functions(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = reinterpret_cast<int64_t>(&jk::runtime::functions);
  return 0;
}
