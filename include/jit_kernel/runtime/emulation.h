// Hands a launch on the emulated device back to Python: see jit_kernel/torch_bridge/gpu.py.
#pragma once

#include <jit_kernel/host/entry.h>
#include <jit_kernel/runtime/cpython.h>

namespace jk::runtime {

inline int emulated_device = -1;  // while there is one

// False for a call that was remembered under an emulation which has ended.
inline bool is_present(int device) { return device < driver::kFirstEmulatedDevice || device == emulated_device; }

// `function(library, symbol, shape, address of the parameters' addresses, arguments)` does the work.
class EmulatedCall final : public EmulatedStream {
 public:
  EmulatedCall(PyObject* function, PyObject* const* args, long count)
      : function_(function), args_(args), count_(count) {}

  void launch(const Entry& entry, const Target& target, const LaunchShape& shape, void** arguments, Pdl pdl,
              bool is_cooperative) override {
    const auto& [grid, block, shared, cluster] = shape;
    const int state = PyGILState_Ensure();
    PyObject* const args = PyTuple_New(count_);
    for (long i = 0; args && i < count_; ++i) PyTuple_SetItem(args, i, Py_NewRef(args_[i]));
    PyObject* const result = PyObject_CallFunction(
        function_, "Ns((LLL)(LLL)L(LLL)NN)NN", PyLong_FromVoidPtr(target.library), entry.name, grid.x, grid.y, grid.z,
        block.x, block.y, block.z, shared.count, cluster.x, cluster.y, cluster.z, PyBool_FromLong(pdl.wanted),
        PyBool_FromLong(is_cooperative), PyLong_FromVoidPtr(arguments), args);
    Py_DecRef(result);
    PyGILState_Release(state);
    if (!result) throw PythonError{};
  }

 private:
  PyObject* const function_;
  PyObject* const* const args_;
  const long count_;
};

}  // namespace jk::runtime
