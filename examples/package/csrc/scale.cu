// An ordinary torch extension. Nothing here knows of jit-kernel.
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <Python.h>
#include <torch/library.h>

template <typename T>
__global__ void scale_kernel(T* x, const T* scales, int64_t width) {
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) x[blockIdx.x * width + i] *= scales[blockIdx.x];
}

// The stream is an argument, so that the host code asks torch nothing about CUDA and also runs under emulation.
void scale(at::Tensor& x, const at::Tensor& scales, int64_t stream) {
  TORCH_CHECK(x.dim() == 2 && x.is_contiguous() && scales.is_contiguous(), "x must be a contiguous matrix");
  TORCH_CHECK(scales.numel() == x.size(0) && scales.device() == x.device(), "each row of x needs a scale");
  if (x.numel() == 0) return;
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "scale", [&] {
    scale_kernel<<<x.size(0), 128, 0, reinterpret_cast<cudaStream_t>(stream)>>>(x.data_ptr<scalar_t>(),
                                                                                scales.data_ptr<scalar_t>(), x.size(1));
  });
  TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
}

TORCH_LIBRARY(scale_rows, m) { m.def("scale(Tensor(a!) x, Tensor scales, int stream) -> ()", scale); }

// Importing this empty module registers the op above.
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "_C"};
  return PyModule_Create(&definition);
}
