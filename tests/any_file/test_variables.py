"""A module's kernels never get separate copies of a variable, however it is declared."""

import pytest
import torch

import jit_kernel as jk
from jit_kernel.torch_bridge import gpu

DECLARED = {
    "__device__ int g(0);": "g",
    "constexpr int zero = 0; __device__ int g(zero);": "g",
    "template <class T> struct Span { T* p; int n; }; __device__ Span<const float> g;": "g.n",
    "template <class T> __device__ T g;": "g<int>",
    "static __device__ int& g() { static int n; return n; }": "g()",
    "struct M { mutable int n; }; __device__ const M g{};": "g.n",
    "namespace { __device__ int h; } __device__ int* const g = &h;": "*g",
    "__managed__ int g;": "g",
}


def one(device, dtype=torch.int32):
    return torch.zeros(1, dtype=dtype, device=device)


@pytest.mark.parametrize("declaration", DECLARED)
def test_one_kernel_reads_what_another_wrote(declaration, kernel_device):
    place = DECLARED[declaration]
    source = f"""{declaration}\n__global__ void put() {{ {place} = 7; }}
        __global__ void get(int* out) {{ *out = {place}; }}
        template <class T> __global__ void late(T* out) {{ *out = {place}; }}"""
    module = jk.Module(source=source, compiler="nvrtc")
    module.kernel("put")[1, 1]()
    module.kernel("get")[1, 1](out := one(kernel_device))
    assert out == 7
    with pytest.raises(ValueError, match="cannot share"):
        module.kernel("late")[1, 1](out)


def test_a_pointer_to_a_function_stays_inside_one_library(emulated):
    source = """using F = int (*)(); __device__ int eight() { return 8; }
        __global__ void take(long* slot) { *slot = reinterpret_cast<long>(&eight); }
        __global__ void use(long* slot) { *slot = reinterpret_cast<F>(*slot)(); }"""
    module = jk.Module(source=source)
    module.kernel("take")[1, 1](slot := one("cpu", torch.int64))
    module.kernel("use")[1, 1](slot)
    assert slot == 8


@pytest.mark.parametrize("table", ["__device__ int t[3] = {4, 5, 9};", "__device__ const int t[3] = {4, 5, 9};"])
def test_instances_that_come_late_may_copy_what_nothing_writes(table, kernel_device):
    module = jk.Module(source=f"{table} template <class T> __global__ void k(T* x) {{ *x = t[int(*x) + 2]; }}")
    for dtype in (torch.int32, torch.float32, torch.int64):
        module.kernel("k")[1, 1](out := one(kernel_device, dtype))
        assert out == 9


@pytest.mark.parametrize("declaration", ["__device__ int g(5);", "__managed__ int g = 5;"])
def test_symbol(declaration, kernel_device):
    module = jk.Module(source=f"{declaration} __global__ void k() {{ ++g; }}")
    module.kernel("k")[1, 1]()
    assert module.symbol("g", device=kernel_device).item() == 6


def test_symbol_does_not_guess_between_the_gpu_and_the_emulator(emulated, monkeypatch):
    module = jk.Module(source="__device__ int g = 5;")
    monkeypatch.setattr(gpu, "available", lambda: True)
    with pytest.raises(ValueError, match="say which"):
        module.symbol("g")
    assert module.symbol("g", device="cpu").item() == 5


def test_a_prewarm_builds_the_variables_that_only_the_ptx_shows(cache):
    module = jk.Module(source="__global__ void k(int* x) { static int n; *x = ++n; }\n__global__ void pure() {}")
    assert list(jk.prewarm(module.kernel("pure"), arch=90)) == ["module pure sm_90"]
    assert list(jk.prewarm(module.kernel("k"), arch=90)) == ["module k sm_90", "module with its variables sm_90"]
