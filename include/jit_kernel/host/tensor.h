// A borrowed view of a tensor argument.
#pragma once

#include <dlpack/dlpack.h>
#include <jit_kernel/host/error.h>
#include <jit_kernel/types.h>

namespace jk {

constexpr i64 ceil_div(i64 n, i64 d) { return (n + d - 1) / d; }

struct Tensor {
  char* data = nullptr;
  int ndim = -1;  // -1 for None
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;  // in elements
  DLDataType dtype{};
  DLDevice device{};

  static Tensor of(const DLTensor& t) {
    return {static_cast<char*>(t.data) + t.byte_offset, t.ndim, t.shape, t.strides, t.dtype, t.device};
  }

  explicit operator bool() const { return ndim >= 0; }

  // Negative dimensions count from the end.
  i64 size(int dim) const { return shape[dim < 0 ? dim + ndim : dim]; }
  i64 itemsize() const { return dtype.bits * dtype.lanes / 8; }

  // In bytes. 0 for a dimension of one element, which broadcasts and whose stride means nothing.
  i64 stride(int dim) const { return size(dim) > 1 ? strides[dim < 0 ? dim + ndim : dim] * itemsize() : 0; }

  i64 numel() const {
    i64 count = 1;
    for (int d = 0; d < ndim; ++d) count *= shape[d];
    return count;
  }

  bool has_dtype(int code, int bits) const { return dtype.code == code && dtype.bits == bits && dtype.lanes == 1; }

  template <class T>
  bool is() const {
    if constexpr (kSame<T, bf16>) return has_dtype(kDLBfloat, 16);
    if constexpr (kSame<T, f16>) return has_dtype(kDLFloat, 16);
    if constexpr (kSame<T, float>) return has_dtype(kDLFloat, 32);
    if constexpr (kSame<T, e4m3>) return has_dtype(kDLFloat8_e4m3fn, 8);
    if constexpr (kSame<T, int>) return has_dtype(kDLInt, 32);
    if constexpr (kSame<T, i64>) return has_dtype(kDLInt, 64);
    return false;
  }

  bool is_index() const { return is<int>() || is<i64>(); }

  // At least one dimension, and neighbours in the last one are neighbours in memory.
  bool has_dense_rows() const { return ndim >= 1 && (size(-1) == 1 || strides[ndim - 1] == 1 || numel() == 0); }

  bool is_contiguous() const {
    i64 expected = itemsize();
    for (int d = ndim - 1; d >= 0; expected *= shape[d--]) {
      if (shape[d] > 1 && stride(d) != expected) return numel() == 0;
    }
    return true;
  }

  // Its low zero bits are those that all rows' addresses share.
  u64 row_address_bits() const {
    u64 bits = reinterpret_cast<u64>(data);
    for (int d = 0; d + 1 < ndim; ++d) bits |= stride(d);
    return bits;
  }

  // Whether each row starts on a multiple of `elements`, or of 16 bytes if that is less. True for None.
  bool is_aligned(int elements) const { return (row_address_bits() & (elements * itemsize() - 1) & 15) == 0; }
};

// A tensor argument that may be None.
struct OptionalTensor : Tensor {};

inline bool same_dtype(const Tensor& a, const Tensor& b) {
  return a.dtype.code == b.dtype.code && a.dtype.bits == b.dtype.bits && a.dtype.lanes == b.dtype.lanes;
}

// Whether both have at least `dims` dimensions, and those agree.
inline bool same_sizes(const Tensor& a, const Tensor& b, int dims) {
  if (a.ndim < dims || b.ndim < dims) return false;
  for (int d = 0; d < dims; ++d) {
    if (a.shape[d] != b.shape[d]) return false;
  }
  return true;
}

inline bool same_shape(const Tensor& a, const Tensor& b) { return a.ndim == b.ndim && same_sizes(a, b, a.ndim); }

template <class... Others>
bool same_device(const Tensor& first, const Others&... others) {
  return (... && (!others || (others.device.device_type == first.device.device_type &&
                              others.device.device_id == first.device.device_id)));
}

}  // namespace jk
