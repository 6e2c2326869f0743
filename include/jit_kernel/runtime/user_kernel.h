// Launches a user's entry point.
#pragma once

#include <jit_kernel/runtime/emulation.h>
#include <jit_kernel/runtime/packing.h>

namespace jk::runtime {

class UserKernel {
 public:
  explicit UserKernel(Settings settings)
      : entry_{PyBytes_AsString(settings.kept("symbol"))},
        target_{settings.address<driver::Handle>("library"), int(settings.integer("device")),
                int(settings.integer("arch")), nullptr},
        device_(target_.is_emulated() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, target_.device}),
        emulate_(settings.kept("emulate")),
        launch_type_(settings.kept("launch_type")),
        types_{settings},
        parameters_(Parameter::list(settings.object("parameters"))),
        given_(settings.integer("given")),
        bytes_(settings.integer("bytes")),
        defaults_(PyBytes_AsString(settings.kept("defaults"))),
        syncs_grid_(settings.integer("syncs_grid")) {}

  // `args` are the launch's shape, then the kernel's arguments. Says whether it launched.
  bool try_launch(PyObject* const* args, long count) {
    constexpr long kMaxParameters = 256, kMaxBytes = 8192;
    Shape shape;
    if (count-- != given_ + 1 || long(parameters_.size()) > kMaxParameters || bytes_ > kMaxBytes) return false;
    if (!read_shape(*args++, shape) || !is_present(target_.device)) return false;
    if (syncs_grid_ && !shape.is_cooperative) return false;
    alignas(16) char packed[kMaxBytes];
    void* arguments[kMaxParameters];
    __builtin_memcpy(packed, defaults_, bytes_);
    Packer packer(types_, device_);
    for (long i = 0; i < long(parameters_.size()); ++i) {
      char* const to = packed + parameters_[i].offset;
      if (arguments[i] = to; i < count && !packer.pack(parameters_[i], args[i], to)) return false;
    }
    if (!packer.has_tensor()) return false;  // Python must choose the device
    packer.bump_versions();                  // now, since a dict may lose its tensors once other threads run
    launch(shape, arguments, {emulate_, args, count});
    return true;
  }

  // accept(shape, *bytes, what an emulator needs): for a call that Python has checked and packed.
  PyObject* accept(PyObject* const* args, long count) {
    Shape shape;
    JK_REQUIRE(count == long(parameters_.size()) + 2 && read_shape(args[0], shape));
    std::vector<void*> arguments;
    for (long i = 1; i < count - 1; ++i) arguments.push_back(PyBytes_AsString(args[i]));
    launch(shape, arguments.data(), {emulate_, args + count - 1, 1});
    return Py_NewRef(Py_None);
  }

  // occupancy(threads, shared_bytes): how many blocks one SM holds.
  PyObject* occupancy(PyObject* const* args, long) {
    const LaunchShape shape{1, PyLong_AsLongLong(args[0]), SharedBytes(PyLong_AsLongLong(args[1]))};
    return Py_BuildValue("i", blocks_per_sm(entry_, target_, shape));
  }

  // Whether each argument has this dtype, or else this Python type.
  bool has_types(PyObject* const* args, long count, PyObject* types) const {
    bool same = count == PyTuple_Size(types);
    for (long i = 0; same && i < count; ++i) {
      PyObject* const object = Py_TYPE(args[i]) == types_.strided ? attribute(args[i], types_.tensor) : args[i];
      same =
          PyTuple_GetItem(types, i) == (torch->is_tensor(object) ? attribute(object, types_.dtype) : Py_TYPE(object));
    }
    return same;
  }

 private:
  struct Shape : LaunchShape {
    Pdl pdl{false};
    bool is_cooperative = false;
  };

  static bool read_dims(PyObject* object, Dim3& dims, i64 low, Dim3 high) {
    if (Py_TYPE(object) != &PyTuple_Type) return read_int(object, dims.x, low, high.x);
    const long rank = PyTuple_Size(object);
    return rank >= 1 && rank <= 3 && read_int(PyTuple_GetItem(object, 0), dims.x, low, high.x) &&
           (rank < 2 || read_int(PyTuple_GetItem(object, 1), dims.y, low, high.y)) &&
           (rank < 3 || read_int(PyTuple_GetItem(object, 2), dims.z, low, high.z));
  }

  // From (grid, block), (grid, block, shared_bytes) or a jk.Launch.
  bool read_shape(PyObject* object, Shape& shape) const {
    const auto item = [&](int index) { return PyTuple_GetItem(object, index); };
    const long items = Py_TYPE(object) == &PyTuple_Type ? PyTuple_Size(object) : 0;
    if (items != 2 && items != 3 && Py_TYPE(object) != launch_type_) return false;
    if (!read_dims(item(0), shape.grid, 0, {0x7fffffff, 0xffff, 0xffff})) return false;
    if (!read_dims(item(1), shape.block, 1, {1024, 1024, 64}) || shape.block.count() > 1024) return false;
    if (items != 2 && !read_int(item(2), shape.shared.count, 0, 0x7fffffff)) return false;
    if (items) return true;
    shape.pdl.wanted = item(4) == Py_True;
    shape.is_cooperative = item(5) == Py_True;
    const Dim3 &grid = shape.grid, &cluster = shape.cluster;
    return read_dims(item(3), shape.cluster, 1, {16, 16, 16}) && (shape.pdl.wanted || item(4) == Py_False) &&
           (shape.is_cooperative || item(5) == Py_False) &&
           !(grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z);
  }

  void launch(const Shape& shape, void** arguments, EmulatedCall emulated) {
    Target target = target_;
    target.stream = target.is_emulated() ? static_cast<EmulatedStream*>(&emulated) : torch->current_stream(device_);
    const WithoutGil released;
    const driver::Status status = jk::try_launch(entry_, target, shape, arguments, shape.pdl, shape.is_cooperative);
    if (status == driver::kCooperativeLaunchTooLarge) {
      const int blocks = blocks_per_sm(entry_, target, shape), sms = sm_count(target);
      fail("ValueError", "a cooperative launch of this kernel takes at most %d blocks (%d on each of %d SMs), got %lld",
           blocks * sms, blocks, sms, shape.grid.count());
    }
    check_launch(status, entry_, shape);
  }

  Entry entry_;
  const Target target_;
  const DLDevice device_;
  PyObject *const emulate_, *const launch_type_;
  const ArgumentTypes types_;
  const std::vector<Parameter> parameters_;
  const long given_;  // how many arguments a call has; the other parameters take their defaults
  const long bytes_;
  const char* const defaults_;
  const bool syncs_grid_;
};

// `kernel[shape](*args, **variant)`. Python owns all its state, in one tuple, so a kernel that is dropped is freed:
// (launch_in_python, ((UserKernel's address, keywords, their values, the arguments' types or None), ...)).
class UserVariants {
 public:
  static PyObject* bind(PyObject* state) {
    static PyMethodDef definition{"jit_kernel_launch", launch};
    return PyCFunction_NewEx(&definition, state, nullptr);
  }

 private:
  static PyObject* launch(PyObject* state, PyObject* const* args, long count, PyObject* keywords) {
    return raising_in_python([&] {
      PyObject* const variants = PyTuple_GetItem(state, 1);
      const bool is_plain = torch->is_plain_thread() && torch->is_forward_ad_off();
      for (long i = 0, known = is_plain ? PyTuple_Size(variants) : 0; i < known; ++i) {
        const auto part = [variant = PyTuple_GetItem(variants, i)](int at) { return PyTuple_GetItem(variant, at); };
        if (!has_keywords(keywords, args + count, part(1), part(2))) continue;
        UserKernel& kernel = *static_cast<UserKernel*>(PyLong_AsVoidPtr(part(0)));
        if (part(3) != Py_None && !kernel.has_types(args + 1, count - 1, part(3))) continue;
        if (kernel.try_launch(args, count)) return Py_NewRef(Py_None);
      }
      return call_python(PyTuple_GetItem(state, 0), args, count, keywords);
    });
  }

  static bool has_keywords(PyObject* keywords, PyObject* const* given, PyObject* names, PyObject* values) {
    const long count = keywords ? PyTuple_Size(keywords) : 0;
    bool same = count == PyTuple_Size(names);
    for (long i = 0; same && i < count; ++i) {
      same =
          equal(given[i], PyTuple_GetItem(values, i)) && equal(PyTuple_GetItem(keywords, i), PyTuple_GetItem(names, i));
    }
    return same;
  }

  static bool equal(PyObject* a, PyObject* b) {
    constexpr int Py_EQ = 2;
    const int answer = a == b ? 1 : Py_TYPE(a) == Py_TYPE(b) ? PyObject_RichCompareBool(a, b, Py_EQ) : 0;
    if (answer < 0) throw PythonError{};
    return answer;
  }
};

}  // namespace jk::runtime
