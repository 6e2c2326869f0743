"""A user's kernel from one source: declaring, building, and launching with checked arguments."""

import math
import pickle
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx

import jit_kernel as jk
from jit_kernel.cache import upkeep
from jit_kernel.cache.key import fingerprint
from jit_kernel.loader import resolve

from .support import only_entry

ECHO = """
enum class Mode : short { a, b };
struct Pair { int first; float second; };
extern "C" __global__ void echo(double* __restrict__ out, const JIT_DTYPE* x /* or null */, void* anything,
                                const float4* wide, signed char tiny, unsigned count, int64_t big, uint64_t huge,
                                float ratio, double exact, bool flag, Mode mode, Pair pair) {
  const double seen[] = {x ? double(x[1]) : -1, double(!anything), double(tiny), double(count), double(big),
                         double(huge), ratio, exact, double(flag), double(short(mode)), double(pair.first),
                         pair.second};
  for (int i = 0; i < 12; ++i) out[i] = seen[i];
}"""
COUNT = """
__global__ void count(int* out) {
  const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] += 1 + blockIdx.z + threadIdx.z;
}"""


@pytest.fixture
def echo(kernel_device):
    """Launches with some arguments changed, after one good call."""
    kernel = jk.Kernel("echo", source=ECHO, axes={"dtype": [torch.float32, torch.int16]})
    out, x = torch.zeros(12, dtype=torch.float64, device=kernel_device), torch.arange(8.0, device=kernel_device)
    good = dict(out=out, x=x, anything=None, wide=x, tiny=-128, count=2**32 - 1, big=-(2**40), huge=5, ratio=0.5)
    good |= dict(exact=0.1, flag=True, mode=1, pair=struct.pack("if", 3, 1.5))

    def launch(shape=(1, 1), dtype=torch.float32, **changes):
        out.zero_()
        kernel[shape](*(good | changes).values(), dtype=dtype)
        return out.tolist()

    launch()
    launch.kernel, launch.good = kernel, good
    return launch


def test_arguments_arrive_as_their_parameters_types(echo, monkeypatch):
    wanted = [1, 1, -128, 2**32 - 1, -(2**40), 5, 0.5, 0.1, 1, 1, 3, 1.5]
    unusual = dict(
        tiny=numpy.int8(-128), ratio=numpy.float32(0.5), flag=numpy.bool_(True), pair=bytearray(echo.good["pair"])
    )
    assert echo(**unusual) == echo(shape=([1], numpy.int64(1))) == wanted
    assert echo(x=None, anything=echo.good["out"], huge=2**64 - 1, ratio=3)[:7] == [-1, 0, *wanted[2:5], 2**64, 3]
    assert echo(dtype=torch.int16, x=echo.good["x"].short() * 7)[0] == 7
    monkeypatch.delattr("jit_kernel.kernels.launch.compiled.checked_shape")  # a usual call stays native
    assert echo() == echo(shape=jk.Launch((1, 1), 1, pdl=False)) == wanted and echo(ratio=math.inf)[6] == math.inf


def test_any_integer_arrives_exactly_or_is_refused(echo):
    @given(
        name=st.sampled_from(["tiny", "count", "big"]),
        bits=st.integers(0, 65),
        step=st.integers(-1, 1),
        sign=st.sampled_from([1, -1]),
    )
    def check(name, bits, step, sign):
        value = sign * 2**bits + step
        index, low, high = {"tiny": (2, -128, 127), "count": (3, 0, 2**32 - 1), "big": (4, -(2**63), 2**63 - 1)}[name]
        if low <= value <= high:
            assert echo(**{name: value})[index] == float(value)
        else:
            with pytest.raises(ValueError, match=f"echo: {name} must be from {low} to {high}"):
                echo(**{name: value})

    check()


@pytest.mark.parametrize(
    ("name", "change", "error", "words"),
    [
        ("x", lambda x: x.half(), TypeError, "a tensor of float32 or None, got a tensor of float16"),
        ("x", lambda x: x.data_ptr(), TypeError, "float32 or None"),
        ("x", lambda x: x.to_sparse(), TypeError, "dense"),
        ("x", lambda x: torch._neg_view(x), ValueError, "negative"),
        ("x", lambda x: x.to("meta"), ValueError, "on an NVIDIA GPU"),
        ("wide", lambda x: x[1:], ValueError, "aligned to 16 bytes"),
        ("tiny", lambda _: 128, ValueError, "from -128 to 127"),
        ("count", lambda _: -1, ValueError, "from 0 to"),
        ("count", lambda _: 1.0, TypeError, "an int"),
        ("count", lambda _: True, TypeError, "an int"),
        ("count", lambda _: b"1234", TypeError, "an int"),
        ("huge", lambda _: 2**64, ValueError, "from 0 to"),
        ("ratio", lambda _: 1e39, ValueError, "fit float32"),
        ("ratio", lambda _: None, TypeError, "a number"),
        ("exact", lambda _: 10**400, ValueError, "fit float64"),
        ("flag", lambda _: 1, TypeError, "True or False"),
        ("mode", lambda _: 2**15, ValueError, "to 32767"),
        ("pair", lambda _: b"1234", ValueError, "8 bytes"),
        ("pair", lambda _: (3, 1.5), TypeError, "struct"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_launched(echo, name, change, error, words):
    with pytest.raises(error, match=f"^echo: {name} .*{words}"):
        echo(**{name: change(echo.good[name])})
    assert not echo.good["out"].any()


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (1, r"kernel\[grid, block\]"),
        ((1, 1, 1024, 0), r"kernel\[grid, block\]"),
        ((-1, 1), "grid must be from 0"),
        ((2**32 + 1, 1), "grid must be from 0"),
        (((1, 65536), 1), "grid.y must be"),
        ((1.0, 1), "grid must be an int"),
        ((1, (1, 1, 1, 1)), "one to three"),
        ((1, 0), "block must be from 1"),
        ((1, (64, 32)), "at most 1024 threads"),
        (jk.Launch(3, 1, cluster=2), "multiple of cluster"),
        (jk.Launch(1, 1, shared_bytes=-1), "shared_bytes must be"),
    ],
)
def test_a_bad_shape(echo, shape, words):
    with pytest.raises((TypeError, ValueError), match=f"^echo: .*{words}"):
        echo(shape)
    assert not echo.good["out"].any()


def test_a_wrong_count_or_variant(echo):
    args = list(echo.good.values())
    with pytest.raises(TypeError, match=r"takes 13 arguments \(out, x, anything, .*got 12; pair is missing"):
        echo.kernel[1, 1](*args[:-1], dtype=torch.float32)
    with pytest.raises(TypeError, match="has the axes"):
        echo.kernel[1, 1](*args)
    with pytest.raises(ValueError, match="dtype must be one of float32, int16"):
        echo(dtype=[])


def test_it_takes_the_care_that_built_in_ops_take(echo):
    out, x = echo.good["out"], echo.good["x"]
    before = out._version, x._version
    assert echo(x=(pending := AsyncCollectiveTensor(x)))[0] == echo()[0] == 1 and pending.completed
    assert (out._version, x._version) == (before[0] + 4, before[1])  # each launch also zeroes it
    with pytest.raises(RuntimeError, match="gradient"):
        echo(x=x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="register_custom_op"):
        make_fx(lambda x: echo(x=x))(x)
    (freed := x.clone()[4:]).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x lies outside its storage"):
        echo(x=freed)


def test_shapes_threads_and_a_graph_break(kernel_device):
    kernel, out = (
        jk.Kernel("count", source=COUNT),
        torch.zeros(2, 3, 2, 2, 4, 8, dtype=torch.int32, device=kernel_device),
    )
    kernel[(2, 0), 32](out)
    assert not out.any()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel[(2, 3, 2), (8, 4, 2)], out).result()
    pickle.loads(pickle.dumps(kernel)).load()[(2, 3, 2), (8, 4, 2)](out)

    @torch.compile(backend="eager")
    def step(out):
        kernel[(2, 3, 2), (8, 4, 2)](out)
        return out // 3

    assert step(out)[:, 2, 1, :, 3, 7].tolist() == [[1, 2], [2, 3]]


def test_much_shared_memory_is_asked_for(emulated):
    kernel, out = jk.Kernel("count", source=COUNT), torch.zeros(1, dtype=torch.int32)
    kernel[jk.Launch(1, 1, shared_bytes=100_000, pdl=True)](out)
    assert (emulated.shape.shared_bytes, emulated.shape.pdl) == (100_000, 1)
    with pytest.raises(RuntimeError, match="1000000 bytes of dynamic shared memory"):
        kernel[jk.Launch(1, 1, shared_bytes=10**6)](out)


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64])
def test_a_template_computes_with_its_dtype_on_the_current_stream_and_in_a_graph(dtype, compiler, request):
    if compiler == "nvcc":
        request.getfixturevalue("nvcc")
    source = """namespace mine { template <class T, int N> __global__ void scale(T* x, T by) {
      x[threadIdx.x] = T(N * float(x[threadIdx.x]) * float(by));
    } }"""
    kernel = jk.Kernel(
        "scale", source=source, entry="mine::scale<JIT_DTYPE, 2>", axes={"dtype": [dtype]}, compiler=compiler
    )
    x = torch.ones(32, device="cuda").to(dtype)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[1, 32](x, 2, dtype=dtype)
    assert x.float().tolist() == [1] * 32
    graph.replay(), graph.replay()
    assert x.float().tolist() == [16] * 32


@pytest.mark.gpu
def test_an_own_launcher_has_three_dimensions_and_much_shared_memory(tmp_path):
    (tmp_path / "launch.cc").write_text("""
        #include <jit_kernel/host/launch.h>
        void run(const jk::Tensor& out) {
          static jk::Entry entry{"last"};
          jk::launch(entry, out.device, {{1, 1, 3}, {1, 1, 5}, jk::SharedBytes(100000)}, out.data);
        }
        JK_EXPORT(run, run)""")
    source = """extern "C" __global__ void last(int* out) {
      extern __shared__ volatile int s[];
      s[24999] = gridDim.z * blockDim.z;
      *out = s[24999];
    }"""
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    jk.Kernel("last", source=source, cpp_files=[tmp_path / "launch.cc"]).load().run(out)
    assert out.item() == 15


def test_arguments_can_be_tried_with_no_gpu(cache):
    loaded = jk.Kernel("count", source=COUNT).load(arch=90)
    with pytest.raises(TypeError, match="out must be a tensor of int32"):
        loaded[1, 1](torch.zeros(1))
    with pytest.raises(ValueError, match="out must be on an NVIDIA GPU, got cpu"):
        loaded[1, 1](torch.zeros(1, dtype=torch.int32))


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_the_entry_point_is_found_or_fails_the_build(cache, compiler, nvcc):
    source = "template <int N> __global__ void f(int*) {} template __global__ void f<1>(int*); __device__ void g() {}"
    assert ".entry _Z1fILi2EEvPi(" in jk.Kernel("f", source=source, entry="f<2>", compiler=compiler).load(arch=90).ptx
    for entry in ("absent", "f", "g"):
        with pytest.raises(jk.CompileError, match="must be one __global__ function"):
            jk.Kernel("f", source=source, entry=entry, compiler=compiler).load(arch=90)


def test_axes_take_floats_and_integer_dtypes_and_leave_out_what_is_not_valid(cache):
    axes = {"cap": [0.5, 1e30], "index": [torch.int32, torch.uint8]}
    source = "static_assert(JIT_CAP == 0.5 || sizeof(JIT_INDEX) == 4); __global__ void k() {}"
    kernel = jk.Kernel("k", source=source, axes=axes, valid=lambda cap, index: cap < 1 or index == torch.int32)
    assert list(jk.prewarm(kernel, arch=90).values()) == ["built"] * 3
    with pytest.raises(ValueError, match="rules out"):
        kernel.load(arch=90, cap=1e30, index=torch.uint8)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"source": None}, "needs source or device_files"),
        ({"source": " "}, "not empty"),
        ({"compiler": "gcc"}, "nvrtc, nvcc"),
        ({"axes": {"x": [math.nan]}}, "finite floats"),
        ({"axes": {"x": [2, 2.0]}}, "2 and 2.0"),
        ({"axes": {"x": [0.0, -0.0]}}, "takes for equal"),
        ({"axes": {"k": [1], "K": [2]}}, "JIT_K, which axis k sets too"),
        ({"axes": {"kernel_arch": [1]}}, "the loader sets"),
        ({"axes": {"k": [1]}, "extra_cuda_cflags": ["-DJIT_K=2"]}, "-DJIT_K=2 sets too"),
        ({"extra_cflags": ["-O1"]}, "extra_cuda_cflags"),
        ({"entry": "a\nb"}, "line break"),
    ],
)
def test_bad_declarations(options, words):
    with pytest.raises(ValueError, match=words):
        jk.Kernel("k", **{"source": COUNT} | options)


def test_the_key_follows_the_source_and_no_other_header_of_ours():
    first, second = (fingerprint(jk.Kernel("count", source=COUNT + end)._spec("90", {})) for end in ("", " "))
    assert first.key != second.key
    assert all("/nvrtc/" in path or path.endswith(("prelude.cuh", "signature.cuh")) for path in first.stamps)


@pytest.mark.parametrize("damage", ["cubin", "manifest"])
def test_a_damaged_cubin_entry_is_seen_and_rebuilt(cache, caplog, damage):
    binary = jk.Kernel("count", source=COUNT).load(arch=90).cubin
    file = next(only_entry().glob("*.cubin" if damage == "cubin" else "*.json"))
    file.write_bytes(file.read_bytes()[:-9])
    assert upkeep.damage(only_entry())
    assert jk.Kernel("count", source=COUNT).load(arch=90).cubin == binary and len(caplog.messages) == 1
    assert not upkeep.damage(only_entry())


def test_ordinary_cuda_headers(cache, caplog, cccl):
    source = """
        #include <cstdint>
        #include <cfloat>
        #include <climits>
        #include <cmath>
        #include <cuda_bf16.h>
        #include <cooperative_groups.h>
        #include <cub/block/block_reduce.cuh>
        __global__ void k(__nv_bfloat16* x, std::uint32_t n) {
          __shared__ cub::BlockReduce<float, 32>::TempStorage space;
          *x = cub::BlockReduce<float, 32>(space).Sum(std::isnan(float(x[n])) ? -INFINITY : FLT_MAX / float(INT32_MAX));
        }"""
    kernel = jk.Kernel("k", source=source, compiler="nvrtc")
    assert kernel.load(arch=90) and not caplog.messages and len(fingerprint(kernel._spec("90", {})).stamps) < 10


def test_a_missing_header_says_what_to_install(cache, monkeypatch):
    monkeypatch.setattr("jit_kernel.compiler.device.nvrtc_header_dirs", lambda nvrtc: [])
    assert jk.Kernel("k", source="__global__ void k(uint32_t* x, float* y) { *y = INFINITY; }", compiler="nvrtc").load(
        arch=90
    )
    for header, name, package in (
        ("cub/cub.cuh", "cub::NullType", "'nvidia-cuda-cccl<13.2'"),
        ("cuda_bf16.h", "__nv_bfloat16", "nvidia-cuda-runtime"),
    ):
        with pytest.raises(jk.CompileError, match=f"pip install {package}"):
            source = f"#include <{header}>\n__global__ void k({name}*) {{}}"
            jk.Kernel("k", source=source, compiler="nvrtc").load(arch=90)


def test_diagnostics_show_the_source_line(cache, caplog):
    jk.Kernel("k", source="__global__ void k() {\n  int unused;\n}").load(arch=90)
    assert "k.source.cu(2): warning" in caplog.text and "int unused;" in caplog.text
    with pytest.raises(jk.CompileError, match=r"^k.source.cu\(2\): error.*\n +typo = 1;\n +\^"):
        jk.Kernel("k", source="__global__ void k() {\n  typo = 1;\n}").load(arch=90)


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_line_tables_point_at_files_that_exist(tmp_path, cache, monkeypatch, compiler, nvcc):
    (tmp_path / "part.cuh").write_text("__device__ void part(int* x) { *x *= 3; }")
    options = {
        "source": '#include "part.cuh"\n__global__ void k(int* x) { part(x), x[1] = 2; }',
        "source_dir": tmp_path,
    }
    assert b".debug_line" not in jk.Kernel("k", **options, compiler=compiler).load(arch=90).cubin
    monkeypatch.setenv("JIT_KERNEL_LINEINFO", "1")
    binary = jk.Kernel("k", **options, compiler=compiler).load(arch=90).cubin
    [kept] = cache.glob("*/sources/*")
    assert kept.read_text() == options["source"]
    for file in (kept, tmp_path / "part.cuh"):
        assert all(part.encode() + b"\0" in binary for part in (str(file.parent), file.name))


def test_architecture_specific_instructions(cache):
    source = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert jk.prewarm(jk.Kernel("k", source=source, arch_specific=True), arch=90) == {"k sm_90a": "built"}
    with pytest.raises(jk.CompileError, match="wgmma"):
        jk.Kernel("k", source=source).load(arch=90)
    assert jk.prewarm("upload", arch=["90a", 90]) == {"upload sm_90": "built"}


def test_a_compatible_cubin_serves_where_nothing_can_be_compiled(cache, monkeypatch):
    def served(gpu_arch):
        spec = jk.Kernel("count", source=COUNT)._entry_spec(gpu_arch, ())
        return resolve.load(spec, or_compatible=True).manifest.arch

    jk.prewarm(jk.Kernel("count", source=COUNT), arch=80)
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert served("89") == "80"
    with pytest.raises(jk.CacheError, match="sm_90 is not in the cache"):
        served("90")
    monkeypatch.delenv("JIT_KERNEL_NO_COMPILE")
    assert served("86") == "86"


def test_a_package_ships_its_kernels(cache, tmp_path, monkeypatch):
    jk.Kernel("count", source=COUNT).load(arch=90)
    shutil.move(cache, tmp_path / "shipped")
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    monkeypatch.setattr("jit_kernel.cache.store._added", {})
    jk.add_readonly_cache(tmp_path / "shipped")
    assert jk.Kernel("count", source=COUNT).load(arch=90) and not cache.exists()
