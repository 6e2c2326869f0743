// An ordinary torch extension, as `torch.utils.cpp_extension.load` builds it. Nothing here knows of jit-kernel.
#include <ATen/OpMathType.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include <cmath>

namespace {

template <typename T>
__device__ T gelu(T x) {
  return T(0.5) * x * (T(1) + std::erf(x * T(M_SQRT1_2)));
}

template <typename scalar_t>
__global__ void bias_gelu_kernel(const scalar_t* x, const scalar_t* bias, scalar_t* out, int64_t count, int width) {
  using math_t = at::opmath_type<scalar_t>;
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) out[i] = gelu(math_t(x[i]) + math_t(bias[i % width]));
}

}  // namespace

torch::Tensor bias_gelu(const torch::Tensor& x, const torch::Tensor& bias) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous() && bias.is_contiguous(), "x and bias must be contiguous CUDA tensors");
  TORCH_CHECK(bias.numel() == x.size(-1), "bias must be as long as a row of x");
  const c10::cuda::CUDAGuard guard(x.device());
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "bias_gelu", [&] {
    bias_gelu_kernel<<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), bias.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), x.numel(), bias.numel());
  });
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("bias_gelu", &bias_gelu); }
