// Launches a user's entry point, with arguments packed by its C++ signature. Whatever is unusual or wrong is
// declined; jit_kernel/jit/arguments.py then converts it, or raises a detailed error.
#pragma once

#include <jit_kernel/host/entry.h>
#include <jit_kernel/runtime/torch.h>

#include <atomic>
#include <bit>
#include <cmath>
#include <vector>

namespace jk::runtime {

class UserKernel {
 public:
  explicit UserKernel(Settings settings)
      : entry_{PyBytes_AsString(settings.kept("symbol"))},
        target_{settings.address<driver::Handle>("library"), int(settings.integer("device")),
                int(settings.integer("arch")), nullptr},
        device_{DLDeviceType(settings.integer("device_type")), target_.device},
        launch_type_(settings.kept("launch_type")) {
    PyObject* const parameters = settings.object("parameters");
    for (long i = 0; i < PyTuple_Size(parameters); ++i) {
      const Settings from{PyTuple_GetItem(parameters, i)};
      parameters_.push_back({Kind(from.integer("kind")), int(from.integer("code")), int(from.integer("bits")),
                             from.integer("size"), from.integer("alignment")});
    }
  }

  // `args` are the launch's shape, then the kernel's arguments. Says whether it launched.
  bool try_launch(PyObject* const* args, long count) { return launch(args, count, false); }

  // The same for a call that Python has checked.
  PyObject* accept(PyObject* const* args, long count) {
    JK_REQUIRE(launch(args, count, true));
    return Py_NewRef(Py_None);
  }

 private:
  enum Kind { kValue, kConstPointer, kPointer };  // as in device/signature.cuh

  struct Parameter {
    Kind kind;
    int code, bits;  // DLPack's, of the value or the element; no bits for a struct or void
    i64 size, alignment;
  };

  static bool read_int(PyObject* object, i64& value, i64 low, i64 high) {
    int overflow = 0;
    if (Py_TYPE(object) != &PyLong_Type) return false;
    value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow && low <= value && value <= high;
  }

  static bool read_dims(PyObject* object, Dim3& dims, i64 low, Dim3 high) {
    if (Py_TYPE(object) != &PyTuple_Type) return read_int(object, dims.x, low, high.x);
    const long rank = PyTuple_Size(object);
    return rank >= 1 && rank <= 3 && read_int(PyTuple_GetItem(object, 0), dims.x, low, high.x) &&
           (rank < 2 || read_int(PyTuple_GetItem(object, 1), dims.y, low, high.y)) &&
           (rank < 3 || read_int(PyTuple_GetItem(object, 2), dims.z, low, high.z));
  }

  // From (grid, block) or a jk.Launch.
  bool read_shape(PyObject* object, LaunchShape& shape, Pdl& pdl) const {
    const auto item = [&](int index) { return PyTuple_GetItem(object, index); };
    const bool is_pair = Py_TYPE(object) == &PyTuple_Type && PyTuple_Size(object) == 2;
    if (!is_pair && Py_TYPE(object) != launch_type_) return false;
    if (!read_dims(item(0), shape.grid, 0, {0x7fffffff, 0xffff, 0xffff})) return false;
    if (!read_dims(item(1), shape.block, 1, {1024, 1024, 64}) || shape.block.count() > 1024) return false;
    if (is_pair) return true;
    pdl.wanted = item(4) == Py_True;
    const auto& [grid, block, shared, cluster] = shape;
    return read_int(item(2), shape.shared.count, 0, 0x7fffffff) && read_dims(item(3), shape.cluster, 1, {16, 16, 16}) &&
           (pdl.wanted || item(4) == Py_False) && !(grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z);
  }

  // Points `argument` at the value's bytes, which go into `word` unless they are a Python bytes object's.
  static bool read_value(const Parameter& parameter, PyObject* object, u64& word, void*& argument) {
    static_assert(std::endian::native == std::endian::little);
    i64 integer;
    if (Py_TYPE(object) == &PyBytes_Type) {
      argument = PyBytes_AsString(object);
      return PyBytes_Size(object) == parameter.size;
    }
    if (!parameter.bits) return false;
    if (parameter.code == kDLBool) return word = object == Py_True, word || object == Py_False;
    if (parameter.code == kDLInt || parameter.code == kDLUInt) {
      const bool is_signed = parameter.code == kDLInt;
      const i64 high = parameter.bits == 64 ? INT64_MAX : (i64(1) << (parameter.bits - is_signed)) - 1;
      return read_int(object, integer, is_signed ? -high - 1 : 0, high) && (word = integer, true);
    }
    if (parameter.code != kDLFloat || parameter.bits < 32) return false;
    const bool is_float = Py_TYPE(object) == &PyFloat_Type;
    if (!is_float && !read_int(object, integer, INT64_MIN, INT64_MAX)) return false;
    const double number = is_float ? PyFloat_AsDouble(object) : integer;
    word = parameter.bits == 64 ? std::bit_cast<u64>(number) : std::bit_cast<u32>(float(number));
    return parameter.bits == 64 || std::isinf(float(number)) == std::isinf(number);
  }

  bool suits(const Parameter& parameter, const Tensor& view) const {
    return view.device.device_type == device_.device_type && view.device.device_id == device_.device_id &&
           (!parameter.bits || view.has_dtype(parameter.code, parameter.bits)) &&
           (reinterpret_cast<u64>(view.data) & (parameter.alignment - 1)) == 0;
  }

  bool launch(PyObject* const* args, long count, bool checked) {
    constexpr long kMaxParameters = 256;
    LaunchShape shape;
    Pdl pdl{false};
    u64 words[kMaxParameters];
    void* arguments[kMaxParameters];
    if (count-- != long(parameters_.size()) + 1 || count > kMaxParameters || !read_shape(*args++, shape, pdl))
      return false;
    bool on_device = checked;  // with no tensor, Python must choose the device
    for (long i = 0; i < count; ++i) {
      const Parameter& parameter = parameters_[i];
      arguments[i] = &words[i];
      Tensor view;
      if (parameter.kind == kValue) {
        const bool takes_bytes = checked || !parameter.bits;
        if (!takes_bytes && Py_TYPE(args[i]) == &PyBytes_Type) return false;
        if (!read_value(parameter, args[i], words[i], arguments[i])) return false;
        continue;
      }
      if (args[i] != Py_None && checked) {
        torch->read(args[i], view);
      } else if (args[i] != Py_None) {
        if (!torch->is_tensor(args[i]) || !torch->read_plain(args[i], view) || !suits(parameter, view)) return false;
        on_device = true;
      }
      words[i] = reinterpret_cast<u64>(view.data);
    }
    if (!on_device) return false;
    Target target = target_;
    target.stream = torch->current_stream(device_);
    {
      const WithoutGil released;
      check_launch(jk::try_launch(entry_, target, shape, arguments, pdl), entry_, shape);
    }
    for (long i = 0; i < count && !checked; ++i) {
      if (parameters_[i].kind == kPointer && args[i] != Py_None) torch->bump_version(args[i]);
    }
    return true;
  }

  Entry entry_;
  const Target target_;
  const DLDevice device_;
  PyObject* const launch_type_;
  std::vector<Parameter> parameters_;
};

// `kernel[shape](*args, **variant)`: finds the variant by its keywords, and on which device it takes the arguments.
class UserVariants {
 public:
  explicit UserVariants(PyObject* launch_in_python) : launch_in_python_(Py_NewRef(launch_in_python)) {}

  PyObject* launch(PyObject* const* args, long count, PyObject* keywords) {
    const bool is_plain = torch->is_plain_thread() && torch->is_forward_ad_off();
    for (const Known* known = is_plain ? first_.load() : nullptr; known; known = known->next) {
      if (known->is(keywords, args + count) && known->kernel->try_launch(args, count)) return Py_NewRef(Py_None);
    }
    return call_python(launch_in_python_, args, count, keywords);
  }

  // add(kernel, names, values)
  PyObject* add(PyObject* const* args, long) {
    Known* const known =
        new Known{static_cast<UserKernel*>(PyLong_AsVoidPtr(args[0])), Py_NewRef(args[1]), Py_NewRef(args[2]), first_};
    while (!first_.compare_exchange_weak(known->next, known)) {
    }
    return Py_NewRef(Py_None);
  }

 private:
  struct Known {
    UserKernel* kernel;
    PyObject *names, *values;
    const Known* next;

    bool is(PyObject* keywords, PyObject* const* given) const {
      const long count = keywords ? PyTuple_Size(keywords) : 0;
      bool same = count == PyTuple_Size(names);
      for (long i = 0; same && i < count; ++i) {
        same = equal(given[i], PyTuple_GetItem(values, i)) &&
               equal(PyTuple_GetItem(keywords, i), PyTuple_GetItem(names, i));
      }
      return same;
    }
  };

  static bool equal(PyObject* a, PyObject* b) {
    constexpr int Py_EQ = 2;
    const int answer = a == b ? 1 : Py_TYPE(a) == Py_TYPE(b) ? PyObject_RichCompareBool(a, b, Py_EQ) : 0;
    if (answer < 0) throw PythonError{};
    return answer;
  }

  PyObject* const launch_in_python_;
  std::atomic<const Known*> first_ = nullptr;
};

}  // namespace jk::runtime
