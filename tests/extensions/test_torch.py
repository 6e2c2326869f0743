"""`load_inline` with torch's headers, and `load_jit` with tvm-ffi's. Each precompiled header takes a while to build."""

import inspect

import pytest
import torch
from torch.utils import cpp_extension as torchs

import jit_kernel as jk
from jit_kernel import cpp_extension, testing
from jit_kernel.compiler import precompiled
from jit_kernel.compiler.host_code import HostCompiler

SCALE = """
template <class T> __global__ void scale(const T* x, T* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = BY * x[threadIdx.x];
}
torch::Tensor scaled(torch::Tensor x, int64_t n) {
  TORCH_CHECK(x.dim() == 1, "x must be a vector");
  auto y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "scaled", [&] {
    scale<<<1, 32>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), n);
  });
  return y;
}
TORCH_LIBRARY(NAMESPACE, m) { m.def("scaled", scaled); }
"""
FILL = """
__global__ void fill(float* x, float value) { x[threadIdx.x] = value; }
void run(tvm::ffi::TensorView x, int n) {
  if (x.device().device_type != kDLCUDA) throw std::invalid_argument("x must be on a GPU");
  if (n < 0) cudaMalloc(nullptr, 1);
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  fill<<<1, n, 0, stream>>>(static_cast<float*>(x.data_ptr()), 7);
}
"""


@pytest.mark.parametrize("name", ["load", "load_inline"])
def test_it_takes_torchs_arguments_in_their_places(name):
    theirs, ours = (inspect.signature(getattr(each, name)).parameters.values() for each in (torchs, cpp_extension))
    assert [(each.name, each.default) for each in theirs] == [(each.name, each.default) for each in ours][:-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a-b"}, "C identifier"),
        ({"with_sycl": True}, "SYCL"),
        ({"extra_cflags": "-O2"}, "must be a list"),
        ({"functions": 3}, "functions must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cpp_extension.load_inline(**{"name": "a", "cpp_sources": "int f();"} | options)


def test_load_inline(kernel_device):
    def load(by):
        source = SCALE.replace("BY", by).replace("NAMESPACE", f"scale_{kernel_device}")
        declaration = "torch::Tensor scaled(torch::Tensor x, int64_t n);"
        return cpp_extension.load_inline("scale", declaration, source, functions={"scaled": 'Its "doc"'})

    module = load("2")
    assert module is load("2") and module.__name__ == "scale" and 'Its "doc"' in module.scaled.__doc__
    for dtype in (torch.float32, torch.float16):
        x = torch.arange(8, dtype=dtype, device=kernel_device)
        assert torch.equal(module.scaled(x, 8), 2 * x)
    assert torch.equal(getattr(torch.ops, f"scale_{kernel_device}").scaled(x, 8), 2 * x)
    with pytest.raises(RuntimeError, match="x must be a vector"):
        module.scaled(x[None], 8)
    if kernel_device == "cpu":
        with pytest.raises(testing.KernelFault, match=r"out of bounds.*argument 1"):
            module.scaled(x, 9)
    with pytest.raises(RuntimeError, match=r"TORCH_LIBRARY\(scale_"):
        load("3")


def test_load_jit(kernel_device, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_COMPILER", "nvrtc")
    module = jk.load_jit("fill", cuda_sources=[FILL], cuda_wrappers=[("run", "run")])
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")  # every instance was built at the load
    module.run(x := torch.zeros(4, device=kernel_device), 3)
    assert x.tolist() == [7, 7, 7, 0]
    if kernel_device == "cpu":
        with pytest.raises(testing.KernelFault, match=r"fill: out of bounds.*argument 1"):
            module.run(x, 5)
        with pytest.raises(RuntimeError, match="the emulator has no cudaMalloc"):
            module.run(x, -1)


@pytest.mark.parametrize(
    ("condition", "macro", "is_harmless"),
    [(1, "UNRELATED", True), (1, "__CUDA_NO_HALF_OPERATORS__", False), (0, "__CUDA_NO_HALF_OPERATORS__", True)],
)
@pytest.mark.slow
def test_a_macro_above_an_include_reaches_that_header(condition, macro, is_harmless, emulated, monkeypatch):
    headers, compile_unit = [], HostCompiler._compile
    monkeypatch.setattr(HostCompiler, "_compile", lambda *args: headers.append(args[4]) or compile_unit(*args))
    source = f"""#if {condition}
        #define {macro}
        #endif
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/function.h>
        #include <cuda_fp16.h>
        template <class T> constexpr bool kAdds = requires(T x) {{ operator+(x, x); }};
        bool adds() {{ return kAdds<__half>; }}
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(adds, adds);"""
    assert jk.load_jit("adds", cuda_sources=[source], header_only=False).adds() == is_harmless
    assert list(map(bool, headers)) == [is_harmless]


def test_the_choice_of_headers(tmp_path):
    (tmp_path / "own.h").write_text("#ifndef OWN\n#define OWN\n#include <torch/torch.h>\n#define LATER\n#endif")
    choice = precompiled.choose('#include <ATen/ATen.h>\n#include "own.h"\n', str(tmp_path), [])
    assert choice == (("torch/extension.h",), {"OWN"})
    context = "#include <ATen/cuda/CUDAContext.h>\n"
    assert precompiled.choose(context, "", []).headers == ("ATen/cuda/CUDAContext.h",)
    assert precompiled.choose(context + "#include <torch/types.h>", "", []).headers == ("torch/types.h",)
    assert not precompiled.choose("#pragma pack(1)\n#include <torch/types.h>", "", []).headers
    (tmp_path / "cuda").mkdir()  # as most packages have one, with their own kernels
    assert precompiled.choose("#include <torch/script.h>", "", [str(tmp_path)]).headers == ("torch/script.h",)
    (tmp_path / "c10").mkdir()
    assert not precompiled.choose("#include <torch/types.h>", "", [str(tmp_path)]).headers
