// The few parts of CPython's stable ABI that python.h needs, so one build serves every version without its headers.
#pragma once

#include <jit_kernel/types.h>

namespace jk::python {

using Object = void*;

#define JK_PYTHON(symbol, ...) extern __VA_ARGS__ asm(#symbol) __attribute__((visibility("default")))
JK_PYTHON(_Py_NoneStruct, char none);
JK_PYTHON(_Py_TrueStruct, char yes);
JK_PYTHON(_Py_FalseStruct, char no);
JK_PYTHON(PyLong_Type, char int_type);
JK_PYTHON(PyFloat_Type, char float_type);
JK_PYTHON(Py_NewRef, Object share(Object));
JK_PYTHON(Py_DecRef, void release(Object));
JK_PYTHON(Py_BuildValue, Object build(const char*, ...));
JK_PYTHON(PyType_IsSubtype, int is_subtype(Object, Object));
JK_PYTHON(PyObject_IsTrue, int truth(Object));
JK_PYTHON(PyObject_GetAttr, Object attribute(Object, Object));
JK_PYTHON(PyObject_CallNoArgs, Object invoke(Object));
JK_PYTHON(PyObject_CallObject, Object invoke_with(Object, Object));
JK_PYTHON(PyIndex_Check, int is_integer(Object));
JK_PYTHON(PyLong_AsLongLong, i64 as_integer(Object));
JK_PYTHON(PyLong_FromLongLong, Object from_integer(i64));
JK_PYTHON(PyFloat_AsDouble, double as_number(Object));
JK_PYTHON(PyBool_FromLong, Object from_bool(long));
JK_PYTHON(PyTuple_New, Object new_tuple(long));
JK_PYTHON(PyTuple_GetItem, Object tuple_item(Object, long));
JK_PYTHON(PyTuple_SetItem, int give_to_tuple(Object, long, Object));
JK_PYTHON(PyDict_GetItem, Object dict_item(Object, Object));
JK_PYTHON(PyErr_Occurred, Object failed());
JK_PYTHON(PyErr_Clear, void forget_error());
JK_PYTHON(PyCapsule_GetPointer, void* open_capsule(Object, const char*));
JK_PYTHON(PyCFunction_NewEx, Object make_function(void*, Object, Object));
#undef JK_PYTHON

}  // namespace jk::python
