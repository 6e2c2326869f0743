"""Each awkward program gives nvcc's result, or a clear error."""

import pytest
import torch

import jit_kernel as jk

from ..slow import mostly_slow
from .programs import PROGRAMS, PUT
from .support import load, padded, written

EXPORT = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
void go(float*);
static void run(tvm::ffi::TensorView out) { go(static_cast<float*>(out.data_ptr())), cudaDeviceSynchronize(); }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
"""


def through_load_jit(texts, device):
    module = jk.load_jit(
        "small", cuda_sources=[EXPORT, *texts], header_only=False, extra_cuda_cflags=["--extended-lambda"]
    )
    module.run(out := torch.zeros(8, device=device))
    return out.tolist()


@pytest.mark.parametrize("way", mostly_slow(["lazy", "load_jit"], every=2))
@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if not program.needs_gpu])
def test_under_emulation(name, way, emulated, tmp_path):
    def run():
        return load(written(tmp_path, program.files))() if way == "lazy" else through_load_jit(program.files, "cpu")

    program = PROGRAMS[name]
    if program.refusal:
        with pytest.raises((jk.CompileError, RuntimeError), match=program.refusal):
            run()
    else:
        assert run() == padded(program.result)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["lazy", "load_jit", "nvcc"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_gpu(name, way, tmp_path, monkeypatch, caplog, nvcc):
    program = PROGRAMS[name]
    if program.nvccs_fault and (way == "nvcc" or program.refusal):
        pytest.skip(f"nvcc gives no result: {program.nvccs_fault}")
    if way == "nvcc":
        monkeypatch.setenv("JIT_KERNEL_COMPILER", "nvcc")
    texts = [f"// {way}\n{text}" for text in program.files]
    if way == "lazy" and "namesake" in name and program.refusal:  # which shows only once it is too late for nvcc
        with pytest.raises(RuntimeError, match=program.refusal):
            load(written(tmp_path, texts))("cuda")
        return
    got = through_load_jit(texts, "cuda") if way == "load_jit" else load(written(tmp_path, texts))("cuda")
    assert got == padded(program.result)
    assert caplog.text.count("is built by nvcc") == (bool(program.refusal) and way != "nvcc")


def test_a_file_that_needs_nvcc_says_why_emulation_does_not_take_it(emulated, tmp_path):
    with pytest.raises(jk.CompileError, match=r"(?s)-rdc=true.*needs nvcc.*under emulation"):
        load(written(tmp_path, [PUT + "void go(float*) {}"]), extra_cuda_cflags=["-rdc=true"])


def test_numbers_and_structs_as_template_arguments(emulated, tmp_path):
    def run(launch):
        text = """struct C { int a, b; };
            template <C c, float f = 0.f> __global__ void k(float* out) { *out = 10 * c.a + c.b + f; }"""
        files = written(tmp_path, [f"{text} void go(float* out) {{ {launch}<<<1, 1>>>(out); }}"])
        return load(files, extra_cuda_cflags=["-std=c++20"])

    assert run("k<C{1, 2}, -0.25f>")() == padded([11.75])
    with pytest.raises(jk.CompileError, match="it needs nvcc"):  # at the load, where nvcc can still take over
        run("k<C{.a = 1}>")


def test_a_table_that_is_only_read_leaves_the_other_instances_lazy(emulated, tmp_path):
    text = """__device__ const int table[3] = {4, 5, 6};
        template <int N> __global__ void k(float* out, int i) { static_assert(N == 1); *out = table[i]; }
        void go(float* out) { if (out) k<1><<<1, 1>>>(out, 2); else k<2><<<1, 1>>>(out, 2); }"""
    assert load(written(tmp_path, [text]))() == padded([6])


def test_halves_that_disagree_about_a_size(emulated, tmp_path):
    text = """struct P {
    #ifdef __CUDA_ARCH__
      int more;
    #endif
      float v;
    };
    __global__ void k(P p, float* out) { *out = p.v; }
    void go(float* out) { k<<<1, 1>>>(P{}, out); }"""
    with pytest.raises(RuntimeError, match=r"\[4, 8\] bytes on the host, but \[8, 8\]"):
        load(written(tmp_path, [text]))()


def test_a_mistake_shows_at_its_launch_or_with_eager_at_the_load(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_COMPILER", "nvrtc")
    text = PUT + "__global__ void bad(float* out) { *out = nowhere; }\nvoid go(float* out) { LAUNCH; }"
    assert load(written(tmp_path, [text.replace("LAUNCH", "put<<<1, 1>>>(out, 1)")]))() == padded([1])
    with pytest.raises(jk.CompileError, match=r"file0\.cu\(2\).*nowhere"):
        load([tmp_path / "file0.cu"], eager=True)
    run = load(written(tmp_path, [text.replace("LAUNCH", "bad<<<1, 1>>>(out)")]))
    with pytest.raises(RuntimeError, match=r"file0\.cu\(2\).*nowhere"):
        run()


def test_a_local_type_is_not_taken_for_its_namesake(emulated, tmp_path):
    text = """template <class S> __global__ void k(float* out, S s) { *out = s.v; } struct S { int v; };
        void go(float* out) { struct S { float v; } s{2.5}; k<<<1, 1>>>(out, s); }"""
    with pytest.raises(jk.CompileError, match="local type"):
        load(written(tmp_path, [text]))
