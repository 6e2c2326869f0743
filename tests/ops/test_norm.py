"""The norms: random cases and float64 oracles for the common suite, and known answers."""

import math

import pytest
import torch

import jit_kernel as jk

from ..suite import draw, exact
from ..suite.draw import BF16, FLOAT8, FLOATS, randn
from ..suite.harness import Call, assert_accurate, check, describe, expected
from ..suite.maker import identical


def _norm_input(m, width):
    dtype = m.dtype(*FLOATS)
    width = width or m.pick(1, 8, 64, 111, 128, 769, 1024, 4096, 5125, 7168, 16384, 20001, m.random.randint(1, 9000))
    shape = (*(draw.leading(m) if width < 2000 else (m.tokens,)), width)
    return {"input": m.normal(shape, dtype), "weight": draw.weight(m, width, dtype), "eps": m.pick(1e-6, 0.1)}, shape


def rmsnorm_case(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | {"out": m.normal(shape, arguments["input"].dtype)}


def fused_add_rmsnorm_case(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | {"residual": m.normal(shape, arguments["input"].dtype)}


def _quantized(m, shape):
    if m.pick(True, False):
        return {"out": m.normal(shape, FLOAT8), "scale": None, "scale_out": m.normal((*shape[:-1], 1), torch.float32)}
    scale = m.normal(m.pick((), (1,)), torch.float32, mean=m.pick(0.5, 0.003), std=0.0003)
    return {"out": m.normal(shape, FLOAT8), "scale": scale}


def rmsnorm_quant_case(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | _quantized(m, shape)


def fused_add_rmsnorm_quant_case(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | _quantized(m, shape) | {"residual": m.normal(shape, arguments["input"].dtype)}


def rmsnorm_oracle(input, weight, eps, offset=0, **_):
    return {"out": exact.norm(input.double(), weight.double() + offset, eps)}


def gemma_rmsnorm_oracle(**arguments):
    return rmsnorm_oracle(offset=1, **arguments)


def fused_add_rmsnorm_oracle(input, residual, weight, eps, offset=0, **_):
    total = input.double() + residual.double()
    return {"residual": total, "input": exact.norm(total, weight.double() + offset, eps)}


def gemma_fused_add_rmsnorm_oracle(**arguments):
    return fused_add_rmsnorm_oracle(offset=1, **arguments)


def rmsnorm_quant_oracle(input, weight, scale, eps, **_):
    y = exact.norm(input.double(), weight.double(), eps)
    if scale is not None:
        return {"out": (y / scale.item()).clamp(-448, 448)}
    scales = y.abs().max(dim=-1, keepdim=True).values / 448
    return {"out": y / scales, "scale_out": scales}


def fused_add_rmsnorm_quant_oracle(input, residual, **arguments):
    total = input.double() + residual.double()
    return {"residual": total, **rmsnorm_quant_oracle(total, **arguments)}


describe(
    "rmsnorm",
    rmsnorm_case,
    rmsnorm_oracle,
    bad=[
        ("weight", lambda a: a["weight"][1:]),
        ("out", lambda a: a["out"][..., 1:]),
        ("out", lambda a: a["out"].flatten()[:1].expand_as(a["out"])),
        ("input", lambda a: a["input"].flatten()[0]),
    ],
)
describe("gemma_rmsnorm", rmsnorm_case, gemma_rmsnorm_oracle)
describe(
    "fused_add_rmsnorm",
    fused_add_rmsnorm_case,
    fused_add_rmsnorm_oracle,
    bad=[("residual", lambda a: a["input"]), ("residual", lambda a: a["residual"][1:])],
)
describe("gemma_fused_add_rmsnorm", fused_add_rmsnorm_case, gemma_fused_add_rmsnorm_oracle)
describe(
    "rmsnorm_quant",
    rmsnorm_quant_case,
    rmsnorm_quant_oracle,
    bad=[("out", lambda a: a["input"].clone()), ("scale", lambda a: a["input"].new_ones(2).float())],
)
describe("fused_add_rmsnorm_quant", fused_add_rmsnorm_quant_case, fused_add_rmsnorm_quant_oracle)


@pytest.mark.parametrize("name", ["rmsnorm", "fused_add_rmsnorm", "rmsnorm_quant", "fused_add_rmsnorm_quant"])
@pytest.mark.parametrize("width", [111, 769, 2047, 2048, 3584, 4095, 4097, 8192, 16383, 16384, 16392, 131072, 131075])
def test_norm_widths(device, name, width):
    for seed, dtype in enumerate([BF16, torch.float16, torch.float32]):
        Call(name, seed, device, "sliced", {"width": width}, tokens=3, dtype=dtype).check()


def test_float16_rows_whose_squares_overflow_float16(device):
    x = torch.tensor([[300.0], [0.0]], device=device).expand(2, 1024).half()
    assert jk.rmsnorm(x, torch.ones_like(x[0])).tolist() == [[1.0] * 1024, [0.0] * 1024]


def test_gemma_adds_one_in_float32(device):
    x = torch.ones(2, 256, dtype=BF16, device=device)
    assert identical(jk.gemma_rmsnorm(x, torch.zeros(256, device=device)), x)


def test_fused_add_normalises_the_unrounded_sum(device):
    x, residual = randn(2, 4, 1024, device=device)
    weight = torch.ones(1024, device=device)
    from_rounded = jk.rmsnorm(x + residual, weight)
    check("fused_add_rmsnorm", input=x, residual=residual, weight=weight, eps=1e-6)
    assert (x != from_rounded).float().mean() > 0.05


@pytest.mark.parametrize("width", [64, 4096, 4099, 40000])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_row_with_a_nan_or_an_infinity_gets_a_nan_scale(device, width, poison):
    x, weight = randn(3, width, device=device), torch.ones(width, device=device)
    x[1, width // 3] = poison
    for out, scale in (jk.rmsnorm_quant(x, weight), jk.fused_add_rmsnorm_quant(x, torch.zeros_like(x), weight)):
        assert scale.isnan().flatten().tolist() == out.float().isnan().all(-1).tolist() == [False, True, False]
    weight[0] = math.nan
    assert jk.rmsnorm_quant(x, weight)[1].isnan().all()


def test_rows_of_no_width_get_a_valid_scale(device):
    scales = torch.full((3, 1), math.nan, device=device)
    jk.rmsnorm_quant(randn(3, 0, device=device), randn(0, device=device), eps=0, scale_out=scales)
    assert torch.equal(scales, torch.full_like(scales, 1e-12))


def test_a_row_of_zeros_quantises_to_zeros(device):
    out, scale = jk.rmsnorm_quant(torch.zeros(2, 64, dtype=BF16, device=device), torch.ones(64, device=device))
    assert not out.float().any() and (scale > 0).all()


@pytest.mark.parametrize("norm", [jk.rms_norm, jk.triton_one_pass_rms_norm])
def test_narrow_rows_of_a_packed_qkv(device, norm):
    k, weight = randn(2, 33, 3, 6, 64, device=device)[:, :, 1], randn(64, device=device)
    assert_accurate(norm(k, weight, 1e-5), expected("rmsnorm", {"input": k, "weight": weight, "eps": 1e-5})["out"])


@pytest.mark.gpu
def test_software_float8_matches_the_instruction_for_every_float(tmp_path):
    """GPUs before sm_89 convert in software."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs the float8 instruction of sm_89 to compare with")
    (tmp_path / "compare.cuh").write_text("""
        #include <jit_kernel/device/convert.cuh>
        extern "C" __global__ void compare(int* counts) {
          const float x = __uint_as_float(blockIdx.x * 1024 + threadIdx.x);
          if (jk::e4m3_in_software(x) != jk::pack_pair<jk::e4m3>(x, 0)) atomicAdd(counts, 1);
          if (threadIdx.x == 0) atomicAdd(counts + 1, 1);
        }""")
    (tmp_path / "compare.cc").write_text("""
        #include <jit_kernel/host/launch.h>
        jk::Entry entry{"compare"};
        void compare(const jk::Tensor& counts) { jk::launch(entry, counts.device, {1 << 22, 1024}, counts.data); }
        JK_EXPORT(compare, compare)""")
    counts = torch.zeros(2, dtype=torch.int32, device="cuda")
    jk.load_jit("float8", device_files=[tmp_path / "compare.cuh"], cpp_files=[tmp_path / "compare.cc"]).compare(counts)
    assert counts.tolist() == [0, 1 << 22]
