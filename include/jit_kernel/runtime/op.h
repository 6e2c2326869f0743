// The eager call of a built-in op. Its rules are in Python alone. A call that passed them is remembered by every
// fact that they can depend on, and a later call with the same facts goes straight to the same launcher.
#pragma once

#include <jit_kernel/runtime/launcher.h>
#include <jit_kernel/runtime/torch.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace jk::runtime {

constexpr int kMaxArguments = 32;

// Values of scalars; dtypes, devices, shapes and strides of tensors; and how far apart two tensors start if one
// is written and their address ranges meet.
class Facts {
 public:
  Facts(const Value* values, long count, u64 written) {
    const char* ends[kMaxArguments];
    u64 occupied = 0;
    for (long i = 0; i < count; ++i) {
      const Tensor& tensor = values[i].tensor;
      add(values[i].kind | u64(tensor.ndim) << 8 | u64(std::bit_cast<u32>(tensor.dtype)) << 32);
      add(tensor ? std::bit_cast<u64>(tensor.device) : values[i].integer);
      for (int d = 0; d < tensor.ndim; ++d) add(tensor.shape[d]), add(tensor.strides[d]);
      ends[i] = tensor ? tensor.data + byte_span(tensor) : nullptr;
      occupied |= u64(ends[i] != tensor.data) << i;
    }
    for (u64 outputs = written & occupied; outputs; outputs &= outputs - 1) {
      const int i = std::countr_zero(outputs);
      for (u64 others = occupied ^ u64(1) << i; others; others &= others - 1) {
        const int j = std::countr_zero(others);
        const char *a = values[i].tensor.data, *b = values[j].tensor.data;
        if (a < ends[j] && b < ends[i]) add(i << 8 | j), add(b - a);
      }
    }
  }

  bool fits() const { return size_ <= kMaxWords; }
  u64 hash() const { return hash_; }
  const u64* begin() const { return words_; }
  const u64* end() const { return words_ + size_; }

 private:
  static constexpr int kMaxWords = 512;

  void add(u64 word) {
    words_[size_++ % kMaxWords] = word;
    hash_ = std::rotl(hash_, 7) + word;
  }

  u64 words_[kMaxWords];
  unsigned size_ = 0;
  u64 hash_ = 0;
};

// A call's arguments, borrowed from Python.
struct Call {
  union {
    Value values[kMaxArguments];  // left uninitialised, since most calls have few
  };

  Call() {}

  // Reads None, a bool, an int or a float.
  static bool read_scalar(PyObject* object, Value& value) {
    int overflow = 0;
    if (object == Py_True || object == Py_False) {
      value.kind = Value::kBool, value.integer = object == Py_True;
    } else if (Py_TYPE(object) == &PyFloat_Type) {
      value.kind = Value::kFloat, value.number = PyFloat_AsDouble(object);
    } else if (Py_TYPE(object) == &PyLong_Type) {
      value.kind = Value::kInt, value.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    } else {
      return object == Py_None;
    }
    return !overflow;
  }

  // Reads a NumPy float64 or integer, an IntEnum or the like. Python converts other scalars.
  static bool read_number(PyObject* object, Value& value) {
    if (PyType_IsSubtype(Py_TYPE(object), &PyFloat_Type)) {
      value.kind = Value::kFloat, value.number = PyFloat_AsDouble(object);
    } else {
      value.kind = Value::kInt, value.integer = PyLong_AsLongLong(object);
    }
    return !PyErr_Occurred() || (PyErr_Clear(), false);
  }

  // `read_tensor(object, view)` says whether it could.
  template <class ReadTensor>
  bool read(PyObject* const* args, long count, ReadTensor read_tensor) {
    for (long i = 0; i < count; ++i) {
      values[i] = {};
      if (read_scalar(args[i], values[i])) continue;
      values[i].kind = Value::kTensor;
      if (!(torch->is_tensor(args[i]) ? read_tensor(args[i], values[i].tensor) : read_number(args[i], values[i])))
        return false;
    }
    return true;
  }
};

class Op {
 public:
  explicit Op(Settings settings)
      : count_(settings.integer("count")),
        written_(settings.integer("written")),
        call_in_python_(settings.kept("call")),
        run_in_python_(settings.kept("run")) {
    PyObject *const places = settings.object("places"), *const fixed = settings.object("fixed");
    JK_REQUIRE(count_ <= kMaxArguments && PyTuple_Size(places) <= kMaxArguments);
    for (long i = 0; i < PyTuple_Size(places); ++i) {
      Field& field = fields_.emplace_back(Field{PyLong_AsLongLong(PyTuple_GetItem(places, i)), {}});
      JK_REQUIRE(Call::read_scalar(PyTuple_GetItem(fixed, i), field.fixed));
    }
  }

  // The op as users call it.
  PyObject* call(PyObject* const* args, long count) {
    if (torch->is_plain_thread() && launch_known(args, count, false)) return Py_NewRef(Py_None);
    return call_python(call_in_python_, args, count);
  }

  // The op as torch's dispatcher calls it.
  PyObject* run(PyObject* const* args, long count) {
    return launch_known(args, count, true) ? Py_NewRef(Py_None) : call_python(run_in_python_, args, count);
  }

  // accept(launcher, remember, *args): launches a call that Python has checked.
  PyObject* accept(PyObject* const* args, long count) {
    Launcher* const launcher = static_cast<Launcher*>(PyLong_AsVoidPtr(args[0]));
    Call call;
    const auto read_tensor = [](PyObject* object, Tensor& view) { return torch->read(object, view), true; };
    JK_REQUIRE(count == count_ + 2 && call.read(args + 2, count_, read_tensor));
    const Facts facts(call.values, count_, written_);
    if (args[1] == Py_True && facts.fits() && !find(facts)) {
      const std::lock_guard lock(mutex_);
      if (known_.size() >= kMaxKnown) known_.clear();
      known_.emplace(facts.hash(), Known{{facts.begin(), facts.end()}, launcher});
    }
    launch(*launcher, call);
    return Py_NewRef(Py_None);
  }

 private:
  static constexpr size_t kMaxKnown = 1 << 15;  // a server's token counts fit, in some 10 MB

  struct Known {
    std::vector<u64> facts;
    Launcher* launcher;
  };

  // A launcher's parameter: the argument at `place`, or `fixed` if that is negative.
  struct Field {
    i64 place;
    Value fixed;
  };

  Launcher* find(const Facts& facts) {
    const std::lock_guard lock(mutex_);  // for Python without a GIL
    for (auto [at, end] = known_.equal_range(facts.hash()); at != end; ++at) {
      const Known& known = at->second;
      if (std::equal(facts.begin(), facts.end(), known.facts.begin(), known.facts.end())) return known.launcher;
    }
    return nullptr;
  }

  bool launch_known(PyObject* const* args, long count, bool below_dispatcher) {
    Call call;
    const auto read_tensor = [&](PyObject* object, Tensor& view) {
      return torch->read_plain(object, view, below_dispatcher);
    };
    if (count != count_ || !torch->is_forward_ad_off() || !call.read(args, count, read_tensor)) return false;
    const Facts facts(call.values, count, written_);
    Launcher* const launcher = facts.fits() ? find(facts) : nullptr;
    if (!launcher) return false;
    launch(*launcher, call);
    for (u64 outputs = written_; outputs; outputs &= outputs - 1) {
      if (PyObject* const output = args[std::countr_zero(outputs)]; output != Py_None) torch->bump_version(output);
    }
    return true;
  }

  // On the stream of the first written tensor's device.
  void launch(Launcher& launcher, const Call& call) const {
    const Value* values[kMaxArguments];
    for (size_t i = 0; i < fields_.size(); ++i) {
      values[i] = fields_[i].place < 0 ? &fields_[i].fixed : &call.values[fields_[i].place];
    }
    void* const stream = torch->current_stream(call.values[std::countr_zero(written_)].tensor.device);
    const WithoutGil released;
    launcher.call(stream, values);
  }

  const long count_;
  const u64 written_;  // a bit for each argument
  PyObject *const call_in_python_, *const run_in_python_;
  std::vector<Field> fields_;
  std::mutex mutex_;
  std::unordered_multimap<u64, Known> known_;
};

}  // namespace jk::runtime
