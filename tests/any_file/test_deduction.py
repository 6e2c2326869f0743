"""The types that a call's tensors stand for."""

import pytest
import torch

import jit_kernel as jk

HEAD = """#include <torch/extension.h>
#include <cuda_fp16.h>
template <class T> __global__ void k(T*, int* is_cudas) { *is_cudas = std::is_same_v<T, __half>; }
"""
CAST = "void f(torch::Tensor x) { k<<<1, 1>>>(reinterpret_cast<half*>(x.data_ptr<at::Half>()), nullptr); }\n"
DISPATCHED = """void g(torch::Tensor x) {
  AT_DISPATCH_ALL_TYPES_AND_HALF(x.scalar_type(), "g", [&] { k<scalar_t><<<1, 1>>>(0, 0); });
}
"""


def is_cudas_half(host_code):
    out = torch.full((1,), -1, dtype=torch.int32)
    jk.Module(source=HEAD + host_code, compiler="nvrtc").kernel("k")[1, 1](torch.zeros(1).half(), out)
    return out.item()


@pytest.mark.parametrize(
    ("host_code", "wanted"),
    [("", 1), (CAST, 1), (DISPATCHED, 0), ("void f() { using E = at::Half; k<E><<<1, 1>>>(0, 0); }", 0)],
)
def test_a_half_tensor_gets_the_type_that_the_file_launches_with(host_code, wanted, emulated):
    assert is_cudas_half(host_code) == wanted


@pytest.mark.parametrize(
    "host_code", [CAST + DISPATCHED, "template <class T> void f(T* x, at::Half) { k<<<1, 1>>>(x, 0); }"]
)
def test_where_that_is_not_plain_the_error_asks_for_the_instance(host_code, emulated):
    with pytest.raises(jk.CompileError, match=r'several types for float16.*"k<__half>" or "k<c10::Half>"'):
        is_cudas_half(host_code)


def test_a_type_after_a_default_that_was_given(emulated):
    module = jk.Module(
        source="template <int kRows, int kStep = 1, class T> __global__ void k(T* x) { *x = kRows * kStep; }"
    )
    module.kernel("k<8, 2>")[1, 1](x := torch.zeros(1))
    assert x == 16


@pytest.mark.parametrize(
    ("kind", "dtype"), [("long long", torch.int64), ("char", torch.int8), ("unsigned long long", torch.uint64)]
)
def test_overloads_for_the_other_spelling_of_an_integer(kind, dtype, emulated):
    module = jk.Module(source=f"__global__ void k(int* x) {{ *x = 1; }}\n__global__ void k({kind}* x) {{ *x = 2; }}")
    module.kernel("k")[1, 1](x := torch.zeros(1, dtype=dtype))
    assert x.item() == 2
