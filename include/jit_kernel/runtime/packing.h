// Packs Python's arguments by a kernel's C++ signature. Whatever is unusual or wrong is declined;
// jit_kernel/kernels/launch/arguments.py then converts it, or raises a detailed error.
#pragma once

#include <jit_kernel/runtime/tensor_map.h>

#include <bit>
#include <cmath>
#include <vector>

namespace jk::runtime {

// Or a field of one: see jit_kernel/specs/interface.py.
struct Parameter {
  enum Kind { kNumber, kPointer, kStruct, kVector, kArray, kAccessor, kTensorMap, kOpaque };

  Settings from;
  Kind kind = Kind(from.integer("kind"));
  i64 size = from.integer("size"), offset = from.integer("offset"), alignment = from.integer("alignment");
  int code = from.integer("code"), bits = from.integer("bits");  // DLPack's; a pointer with no bits takes any dtype
  int other_code = from.integer("other_code"), other_bits = from.integer("other_bits");
  bool is_written = from.integer("is_written"), is_dim3 = from.integer("is_dim3");
  PyObject* name = from.kept("name");
  std::vector<Parameter> fields = list(from.object("fields"));

  static std::vector<Parameter> list(PyObject* dicts) {
    std::vector<Parameter> found;
    for (long i = 0; i < PyTuple_Size(dicts); ++i) found.push_back({{PyTuple_GetItem(dicts, i)}});
    return found;
  }
};

// The Python types that stand for arguments, and their attributes' names.
struct ArgumentTypes {
  Settings from;
  PyObject *strided = from.kept("strided_type"), *tensor_map = from.kept("tensor_map_type");
  PyObject *tensor = PyUnicode_InternFromString("tensor"), *dtype = PyUnicode_InternFromString("dtype");
  PyObject *box = PyUnicode_InternFromString("box"), *swizzle = PyUnicode_InternFromString("swizzle");
};

// Borrowed, so only for an attribute that the object keeps.
inline PyObject* attribute(PyObject* object, PyObject* name) {
  PyObject* const value = PyObject_GetAttr(object, name);
  if (!value) throw PythonError{};
  Py_DecRef(value);
  return value;
}

class Packer {
 public:
  Packer(const ArgumentTypes& types, DLDevice device) : types_(types), device_(device) {}

  // `to` is zeroed already.
  bool pack(const Parameter& parameter, PyObject* object, char* to) {
    if (parameter.kind == Parameter::kNumber) return pack_number(parameter, object, to);
    if (parameter.kind == Parameter::kPointer) return pack_pointer(parameter, object, to);
    if (Py_TYPE(object) == &PyBytes_Type) {
      return PyBytes_Size(object) == parameter.size && __builtin_memcpy(to, PyBytes_AsString(object), parameter.size);
    }
    switch (parameter.kind) {
      case Parameter::kStruct:
        return pack_struct(parameter, object, to);
      case Parameter::kVector:
      case Parameter::kArray:
        return pack_items(parameter, object, to);
      case Parameter::kAccessor:
        return pack_accessor(parameter, object, to);
      case Parameter::kTensorMap:
        return pack_tensor_map(parameter, object, to);
      default:
        return false;
    }
  }

  bool has_tensor() const { return has_tensor_; }

  void bump_versions() const {
    for (int i = 0; i < written_count_; ++i) torch->bump_version(written_[i]);
  }

 private:
  static constexpr int kMaxWritten = 512;

  static bool store(u64 word, i64 size, char* to) {
    static_assert(std::endian::native == std::endian::little);
    return size == 4 ? __builtin_memcpy(to, &word, 4) : __builtin_memcpy(to, &word, size);
  }

  static bool store_int(const Parameter& parameter, i64 value, char* to) {
    const bool is_signed = parameter.code == kDLInt;
    const i64 high = parameter.bits == 64 ? INT64_MAX : (i64(1) << (parameter.bits - is_signed)) - 1;
    return (is_signed ? -high - 1 : 0) <= value && value <= high && store(value, parameter.size, to);
  }

  // Rounds to the nearest even, for a result that is zero or a normal number.
  static bool store_half(int code, float value, char* to) {
    const int dropped = code == kDLBfloat ? 16 : 13;
    const u32 bits = std::bit_cast<u32>(std::abs(value)), rebias = code == kDLBfloat ? 0 : 112 << 10;
    const u32 rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    const bool is_usual = 0x1p-14f <= std::abs(value) && std::abs(value) <= (code == kDLBfloat ? 0x1p127f : 65504.f);
    return (is_usual || !bits) && store((bits ? rounded - rebias : 0) | u32(std::signbit(value)) << 15, 2, to);
  }

  static bool pack_number(const Parameter& parameter, PyObject* object, char* to) {
    if (parameter.code == kDLBool) return (*to = object == Py_True) || object == Py_False;
    i64 integer;
    const bool is_int = read_int(object, integer, INT64_MIN, INT64_MAX);
    if (parameter.code == kDLInt || parameter.code == kDLUInt) return is_int && store_int(parameter, integer, to);
    if (parameter.bits == 8 || !(is_int || Py_TYPE(object) == &PyFloat_Type)) return false;
    const double number = is_int ? integer : PyFloat_AsDouble(object);
    if (parameter.bits == 64) return store(std::bit_cast<u64>(number), 8, to);
    if (parameter.bits == 16) return store_half(parameter.code, number, to);
    return std::isinf(float(number)) == std::isinf(number) && store(std::bit_cast<u32>(float(number)), 4, to);
  }

  bool read_tensor(const Parameter& parameter, PyObject* object, Tensor& view) {
    if (!torch->is_tensor(object) || !torch->read_plain(object, view) || written_count_ == kMaxWritten) return false;
    if (parameter.is_written) written_[written_count_++] = object;
    has_tensor_ = true;
    const bool has_dtype = !parameter.bits || view.has_dtype(parameter.code, parameter.bits) ||
                           view.has_dtype(parameter.other_code, parameter.other_bits);
    return has_dtype && view.device.device_type == device_.device_type && view.device.device_id == device_.device_id &&
           (reinterpret_cast<u64>(view.data) & (parameter.alignment - 1)) == 0;
  }

  bool pack_pointer(const Parameter& parameter, PyObject* object, char* to) {
    if (object == Py_None) return true;
    const bool is_strided = Py_TYPE(object) == types_.strided;
    Tensor view;
    return read_tensor(parameter, is_strided ? attribute(object, types_.tensor) : object, view) &&
           (is_strided || view.is_contiguous()) && __builtin_memcpy(to, &view.data, 8);
  }

  bool pack_struct(const Parameter& parameter, PyObject* object, char* to) {
    if (Py_TYPE(object) != &PyDict_Type) return object == Py_None && parameter.fields.empty();
    size_t found = 0;
    for (const Parameter& field : parameter.fields) {
      PyObject* const value = PyDict_GetItem(object, field.name);
      if (value && (++found, !pack(field, value, to + field.offset))) return false;
    }
    if (size_t(PyDict_Size(object)) == found) return found == parameter.fields.size();
    PyObject* const rest = PyDict_GetItem(object, &_Py_EllipsisObject);
    i64 zero;
    return rest && read_int(rest, zero, 0, 0) && size_t(PyDict_Size(object)) == found + 1;
  }

  bool pack_items(const Parameter& parameter, PyObject* object, char* to) {
    const Parameter& item = parameter.fields[0];
    const bool is_tuple = Py_TYPE(object) == &PyTuple_Type;
    if (!item.size || (!is_tuple && Py_TYPE(object) != &PyList_Type)) return false;
    const long given = is_tuple ? PyTuple_Size(object) : PyList_Size(object), count = parameter.size / item.size;
    if (given != count && !(parameter.is_dim3 && 0 < given && given < count)) return false;
    for (long i = 0; i < count; ++i, to += item.size) {
      if (i >= given) {
        store(1, item.size, to);
      } else if (!pack(item, is_tuple ? PyTuple_GetItem(object, i) : PyList_GetItem(object, i), to)) {
        return false;
      }
    }
    return true;
  }

  bool pack_accessor(const Parameter& parameter, PyObject* object, char* to) {
    const Parameter &data = parameter.fields[0], &sizes = parameter.fields[1], &strides = parameter.fields[2];
    const Parameter& index = sizes.fields[0];
    Tensor view;
    if (!read_tensor(data, object, view) || view.ndim != sizes.size / index.size) return false;
    bool fits = store_int(index, byte_span(view) / view.itemsize(), to + sizes.offset);  // so no index overflows
    for (int d = 0; d < view.ndim; ++d) {
      fits &= store_int(index, view.shape[d], to + sizes.offset + d * index.size) &&
              store_int(index, view.strides[d], to + strides.offset + d * index.size);
    }
    return fits && __builtin_memcpy(to + data.offset, &view.data, 8);
  }

  bool pack_tensor_map(const Parameter& parameter, PyObject* object, char* to) {
    Tensor view;
    return Py_TYPE(object) == types_.tensor_map && read_tensor(parameter, attribute(object, types_.tensor), view) &&
           view.device.device_type == kDLCUDA &&
           !encode_tensor_map(view, attribute(object, types_.box), attribute(object, types_.swizzle), to);
  }

  const ArgumentTypes& types_;
  const DLDevice device_;
  bool has_tensor_ = false;
  int written_count_ = 0;
  PyObject* written_[kMaxWritten];
};

}  // namespace jk::runtime
