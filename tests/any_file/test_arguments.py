"""Structs, vectors, accessors, half types, strides, tensor maps and cooperative launches."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jit_kernel as jk
from jit_kernel.torch_bridge import gpu

STRUCTS = """
#include <torch/types.h>
enum class Mode : unsigned char { a, b = 200 };
struct Empty {};
struct Base { char tag; const float* x; };
namespace mine { template <class T> class alignas(32) Params : public Base {
 public:
  using index_t = uint32_t;
  Params(const std::string&) {}
  struct { index_t rows; short strides[2][2]; } shape;
  T* __restrict__ out;
  union { int whole; float real; };
  at::BFloat16 scale;
  float3 shift;
  Mode mode;
  void* optional;
}; }
__global__ void show(mine::Params<double> p, dim3 size, Empty, uchar2 pair) {
  const double seen[] = {double(p.tag), p.x ? p.x[1] : -1, double(p.shape.rows), double(p.shape.strides[1][0]), p.real,
                         float(p.scale), p.shift.z, double(int(p.mode)), double(!p.optional),
                         double(size.y * size.z), double(pair.y)};
  for (int i = 0; i < 11; ++i) p.out[i] = seen[i];
}
struct Flat { const float* x; double* out; int a[2]; at::Half h; };
__global__ void flat(Flat p, dim3 size) { *p.out = p.x[1] + p.a[1] + float(p.h) + size.z; }
template <class T> __global__ void corner(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x,
                                          at::PackedTensorAccessor<int64_t, 1> sizes) {
  x[1][2] = 9, sizes[0] = x.size(0), sizes[1] = x.stride(1);
}
__global__ void halves(at::Half* h, const c10::BFloat16* b, at::Half x, at::BFloat16 y) { h[0] = x, h[1].x = y.x; }
"""
MODULE = jk.Module(source=STRUCTS, compiler="nvrtc")


@pytest.fixture
def show(kernel_device):
    out, x = torch.zeros(11, dtype=torch.float64, device=kernel_device), torch.arange(8.0, device=kernel_device)
    good = dict(tag=3, x=x, shape=dict(rows=2**31, strides=((1, 2), [3, 4])), out=out, real=1.5, scale=0.25)
    good |= dict(shift=(0, 0, 7), mode=200, optional=None)

    def launch(params=good, size=(2, 5), empty=None, pair=(1, 255)):
        MODULE.kernel("show")[1, 1](params, size, empty, pair)
        return out.tolist()

    launch.good = good
    return launch


def test_a_struct_from_a_dict(show):
    out, x = show.good["out"], show.good["x"]
    assert show() == show() == [3, 1, 2**31, 3, 1.5, 0.25, 7, 200, 1, 5, 255] and (out._version, x._version) == (2, 0)
    assert show({"out": out, "whole": 0x40000000, ...: 0}, size=4) == [0, -1, 0, 0, 2, 0, 0, 0, 1, 1, 255]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda p: p | {"tga": 1, "z": 2}, TypeError, "p has no field 'tga', 'z'; its fields are tag, x, shape"),
        (lambda p: {"x": p["x"]}, TypeError, "p lacks tag, shape, out, whole, real, .*`...: 0`"),
        (lambda p: p | {...: 1}, ValueError, r"p\[...\] must be 0"),
        (lambda p: p | {"whole": 1}, ValueError, "p.whole and p.real share a union"),
        (lambda p: p | {"shape": {"rows": -1, ...: 0}}, ValueError, "p.shape.rows must be from 0"),
        (
            lambda p: p | {"shape": {"strides": [(1, 2), (3, 1e5)], ...: 0}},
            TypeError,
            r"p.shape.strides\[1\]\[1\] must be an int",
        ),
        (lambda p: p | {"shift": (1, 2)}, TypeError, "p.shift is a float3, so it must be a tuple of 3"),
        (lambda p: p | {"x": p["out"]}, TypeError, "p.x must be a tensor of float32"),
        (lambda p: p | {"x": p["x"][::2]}, ValueError, r"p.x is not contiguous.*jk\.strided"),
        (lambda p: p | {"x": p["x"].clone().requires_grad_()}, RuntimeError, "requires a gradient"),
        (lambda p: p | {"x": p["x"].to("meta")}, TypeError, "p.x must be a dense tensor"),
        (lambda p: list(p.values()), TypeError, "p is a struct, so it must be a dict of tag"),
    ],
)
def test_a_wrong_field_is_named_and_nothing_is_launched(show, change, error, words):
    with pytest.raises(error, match=f"^show: .*{words}"):
        show(change(show.good))
    assert not show.good["out"].any()


def test_a_repeated_struct_stays_native_and_is_still_checked(kernel_device, monkeypatch):
    flat, x, out = (
        MODULE.kernel("flat"),
        torch.arange(8.0, device=kernel_device),
        torch.zeros(1).double().to(kernel_device),
    )
    good = {"x": x, "out": out, "a": (0, 10), "h": 0.5}
    flat[1, 1](good, (1, 1, 100))
    for wrong in ({"b": 1}, {"a": (1,)}, {"a": (0, 2**31)}, {"h": 1e5}, {"x": x[::2]}, {"x": out}, {...: 1}):
        with pytest.raises((TypeError, ValueError), match="flat: p"):
            flat[1, 1](good | wrong, (1,))
    with pytest.raises(TypeError, match="lacks h"):
        flat[1, 1]({key: good[key] for key in ("x", "out", "a")}, (1,))
    monkeypatch.delattr("jit_kernel.kernels.launch.compiled.checked_shape")
    for params, wanted in ((good, 12.5), ({"x": jk.strided(x[2:].view(3, 2).T), "out": out, ...: 0}, 4)):
        before = out._version
        flat[1, 1](params, (1, 1))
        assert (out.item(), out._version) == (wanted, before + 1)


def test_accessors(kernel_device):
    corner, sizes = MODULE.kernel("corner"), torch.zeros(4, dtype=torch.int64, device=kernel_device)
    for dtype in (torch.float16, torch.float16, torch.int32):
        corner[1, 1]((x := torch.zeros(5, 3, dtype=dtype, device=kernel_device)).T, sizes[::2])
        assert x[2, 1] == x.sum() == 9 and sizes.tolist() == [3, 0, 3, 0]
    with pytest.raises(ValueError, match="x must have 2 dimensions"):
        corner[1, 1](x[0], sizes)
    with pytest.raises(ValueError, match="x spans 2147483648 elements, too many"):
        corner[1, 1](x[:1, :1].expand(2**31, 3), sizes)
    with pytest.raises(TypeError, match="sizes must be a tensor of int64"):
        corner[1, 1](x, sizes.int())


def test_half_numbers_are_rounded_as_torch_does(kernel_device):
    halves, h = MODULE.kernel("halves"), torch.zeros(2, dtype=torch.float16, device=kernel_device)

    @given(st.floats(-65504, 65504) | st.floats(-1e-4, 1e-4) | st.integers(-4100, 4100))
    def check(value):
        halves[1, 1](h, None, value, value)
        wanted = [
            torch.tensor(float(value), dtype=dtype).view(torch.int16).item()
            for dtype in (torch.float16, torch.bfloat16)
        ]
        assert h.view(torch.int16).tolist() == wanted

    check()
    for dtype in (torch.bfloat16, torch.uint16):
        with pytest.raises(TypeError, match="h must be a tensor of float16"):
            halves[1, 1](h.view(dtype), None, 1, 1)


def test_what_a_kernels_pointers_take(kernel_device, caplog):
    source = """namespace c10 { struct Half { unsigned short x; }; }
    namespace cutlass { struct half_t { unsigned short storage; }; }
    struct Point { float x; int label; };
    __global__ void k(Point* point, c10::Half* ours, cutlass::half_t* theirs, float2* pair, const float* row) {}"""
    kernel = jk.Kernel("k", source=source)

    def launch(*dtypes, step=1):
        kernel[1, 1](
            *(torch.zeros(8, device=kernel_device).to(each) for each in dtypes),
            torch.zeros(8, device=kernel_device)[::step],
        )

    launch(torch.int64, torch.float16, torch.float16, torch.complex64)
    for _ in range(2):  # also once launches are native
        for dtype in (torch.bfloat16, torch.uint16):
            with pytest.raises(TypeError, match="ours must be a tensor of float16"):
                launch(torch.float32, dtype, torch.float16, torch.float32)
        with pytest.raises(TypeError, match="theirs must be a tensor of float16"):
            launch(torch.float32, torch.float16, torch.int16, torch.float32)
        with pytest.raises(ValueError, match=r"row is not contiguous.*jk\.strided"):
            launch(torch.float32, torch.float16, torch.float16, torch.float32, step=2)
    assert not caplog.messages


@pytest.mark.parametrize("declare", [jk.Kernel, lambda name, source: jk.Module(source=source).kernel(name)])
def test_a_kernel_and_a_module_take_arguments_alike(kernel_device, declare):
    kernel = declare("k", source="template <class T> __global__ void k(T x[], int by = 3) { x[threadIdx.x] += by; }")
    memory = torch.zeros(2, device=kernel_device)
    for _ in range(2):
        kernel[1, 2](memory, 1), kernel[1, 2, 16](memory)
        with pytest.raises(ValueError, match="x is not contiguous"):
            kernel[1, 2](memory[:1].expand(2))
    assert memory.tolist() == [8, 8]


def test_a_pointer_to_rows_checks_their_dtype(kernel_device):
    kernel = jk.Kernel("k", source="__global__ void k(const float x[][2][4], float* y) { *y = x[0][1][0]; }")
    kernel[1, 1](torch.arange(8.0, device=kernel_device), y := torch.zeros(1, device=kernel_device))
    with pytest.raises(TypeError, match="x must be a tensor of float32"):
        kernel[1, 1](torch.zeros(8, dtype=torch.float64, device=kernel_device), y)
    assert y == 4


def test_default_arguments(kernel_device):
    source = """namespace n { constexpr int kTile = 16; struct P { short a; float b; };
    __global__ void k(double* x, int = 1, long n = -kTile * 2, float by = 0.5f, P p = {3, 4},
                      const int* more = nullptr) {
      *x = n * by + p.a * p.b + (more ? *more : 0);
    } }"""
    kernel, x = jk.Module(source=source).kernel("n::k"), torch.zeros(1, dtype=torch.float64, device=kernel_device)
    for more, wanted in [((), -4), ((0, 10), 17), ((0, 10, 2, {"a": 1, "b": 1}, None), 21)] * 2:
        kernel[1, 1](x, *more)
        assert x == wanted
    with pytest.raises(TypeError, match="x is missing"):
        kernel[1, 1]()


def test_fields_named_like_math_functions(kernel_device):
    source = "struct C { float pow, isnan; }; __global__ void k(float* x, C c) { *x = pow(c.pow, c.isnan); }"
    jk.Kernel("k", source=source)[1, 1](x := torch.zeros(1, device=kernel_device), {"pow": 2, "isnan": 3})
    assert x.item() == pytest.approx(8)


def test_structs_that_python_cannot_fill_in(kernel_device):
    source = "struct Bits { int a : 3, b; }; __global__ void k(Bits bits, int* out) { *out = bits.a + bits.b; }"
    kernel, out = jk.Kernel("k", source=source), torch.zeros(1, dtype=torch.int32, device=kernel_device)
    with pytest.raises(TypeError, match=r"bits\.a is a bit-field"):
        kernel[1, 1]({"a": 1, "b": 2}, out)
    kernel[1, 1](b"\1\0\0\0\2\0\0\0", out)
    assert out.item() == 3


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_std_array_takes_a_tuple(kernel_device, compiler, request):
    request.getfixturevalue("nvcc" if compiler == "nvcc" else "cccl")
    source = """#include <array>
        #include <utility>
        struct P { char tag; std::array<std::array<short, 2>, 2> rows; std::pair<int, float> pair; };
        __global__ void k(std::array<float*, 2> to, P p) { *to[1] = *to[0] + p.rows[1][0] + p.pair.second; }"""
    kernel = jk.Module(source=source, compiler=compiler, extra_cuda_cflags=["--expt-relaxed-constexpr"]).kernel("k")
    x, out = torch.ones(2, 1, device=kernel_device)
    for rows in ([(0, 0), (20, 0)], [(0, 0), (30, 0)]):  # the second launch is native
        kernel[1, 1]((x, out), {"tag": 0, "rows": rows, "pair": {"first": 0, "second": 0.5}})
        assert out.item() == 1.5 + rows[1][0]
    with pytest.raises(TypeError, match="to is an array, so it must be a tuple of 2"):
        kernel[1, 1]([x], {...: 0})


def test_both_compilers_give_one_layout(nvcc):
    source = STRUCTS.partition("struct Flat")[0].replace(
        "#include <torch/types.h>", "#include <string>\n#include <cuda_bf16.h>"
    )
    source = source.replace("at::BFloat16", "__nv_bfloat16")
    source = source.replace("uchar2 pair)", "uchar2 pair, Base plain)")
    ours, theirs = (
        jk.Module(source=source, compiler=each).kernel("show").load(arch=90)._entry for each in ("nvrtc", "nvcc")
    )
    assert ours.parameters == theirs.parameters and ours.parameters[0].size == 96


@pytest.mark.parametrize(
    ("make", "box", "swizzle", "words"),
    [
        (lambda x: x.T, (8, 8), 0, "last dimension must have stride 1"),
        (lambda x: x.view(-1, 2), (8, 8), 0, "stride of dimension 0 must be a multiple of 16 bytes.*got 4"),
        (lambda x: x[:, 1:], (8, 8), 0, "aligned to 16 bytes"),
        (lambda x: x[:0], (8, 8), 0, "dimensions of 1 to"),
        (lambda x: x.view(2, 2, 2, 2, 2, -1), (1,) * 6, 0, "one to five"),
        (lambda x: x, (8,), 0, "each of the tensor's 2 dimensions"),
        (lambda x: x, (257, 8), 0, r"box\[0\] must be from 1 to 256"),
        (lambda x: x, (8, 4), 0, "multiple of 16 bytes, got 8"),
        (lambda x: x, (8, 64), 64, "at most 64 bytes, got 128"),
        (lambda x: x, (8, 8), 16, "0, 32, 64 or 128"),
        (lambda x: x, (8.0, 8), 0, "must be an int"),
        (lambda x: None, (8, 8), 0, "must be a tensor"),
    ],
)
def test_the_rules_of_tma(make, box, swizzle, words):
    with pytest.raises((TypeError, ValueError), match=f"^TensorMap: .*{words}"):
        jk.TensorMap(make(torch.zeros(64, 64, dtype=torch.float16)), box, swizzle)


TILES = """#include <cuda.h>
struct Maps { int row; CUtensorMap from; };
__global__ void copy(const __grid_constant__ Maps maps, const __grid_constant__ CUtensorMap to) {
  __shared__ alignas(1024) short tile[4][32];
  __shared__ alignas(8) long barrier;
  const unsigned at = __cvta_generic_to_shared(tile), full = __cvta_generic_to_shared(&barrier);
  asm volatile(R"({ .reg .pred p;
    mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;
    mbarrier.arrive.expect_tx.shared.b64 _, [%1], 256;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {8, %4}], [%1];
    WAIT: mbarrier.try_wait.parity.shared.b64 p, [%1], 0; @!p bra WAIT;
    cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%3, {0, 0}], [%0];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; })"
    ::"r"(at), "r"(full), "l"(&maps.from), "l"(&to), "r"(maps.row) : "memory");
}"""


def test_a_tensor_map_is_checked_with_no_gpu():
    copy_tile, x = jk.Module(source=TILES).kernel("copy").load(arch=90), torch.zeros(16, 64, dtype=torch.int16)
    with pytest.raises(TypeError, match=r"to must be a jk\.TensorMap"):
        copy_tile[1, 1]({"row": 0, "from": jk.TensorMap(x, (4, 32))}, x)
    stale = jk.TensorMap(x, (4, 32))
    x.t_()
    with pytest.raises(ValueError, match=r"maps\.from: .*stride 1"):
        copy_tile[1, 1]({"row": 0, "from": stale}, stale)


@pytest.mark.gpu
@pytest.mark.parametrize("swizzle", [0, 64])
def test_tma_copies_a_tile(swizzle):
    if int(gpu.device_arch()) < 90:
        pytest.skip("needs TMA")
    copy_tile, x = jk.Module(source=TILES).kernel("copy"), torch.randint(999, (16, 64), device="cuda").short()
    for row in (3, 5):  # the second time natively
        maps = {"row": row, "from": jk.TensorMap(x[:, :48], (4, 32), swizzle)}
        copy_tile[1, 1](maps, jk.TensorMap(out := x.new_zeros(4, 32), (4, 32), swizzle))
        assert torch.equal(out, x[row : row + 4, 8:40]) and out._version == 1


def test_cooperative_launches(kernel_device):
    source = """#include <cooperative_groups.h>
    __global__ void k(int* x) { atomicAdd(x, 1);
      cooperative_groups::this_grid().sync(); if (!blockIdx.x) x[1] = *(volatile int*)x; }"""
    kernel, x = jk.Module(source=source).kernel("k"), torch.zeros(2, dtype=torch.int32, device=kernel_device)
    for times in (1, 2):
        kernel[jk.Launch(20, 32, cooperative=True)](x)
        assert x.tolist() == [640 * times] * 2
    with pytest.raises(ValueError, match=r"grid\.sync\(\), which needs .*cooperative=True"):
        kernel[20, 32](x)
    with pytest.raises(ValueError, match=r"at most \d+ blocks .* got 100000"):
        kernel[jk.Launch(100_000, 32, cooperative=True)](x)


def test_a_launch_survives_being_copied():
    launch = jk.Launch(1, 2, cooperative=True)
    assert all(each.cooperative for each in (jk.Launch(*launch), pickle.loads(pickle.dumps(launch)), copy.copy(launch)))
