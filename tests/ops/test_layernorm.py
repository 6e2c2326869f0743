"""LayerNorm: random cases and float64 oracles for the common suite, and known answers."""

import pytest
import torch
import torch.nn.functional as F

import jit_kernel as jk

from ..slow import mostly_slow
from ..suite import draw, exact
from ..suite.draw import BF16, randn
from ..suite.harness import Call, check, describe
from ..suite.maker import identical


def _operands(m, width):
    arguments, shape, dtype = draw.norm_input(m, width)
    vectors = {name: draw.weight(m, shape[-1], dtype) if m.pick(True, False) else None for name in ("weight", "bias")}
    return arguments | vectors | draw.modulation(m, shape, dtype, "scale", "shift"), shape, dtype


def layernorm_case(m, width=None):
    arguments, shape, dtype = _operands(m, width)
    return arguments | {"out": m.normal(shape, dtype)}


def fused_add_layernorm_case(m, width=None):
    arguments, shape, dtype = _operands(m, width)
    return arguments | draw.gated_residual(m, shape, dtype)


def layernorm_oracle(input, weight=None, bias=None, eps=1e-6, scale=None, shift=None, **_):
    weight, bias = (None if each is None else each.double() for each in (weight, bias))
    return {"out": exact.modulate(F.layer_norm(input.double(), input.shape[-1:], weight, bias, eps), scale, shift)}


def fused_add_layernorm_oracle(**arguments):
    return exact.after_add(layernorm_oracle, **arguments)


BAD = [
    ("bias", lambda a: a["input"].new_ones(a["input"].shape[-1] + 1)),
    ("scale", lambda a: a["input"].new_ones(5, a["input"].shape[-1])),
    ("shift", lambda a: a["input"].new_ones(())),
]
describe("layernorm", layernorm_case, layernorm_oracle, bad=BAD)
describe(
    "fused_add_layernorm",
    fused_add_layernorm_case,
    fused_add_layernorm_oracle,
    bad=[*BAD, ("residual_out", lambda a: a["input"]), ("gate", lambda a: a["input"][None])],
)


@pytest.mark.parametrize("name", ["layernorm", "fused_add_layernorm"])
@pytest.mark.parametrize("width", mostly_slow([111, 3072, 4097, 5120, 16392, 131075], every=3))
def test_widths(device, name, width):
    for seed, dtype in draw.seeds_and_floats(device, width):
        Call(name, seed, device, "sliced", {"width": width}, tokens=2, dtype=dtype).check()


@pytest.mark.parametrize("width", [64, 3072, 3075, 20000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_rows_whose_mean_is_a_thousand_times_their_spread(device, width, dtype):
    x = (randn(4, width, device=device, dtype=torch.float32) + 1000).to(dtype)
    check("layernorm", input=x, out=torch.empty_like(x))


@pytest.mark.parametrize("width", [24, 3072, 3075])
def test_a_constant_row_gives_the_shift(device, width):
    x, shift = torch.full((2, width), 777.7, device=device), randn(width, device=device, dtype=torch.float32)
    torch.testing.assert_close(jk.layernorm(x, shift=shift), shift.expand_as(x), rtol=0, atol=1e-6)


def test_slices_of_one_modulation_tensor_and_a_float32_residual(device):
    x, residual = randn(2, 5, 256, device=device), randn(2, 5, 256, device=device, dtype=torch.float32) * 3
    gate, scale, shift = randn(2, 3, 256, device=device, dtype=torch.float32).chunk(3, dim=1)
    check("fused_add_layernorm", input=x, residual=residual, gate=gate, scale=scale, shift=shift)


@pytest.mark.parametrize("name", ["fused_add_layernorm", "fused_add_rmsnorm"])
def test_with_outputs_the_inputs_are_only_read(device, name):
    x = randn(1, 64, device=device).expand(3, 64)
    out, total = torch.empty(2, 3, 64, dtype=BF16, device=device)
    for _ in range(2):  # the second call is native
        check(name, input=x, residual=x, weight=None, eps=1e-6, out=out, residual_out=total)
    assert x._version == 0 and identical(total, x + x)
