"""The quantising norms: random cases and float64 oracles for the common suite, and known answers."""

import math

import pytest
import torch

import jit_kernel as jk

from ..slow import mostly_slow
from ..suite import draw, exact
from ..suite.draw import BF16, FLOAT8, randn
from ..suite.harness import Call, describe
from ..suite.maker import identical


def rmsnorm_quant_case(m, width=None, group_size=None):
    extended = group_size or m.pick(True, False)
    if extended and not width and (group_size := m.pick(None, 32, 64, 128, 128)):
        width = group_size * m.pick(1, 2, 3, 5, 14, 56)
    arguments, shape, dtype = draw.norm_input(m, width)
    arguments |= {"out": m.normal(shape, FLOAT8)} | draw.float8_scales(m, shape, group_size, exponents=extended)
    if extended:
        arguments["weight"] = m.pick(None, *[arguments["weight"]] * 3)
        arguments |= {"weight_offset": m.pick(0.0, 1.0), "norm_out": m.pick(None, m.normal(shape, dtype))}
    return arguments


def fused_add_rmsnorm_quant_case(m, **options):
    arguments = rmsnorm_quant_case(m, **options)
    dtype = m.pick(*[arguments["input"].dtype] * 5, torch.float32)
    return arguments | {"residual": m.normal(m.shape_of(arguments["input"]), dtype)}


def rmsnorm_quant_oracle(input, weight, eps, weight_offset=0, norm_out=None, **arguments):
    y = exact.norm(input.double(), exact.gain(weight, weight_offset), eps)
    return exact.quantize(y, **arguments) | ({} if norm_out is None else {"norm_out": y})


def fused_add_rmsnorm_quant_oracle(input, residual, **arguments):
    total = input.double() + residual.double()
    return {"residual": total, **rmsnorm_quant_oracle(total, **arguments)}


BAD = [
    ("out", lambda a: a["input"].clone()),
    ("scale", lambda a: a["input"].new_ones(2).float()),
    ("group_size", lambda a: 48),
    ("norm_out", lambda a: a["out"].clone()),
]
describe("rmsnorm_quant", rmsnorm_quant_case, rmsnorm_quant_oracle, bad=BAD)
describe("fused_add_rmsnorm_quant", fused_add_rmsnorm_quant_case, fused_add_rmsnorm_quant_oracle, bad=BAD)
both = pytest.mark.parametrize("name", ["rmsnorm_quant", "fused_add_rmsnorm_quant"])


@both
@pytest.mark.parametrize("width", mostly_slow(draw.NORM_WIDTHS, every=4))
def test_widths(device, name, width):
    for seed, dtype in draw.seeds_and_floats(device, width):
        Call(name, seed, device, "sliced", {"width": width}, tokens=3, dtype=dtype).check()


@both
@pytest.mark.parametrize(("width", "group_size"), [(128, 128), (96, 32), (7168, 128), (7168, 64), (16512, 128)])
def test_groups(device, name, width, group_size):
    for seed, dtype in draw.seeds_and_floats(device, width):
        Call(name, seed, device, "sliced", {"width": width, "group_size": group_size}, tokens=3, dtype=dtype).check()


@pytest.mark.parametrize("layout", ["row", "column", "ue8m0"])
def test_scales_lie_as_those_of_quantize_fp8(device, layout):
    x, normed = randn(2, 2, 3, 640, device=device, dtype=torch.float32)
    options = {"group_size": 128, "scale_layout": layout}
    scales = jk.rmsnorm_quant(x, norm_out=normed, **options)[1]
    wanted = jk.quantize_fp8(normed, **options)[1]
    assert identical(scales, wanted) and scales.stride() == wanted.stride()


@pytest.mark.parametrize("width", [64, 4096, 4099, 40000])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_row_with_a_nan_or_an_infinity_gets_a_nan_scale(device, width, poison):
    x, weight = randn(3, width, device=device), torch.ones(width, device=device)
    x[1, width // 3] = poison
    results = [jk.rmsnorm_quant(x, weight), jk.rmsnorm_quant(x), jk.fused_add_rmsnorm_quant(x, x * 0, weight)]
    for out, scale in results:
        assert scale.isnan().flatten().tolist() == out.float().isnan().all(-1).tolist() == [False, True, False]
    weight[0] = math.nan
    assert jk.rmsnorm_quant(x, weight)[1].isnan().all()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_weight_that_is_not_finite_shows_in_its_group_alone(device, poison):
    x, weight = randn(1, 96, device=device), torch.ones(96, device=device)
    weight[40] = poison
    assert jk.rmsnorm_quant(x, weight, group_size=32)[1].isnan().tolist() == [[False, True, False]]


def test_rows_of_no_width_get_a_valid_scale(device):
    scales = torch.full((3, 1), math.nan, device=device)
    jk.rmsnorm_quant(randn(3, 0, device=device), randn(0, device=device), eps=0, scale_out=scales)
    assert torch.equal(scales, torch.full_like(scales, 1e-12))


def test_a_row_of_zeros_quantises_to_zeros(device):
    out, scale = jk.rmsnorm_quant(torch.zeros(2, 64, dtype=BF16, device=device), torch.ones(64, device=device))
    assert not out.float().any() and (scale > 0).all()
