"""`jk.Module`: finding kernels, deducing their types, sharing variables, and the cache."""

import gc
import pickle
import shutil
import weakref

import pytest
import torch

import jit_kernel as jk
from jit_kernel.cache.store import writable_cache
from jit_kernel.cli import main
from jit_kernel.kernels import variables
from jit_kernel.torch_bridge import gpu

from ..core.support import python

EXTENSION = r"""
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/Atomic.cuh>
#include <stdio.h>
#include <vector>
#include "helpers.cuh"
#define CHECK(x) TORCH_CHECK(x.is_cuda(), #x " must be a CUDA tensor")

namespace ops { namespace {
template <typename scalar_t, int kTimes = 1>
__global__ void add_kernel(const scalar_t* __restrict__ a, scalar_t by, scalar_t* out, int64_t n) {
  const int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) gpuAtomicAdd(out + i, scalar_t(kTimes * shifted(float(a[i])) + float(by)));
}
} }
template <int N, class T> __global__ void sized(T* out) { *out = N * sizeof(T); }
template <class T> __global__ void width(int* out, T value) { *out = sizeof value; }
__global__ void either(int* out) { *out = 1; }
__global__ void either(float* out) { *out = 2; }
extern "C" __global__ void plain(int* out) { *out = shifted(0); }

std::vector<torch::Tensor> add(torch::Tensor a) {
  CHECK(a);
  auto out = torch::zeros_like(a);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(a.scalar_type(), "add", [&] {
    ops::add_kernel<scalar_t><<<blocks(a.numel()), 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        a.data_ptr<scalar_t>(), 1, out.data_ptr<scalar_t>(), a.numel());
  });
  return {out};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("add", &add); }
int main() { printf("}"); }
"""
HELPERS = (
    "#pragma once\ninline int blocks(long n) { return (n + 255) / 256; }\n"
    "__device__ inline float shifted(float x) { return x + %d; }\n"
)
FILTER = """
__constant__ float taps[2][3];
namespace stats { __device__ unsigned calls = 10; __device__ float2 last; }
const __constant__ int fixed = 1;
__global__ void apply(float* x) { *x *= taps[1][2], ++stats::calls, stats::last = {1, *x}; }
__global__ void reset() { stats::calls = 0; }
template <class T> __global__ void count(T* out) { *out = ++stats::calls; }
template <class T> __global__ void tap(T* out) { *out = taps[0][0] + fixed; }
template <class T> __global__ void alone(T* out) { *out = 5; }
"""


@pytest.fixture
def extension(tmp_path):
    """Gives a new Module of it each time."""
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "helpers.cuh").write_text(HELPERS % 1)
    (tmp_path / "add cuda.cu").write_bytes(b"\xef\xbb\xbf" + EXTENSION.replace("\n", "\r\n").encode() + b"// \xe9")
    flags = [
        "-O3",
        "--expt-relaxed-constexpr",
        "-gencode arch=compute_70,code=sm_70",
        "-Xcompiler",
        "-fPIC,-Wall",
        "-std=c++17",
    ]
    options = {"extra_include_paths": [tmp_path / "include"], "extra_cuda_cflags": flags, "compiler": "nvrtc"}
    return lambda: jk.Module(tmp_path / "add cuda.cu", **options)


def one(dtype, device):
    return torch.zeros(1, dtype=dtype, device=device)


def test_kernel_names(extension):
    assert extension().kernel_names == ["ops::add_kernel", "sized", "width", "either", "plain"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_types_are_deduced_from_dtypes_and_not_from_python_numbers(extension, kernel_device, dtype, caplog):
    a, module = torch.randn(300, device=kernel_device).to(dtype), extension()
    for expression, times in (
        ("ops::add_kernel", 1),
        (f"ops::add_kernel<{'double' if dtype == torch.float64 else 'float'}, 3>", 3),
    ):
        if times == 1 or dtype.itemsize > 2:
            module.kernel(expression)[2, 256](a, 0.5, out := torch.zeros_like(a), a.numel())
            torch.testing.assert_close(out, (times * (a.float() + 1) + 0.5).to(dtype), rtol=1e-2, atol=1e-5)
    assert not caplog.messages


FOUR_BY_HEADER = {
    "ATen/AccumulateType.h": "sizeof(at::acc_type<at::Half, true>)",
    "ATen/OpMathType.h": "sizeof(at::opmath_type<at::BFloat16>)",
    "ATen/NumericUtils.h": "4 * at::_isnan(at::Half(*x / *x))",
    "ATen/ceil_div.h": "at::ceil_div(7, 2)",
    "ATen/cuda/Atomic.cuh": "(gpuAtomicAdd(x, 1.0f), sqrt(*x) + std::exp(*x - 1) + pow(*x + 1, 1.0f))",
    "ATen/cuda/DeviceUtils.cuh": "WARP_SHFL(4.0f, 0, 32, 1)",
    "ATen/native/cuda/KernelUtils.cuh": "(at::native::fastAtomicAdd(x, 0, 1, 4.0f, true), *x)",
    "THC/THCAtomics.cuh": "(gpuAtomicAdd(x, 4.0f), *x)",
    "c10/cuda/CUDAMathCompat.h": "c10::cuda::compat::max(*x, 4.0f)",
    "c10/util/Float8_e4m3fn.h": "float(c10::Float8_e4m3fn(*x + 4))",
    "c10/util/complex.h": "(c10::complex<float>(0, 2) * c10::complex<float>(0, -2)).real()",
}


@pytest.mark.parametrize("header", FOUR_BY_HEADER)
def test_device_headers_wherever_this_torch_keeps_them(header, kernel_device):
    code = f"__global__ void four(float* x) {{ *x = {FOUR_BY_HEADER[header]}; }}"
    module = jk.Module(source=f"#include <torch/extension.h>\n#include <{header}>\n{code}", compiler="nvrtc")
    module.kernel("four")[1, 1](x := one(torch.float32, kernel_device))
    assert x.item() == 4


def test_partial_arguments_overloads_and_repeated_calls(extension, kernel_device):
    module = extension()
    for _ in range(2):  # the second time natively
        for expression, dtype, more, wanted in (
            ("sized<3>", torch.int16, (), 6),
            ("sized<3>", torch.float64, (), 24),
            ("either", torch.int32, (), 1),
            ("either", torch.float32, (), 2),
            ("width", torch.int32, (1.5,), 8),
            ("width", torch.int32, (True,), 1),
            ("plain", torch.int32, (), 1),
        ):
            module.kernel(expression)[1, 1](out := one(dtype, kernel_device), *more)
            assert out.item() == wanted
    with pytest.raises(
        jk.CompileError, match=r"cu\(12\).*no one instance follows from \(float32\*, int, float64\*, int\)"
    ):
        module.kernel("ops::add_kernel")[1, 1](
            one(torch.float32, kernel_device), 1, one(torch.float64, kernel_device), 1
        )


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("absent", "there is no absent.*The source has ops::add_kernel, sized"),
        ("add_kernel<float>", "The source has ops::add_kernel"),
        ("sized", r"cu\(17\).*sized is a template"),
        ("either", "either is overloaded"),
        ("shifted", "shifted is no kernel"),
    ],
)
def test_a_wrong_expression(extension, expression, words):
    with pytest.raises(jk.CompileError, match=f"(?s){words}"):
        extension().kernel(expression).load(arch=90)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: jk.Module(), TypeError, "either"),
        (lambda: jk.Module("a.cu", source="b"), TypeError, "either"),
        (lambda: jk.Module("__global__ void k() {}"), FileNotFoundError, "source="),
        (lambda: jk.Module(source="x", extra_cuda_cflags="-O3"), TypeError, "a list"),
        (lambda: jk.Module(source="x").kernel("a\nb"), ValueError, "line break"),
        (lambda: jk.Module(source="x").kernel(None), TypeError, "strings"),
    ],
)
def test_bad_declarations(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_warm_load_does_not_scan_and_an_edit_is_a_miss(extension, emulated, tmp_path, monkeypatch):
    def run():
        (module := extension()).kernel("plain")[1, 1](out := one(torch.int32, "cpu"))
        module.kernel("sized<2>")[1, 1](one(torch.int8, "cpu"))
        return out.item()

    assert run() == 1
    with monkeypatch.context() as patch:
        patch.delattr("jit_kernel.cuda_source.sources.read")
        assert run() == 1
    (tmp_path / "include" / "helpers.cuh").write_text(HELPERS % 2)
    assert run() == 2


def test_an_edit_behind_a_macro_or_to_torchs_headers_is_a_miss(tmp_path, cache, monkeypatch):
    source = (
        '#define NAME "value.h"\n#include NAME\n#include <c10/util/Half.h>\n'
        "__global__ void k(at::Half* x, int* y) { *y = VALUE; }"
    )
    for value in (77, 78):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        kernel = jk.Module(source=source, extra_include_paths=[tmp_path], compiler="nvrtc").kernel("k")
        assert f", {value};" in kernel.load(arch=90).ptx
    monkeypatch.setattr("jit_kernel.loader.lookup.torch_folders", lambda: (str(tmp_path),))
    assert jk.prewarm(kernel, arch=90, check=True)  # a torch with no headers
    (tmp_path / "c10").mkdir()
    with pytest.raises(jk.JitKernelError, match="missing"):
        jk.prewarm(kernel, arch=90, check=True)


def test_a_prebuilt_kernel_serves_without_its_library(tmp_path, cache, monkeypatch):
    (header := tmp_path / "library" / "cutlass" / "answer.h").parent.mkdir(parents=True)
    text = "#define STD(name) <name>\n#include STD(stdint.h)\nnamespace cutlass { constexpr int answer = %d; }"

    def load(*folders):
        source = "#include <cutlass/answer.h>\n__global__ void k(int* x) { *x = cutlass::answer; }"
        return jk.Module(source=source, extra_include_paths=folders, compiler="nvrtc").kernel("k").load(arch=90).ptx

    for answer in (41, 42):
        header.write_text(text % answer)
        assert f", {answer};" in load(tmp_path / "library")
    shutil.rmtree(tmp_path / "library")
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert ", 42;" in load(tmp_path / "library") and ", 42;" in load()


def test_kernels_share_their_modules_variables(kernel_device):
    module, x = jk.Module(source=FILTER), torch.ones(1, device=kernel_device)
    module.kernel("count<int>")
    taps, calls = module.symbol("taps"), module.symbol("stats::calls")
    assert (taps.shape, taps.dtype, calls.shape, calls.item()) == ((2, 3), torch.float32, (), 10)
    taps.copy_(torch.arange(6.0).view(2, 3))
    module.kernel("apply")[1, 1](x)
    pickle.loads(pickle.dumps(module.kernel("count")))[1, 1](out := one(torch.int32, kernel_device))
    assert (x.item(), out.item(), calls.item(), module.symbol("stats::last").tolist()) == (5, 12, 12, [1, 5])
    module.kernel("reset")[1, 1]()
    module.kernel("alone")[1, 1](x)
    assert calls.item() == 0 and jk.Module(source=FILTER).symbol("stats::calls").item() == 10
    for late in ("count", "tap"):
        with pytest.raises(ValueError, match=r"cannot share (stats::calls|taps).*name each instance"):
            module.kernel(late)[1, 1](x)
    with pytest.raises(ValueError, match=r"no .* variable fixed that can change; it has taps, stats::calls"):
        module.symbol("fixed")


def test_constants_that_nothing_sets_may_be_copied(kernel_device):
    module = jk.Module(source=FILTER)
    for dtype in (torch.int32, torch.float32):
        module.kernel("tap")[1, 1](out := one(dtype, kernel_device))
        assert out.item() == 1
    with pytest.raises(ValueError, match="cannot share taps"):
        module.symbol("taps")


def test_a_run_is_recorded_prewarmed_and_served(tmp_path, cache, kernel_device, pytestconfig):
    if pytestconfig.getoption("--as-card", None):
        pytest.skip("its child processes see the real GPU")
    code = """if True:
        import contextlib, sys, torch, jit_kernel as jk
        from jit_kernel import testing
        with testing.emulate() if sys.argv[2] == "cpu" else contextlib.nullcontext():
            module = jk.Module(source=sys.argv[1])
            module.kernel("count")[1, 1](out := torch.zeros(1, dtype=torch.int16, device=sys.argv[2]))
            print(out.item(), module.symbol("stats::calls").item())"""
    assert python(code, FILTER, kernel_device, JIT_KERNEL_RECORD=tmp_path / "record") == "11 11"
    shutil.rmtree(cache)
    arch = gpu.device_arch()
    assert main(["prewarm", "--from", str(tmp_path / "record"), "--arch", arch]) == 0
    names = sorted(entry.name.partition("_sm_")[0] for entry in writable_cache().entries() if "module" in entry.name)
    assert names == ["module_count_int16", "module_with_its_variables"]
    assert kernel_device == "cpu" or python(code, FILTER, "cuda", JIT_KERNEL_NO_COMPILE=1) == "11 11"


def test_prewarming_by_name(cache):
    module = jk.Module(source=FILTER)
    module.kernel("alone<float>")
    titles = [f"module {what} sm_90" for what in ("alone<float>", "apply", "reset", "with its variables")]
    assert sorted(jk.prewarm(module, arch=90)) == titles
    assert jk.prewarm(module.kernel("apply"), arch=90) == dict.fromkeys(titles[1::2], "cached")
    with pytest.raises(ValueError, match=r"name an instance.*or prewarm from a record"):
        jk.prewarm(module.kernel("count"), arch=90)


def test_an_open_axis(kernel_device, caplog):
    kernel = jk.Kernel("wide", source="__global__ void wide(long* x) { *x = JIT_WIDTH; }", axes={"width": int})
    for width in (3, -(2**40), 3):
        kernel[1, 1](x := one(torch.int64, kernel_device), width=width)
        assert x.item() == width
    for wrong in (1.0, True, "3"):
        with pytest.raises(TypeError, match="width must be an int"):
            kernel[1, 1](x, width=wrong)
    assert list(jk.prewarm(kernel, arch=90, where={"width": [5]})) == ["wide width=5 sm_90"]
    with pytest.raises(ValueError, match=r"--where width=N.*record"):
        jk.prewarm(kernel, arch=90)
    assert (
        main(["list", "--arch", "90", "--head-dim", "64", "--dtype", "float16"]) == 0 and "left out wide" in caplog.text
    )


def test_a_kernel_that_is_declared_again_is_loaded_once_and_freed(kernel_device, monkeypatch):
    loads, load = [], variables.load_cubin
    monkeypatch.setattr(variables, "load_cubin", lambda *args: loads.append(args) or load(*args))
    x, earlier = one(torch.int32, kernel_device), []
    for _ in range(5):
        kernel = jk.Kernel("again", source="__global__ void again(int* x) { *x += 1; }")
        kernel[1, 1](x), pickle.loads(pickle.dumps(kernel))[1, 1](x)
        earlier.append(weakref.ref(kernel))
    gc.collect()
    assert x.item() == 10 and len(loads) == 1 and not any(each() for each in earlier[:-1])
    for _ in range(2):  # but each declaration has its own variables
        kernel = jk.Kernel("again", source="__global__ void again(int* x) { static int n; *x = ++n; }")
        kernel[1, 1](x), pickle.loads(pickle.dumps(kernel))[1, 1](x)
        assert x.item() == 2


def test_looking_inside(kernel_device):
    source = "__global__ void k(float* x) { __shared__ float s[100]; s[threadIdx.x] = *x; __syncthreads(); *x = s[1]; }"
    loaded = jk.Kernel("k", source=source).load()
    assert (loaded.shared_bytes, loaded.spills, loaded.cubin[:4]) == (400, 0, b"\x7fELF") and 4 < loaded.registers < 32
    assert ".entry _Z1kPf" in loaded.ptx
    if gpu.device_arch() == "90":
        assert [loaded.occupancy(256), loaded.occupancy((16, 2)), loaded.occupancy(64, 100_000)] == [8, 32, 2]


def test_a_call_may_leave_out_a_default_argument_of_a_class_type(emulated):
    source = "#include <jit_kernel/device/entry.cuh>\n__global__ void k(int* x) { jk::wait_for_inputs(); *x = 1; }"
    jk.Module(source=source, compiler="nvrtc").kernel("k")[1, 1](x := torch.zeros(1, dtype=torch.int32))
    assert x == 1
