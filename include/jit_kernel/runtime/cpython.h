// The parts of CPython's stable ABI that the runtime uses. Declared here, one build serves Python 3.10 and
// later, and needs no Python headers.
#pragma once

#include <jit_kernel/host/error.h>
#include <jit_kernel/types.h>

struct PyObject;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* args, long count, PyObject* keywords);
  int flags = 0x82;  // METH_FASTCALL | METH_KEYWORDS
  const char* doc = nullptr;
};

#pragma GCC visibility push(default)
extern "C" {
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct, _Py_EllipsisObject;
extern PyObject PyLong_Type, PyFloat_Type, PyTuple_Type, PyList_Type, PyDict_Type, PyBytes_Type;
extern PyObject *PyExc_RuntimeError, *PyExc_ValueError;

PyObject* Py_NewRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* Py_BuildValue(const char*, ...);
int PyType_IsSubtype(PyObject*, PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyObject_Call(PyObject*, PyObject*, PyObject*);
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
int PyObject_RichCompareBool(PyObject*, PyObject*, int);
long long PyLong_AsLongLong(PyObject*);
long long PyLong_AsLongLongAndOverflow(PyObject*, int*);
unsigned long long PyLong_AsUnsignedLongLong(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyLong_FromVoidPtr(void*);
double PyFloat_AsDouble(PyObject*);
PyObject* PyBool_FromLong(long);
PyObject* PyUnicode_InternFromString(const char*);
char* PyBytes_AsString(PyObject*);
PyObject* PyBytes_FromStringAndSize(const char*, long);
long PyBytes_Size(PyObject*);
PyObject* PyTuple_New(long);
long PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, long);
int PyTuple_SetItem(PyObject*, long, PyObject*);
long PyList_Size(PyObject*);
PyObject* PyList_GetItem(PyObject*, long);
PyObject* PyDict_New();
long PyDict_Size(PyObject*);
int PyDict_SetItem(PyObject*, PyObject*, PyObject*);
PyObject* PyDict_GetItem(PyObject*, PyObject*);
PyObject* PyDict_GetItemString(PyObject*, const char*);
PyObject* PyErr_Occurred();
void PyErr_Clear();
void PyErr_SetString(PyObject*, const char*);
void* PyCapsule_GetPointer(PyObject*, const char*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}
#pragma GCC visibility pop

namespace jk::runtime {

inline PyObject* const Py_None = &_Py_NoneStruct;
inline PyObject* const Py_True = &_Py_TrueStruct;
inline PyObject* const Py_False = &_Py_FalseStruct;

inline long type_offset;  // in an object's header, which is larger in free-threaded builds

inline PyObject* Py_TYPE(PyObject* object) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + type_offset);
}

inline bool read_int(PyObject* object, i64& value, i64 low, i64 high) {
  int overflow = 0;
  if (Py_TYPE(object) != &PyLong_Type) return false;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow && low <= value && value <= high;
}

// A Python exception is set already.
struct PythonError {};

// Reads a dict that Python passed as keyword-like settings.
struct Settings {
  PyObject* dict;

  PyObject* object(const char* name) const {
    PyObject* const value = PyDict_GetItemString(dict, name);
    if (!value) fail("RuntimeError", "the host runtime was not given %s", name);
    return value;
  }
  PyObject* kept(const char* name) const { return Py_NewRef(object(name)); }
  i64 integer(const char* name) const { return PyLong_AsLongLong(object(name)); }
  const char* text(const char* name) const { return PyBytes_AsString(object(name)); }

  template <class Pointer>
  Pointer address(const char* name) const {
    return reinterpret_cast<Pointer>(PyLong_AsVoidPtr(object(name)));
  }
};

// A launch blocks while the GPU's queue is full, and other Python threads must run meanwhile.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  void* state_;
};

template <class Body>
PyObject* raising_in_python(Body body) {
  try {
    return body();
  } catch (const Raised& error) {
    PyErr_SetString(__builtin_strcmp(error.kind, "ValueError") ? PyExc_RuntimeError : PyExc_ValueError, error.message);
  } catch (const PythonError&) {
  }
  return nullptr;
}

// `self.*kMethod` as a built-in Python function. `self` must live for good.
template <auto kMethod, class Self>
PyObject* as_function(Self* self) {
  const auto call = [](PyObject* address, PyObject* const* args, long count, PyObject*) {
    return raising_in_python([&] { return (static_cast<Self*>(PyLong_AsVoidPtr(address))->*kMethod)(args, count); });
  };
  static PyMethodDef definition{"jit_kernel_native", call};
  PyObject* const address = PyLong_FromVoidPtr(self);
  PyObject* const function = PyCFunction_NewEx(&definition, address, nullptr);
  Py_DecRef(address);
  return function;
}

inline PyObject* call_python(PyObject* function, PyObject* const* args, long count, PyObject* keywords = nullptr) {
  PyObject *const tuple = PyTuple_New(count), *const dict = PyDict_New();
  PyObject* result = nullptr;
  if (tuple && dict) {
    for (long i = 0; i < count; ++i) PyTuple_SetItem(tuple, i, Py_NewRef(args[i]));
    for (long i = 0; keywords && i < PyTuple_Size(keywords); ++i)
      PyDict_SetItem(dict, PyTuple_GetItem(keywords, i), args[count + i]);
    result = PyObject_Call(function, tuple, dict);
  }
  Py_DecRef(tuple), Py_DecRef(dict);
  return result;
}

}  // namespace jk::runtime
