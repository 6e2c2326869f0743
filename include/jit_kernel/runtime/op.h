// The eager call of a built-in op. Its rules are in Python alone. A call that passed them is remembered by every
// fact that they can depend on, and a later call with the same facts goes straight to the same launcher.
#pragma once

#include <jit_kernel/runtime/emulation.h>
#include <jit_kernel/runtime/known_calls.h>

namespace jk::runtime {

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
        run_in_python_(settings.kept("run")),
        emulate_(settings.kept("emulate")),
        known_(settings.integer("fewest_tokens"), settings.integer("most_tokens")) {
    PyObject *const places = settings.object("places"), *const fixed = settings.object("fixed");
    JK_REQUIRE(count_ <= kMaxArguments && PyTuple_Size(places) <= kMaxArguments);
    for (long i = 0; i < count_; ++i)
      stand_ins_[i] = PyLong_AsLongLong(PyTuple_GetItem(settings.object("stand_ins"), i));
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

  // Launches a call only if it is plain and known, and says whether it was.
  PyObject* launch_if_known(PyObject* const* args, long count) {
    return PyBool_FromLong(torch->is_plain_thread() && launch_known(args, count, false));
  }

  // The op as torch's dispatcher calls it.
  PyObject* run(PyObject* const* args, long count) {
    return launch_known(args, count, true) ? Py_NewRef(Py_None) : call_python(run_in_python_, args, count);
  }

  // accept(launcher, token_dims, *args): launches a call that Python has checked, and remembers it unless token_dims is
  // None.
  PyObject* accept(PyObject* const* args, long count) {
    Launcher* const launcher = static_cast<Launcher*>(PyLong_AsVoidPtr(args[0]));
    Call call;
    const auto read_tensor = [](PyObject* object, Tensor& view) { return torch->read(object, view), true; };
    JK_REQUIRE(count == count_ + 2 && call.read(args + 2, count_, read_tensor));
    if (args[1] != Py_None) {
      std::vector<int> token_places;
      KnownCalls::OuterStrides outer_strides;
      for (long i = 0; i < PyTuple_Size(args[1]); ++i) {
        const auto dim = [&](int which) {
          return PyLong_AsLongLong(PyTuple_GetItem(PyTuple_GetItem(args[1], i), which));
        };
        if (dim(0) >= 0) token_places.push_back(Facts::place_of_size(call.values, i, dim(0)));
        if (dim(1) >= 0)
          outer_strides.emplace_back(Facts::place_of_size(call.values, i, dim(1)) + 1, token_places.back() + 1);
      }
      known_.add(Facts(call.values, count_, written_), launcher, std::move(token_places), std::move(outer_strides));
    }
    launch(*launcher, call, args + 2);
    return Py_NewRef(Py_None);
  }

 private:
  // A launcher's parameter: the argument at `place`, or `fixed` if that is negative.
  struct Field {
    i64 place;
    Value fixed;
  };

  bool launch_known(PyObject* const* args, long count, bool below_dispatcher) {
    Call call;
    const auto read_tensor = [&](PyObject* object, Tensor& view) {
      return torch->read_plain(object, view, below_dispatcher);
    };
    if (count != count_ || !torch->is_forward_ad_off() || !call.read(args, count, read_tensor)) return false;
    Launcher* const launcher = known_.find(Facts(call.values, count, written_));
    if (!launcher) return false;
    launch(*launcher, call, args);
    for (u64 outputs = written_; outputs; outputs &= outputs - 1) {
      const int i = std::countr_zero(outputs);
      if (args[i] != Py_None && (stand_ins_[i] < 0 || args[stand_ins_[i]] == Py_None)) torch->bump_version(args[i]);
    }
    return true;
  }

  // On the stream of the first written tensor's device.
  void launch(Launcher& launcher, const Call& call, PyObject* const* args) const {
    const Value* values[kMaxArguments];
    for (size_t i = 0; i < fields_.size(); ++i) {
      values[i] = fields_[i].place < 0 ? &fields_[i].fixed : &call.values[fields_[i].place];
    }
    void* const stream = torch->current_stream(call.values[std::countr_zero(written_)].tensor.device);
    EmulatedCall emulated(emulate_, args, count_);
    const WithoutGil released;
    launcher.call(launcher.target().is_emulated() ? static_cast<EmulatedStream*>(&emulated) : stream, values);
  }

  const long count_;
  const u64 written_;  // a bit for each argument
  PyObject *const call_in_python_, *const run_in_python_, *const emulate_;
  int stand_ins_[kMaxArguments];  // for each argument, the one that is written instead if it is given, or -1
  std::vector<Field> fields_;
  KnownCalls known_;
};

}  // namespace jk::runtime
