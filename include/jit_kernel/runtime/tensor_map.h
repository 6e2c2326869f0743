// Encodes a jk.TensorMap. That happens at each launch, so a map never outlives its tensor's address or shape.
#pragma once

#include <jit_kernel/host/driver.h>
#include <jit_kernel/runtime/torch.h>

namespace jk::runtime {

constexpr int kTensorMapBytes = 128;

// CUtensorMapDataType. Only reductions tell apart the types of one size.
inline int tensor_map_type(const Tensor& tensor) {
  const int code = tensor.dtype.code;
  switch (tensor.itemsize()) {
    case 1:
      return 0;
    case 2:
      return code == kDLFloat ? 6 : code == kDLBfloat ? 9 : 1;
    case 4:
      return code == kDLFloat ? 7 : code == kDLInt ? 3 : 2;
    case 8:
      return code == kDLFloat ? 8 : code == kDLInt ? 5 : 4;
  }
  return -1;
}

// `box` is a tuple in torch's order, the reverse of the driver's. Returns the driver's status.
inline driver::Status encode_tensor_map(const Tensor& tensor, PyObject* box, PyObject* swizzle, void* to) {
  constexpr int kMaxRank = 5, kInvalidValue = 1, kPromoteTo128Bytes = 2;
  const int rank = tensor.ndim;
  i64 swizzle_bytes, extent;
  if (rank > kMaxRank || !tensor.has_dense_rows() || !read_int(swizzle, swizzle_bytes, 0, 128)) return kInvalidValue;
  if (Py_TYPE(box) != &PyTuple_Type || PyTuple_Size(box) != rank) return kInvalidValue;
  u64 sizes[kMaxRank], strides[kMaxRank];
  u32 extents[kMaxRank], steps[kMaxRank] = {1, 1, 1, 1, 1};
  for (int d = 0; d < rank; ++d) {
    if (!read_int(PyTuple_GetItem(box, rank - 1 - d), extent, 1, 256)) return kInvalidValue;
    sizes[d] = tensor.size(-1 - d), extents[d] = extent;
    strides[d] = sizes[d] > 1 ? tensor.stride(-1 - d) : 16;
  }
  alignas(128) char map[kTensorMapBytes];
  const driver::DeviceScope scope(tensor.device.device_id);
  const int pattern = swizzle_bytes == 128 ? 3 : swizzle_bytes / 32;
  const driver::Status status =
      driver::encode_tensor_map.unchecked(map, tensor_map_type(tensor), rank, tensor.data, sizes, strides + 1, extents,
                                          steps, 0, pattern, kPromoteTo128Bytes, 0);
  __builtin_memcpy(to, map, sizeof map);
  return status;
}

}  // namespace jk::runtime
