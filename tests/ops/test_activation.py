"""The activations: random cases and float64 oracles for the common suite, and known answers."""

import pytest
import torch

import jit_kernel as jk

from ..suite import draw
from ..suite.draw import BF16, FLOATS, randn
from ..suite.harness import assert_accurate, check, describe, expected
from ..suite.maker import identical


def _rows(m, halves):
    dtype, leading, width = (
        m.dtype(*FLOATS),
        draw.leading(m),
        m.pick(1, 8, 24, 256, 1000, 3420, m.random.randint(1, 600)),
    )
    return {"input": m.normal((*leading, halves * width), dtype, std=2), "out": m.normal((*leading, width), dtype)}


def silu_and_mul_case(m):
    if m.pick(True, True, False):
        return _rows(m, halves=2)
    arguments = _rows(m, halves=1)
    return arguments | {"up": m.normal(m.shape_of(arguments["input"]), arguments["input"].dtype)}


def gelu_quick_case(m):
    return _rows(m, halves=1)


def _gated(input, up, activation):
    gate, up = input.double().chunk(2, dim=-1) if up is None else (input.double(), up.double())
    return {"out": activation(gate) * up}


def silu_and_mul_oracle(input, up=None, **_):
    return _gated(input, up, lambda x: x / (1 + (-x).exp()))


def gelu_and_mul_oracle(input, up=None, **_):
    return _gated(input, up, lambda x: x * torch.special.ndtr(x))


def gelu_tanh_and_mul_oracle(input, up=None, **_):
    return _gated(input, up, lambda x: torch.nn.functional.gelu(x, approximate="tanh"))


def gelu_quick_oracle(input, **_):
    return {"out": input.double() / (1 + (-1.702 * input.double()).exp())}


describe(
    "silu_and_mul",
    silu_and_mul_case,
    silu_and_mul_oracle,
    bad=[
        ("input", lambda a: a["input"][..., 1:]),
        ("out", lambda a: a["input"].chunk(2, -1)[1]),
        ("out", lambda a: torch.cat([a["out"]] * 2, -1)),
        ("up", lambda a: a["input"][..., 1:]),
    ],
)
describe("gelu_and_mul", silu_and_mul_case, gelu_and_mul_oracle)
describe("gelu_tanh_and_mul", silu_and_mul_case, gelu_tanh_and_mul_oracle)
describe("gelu_quick", gelu_quick_case, gelu_quick_oracle)


def test_silu_with_a_second_half_that_is_not_aligned(device):
    x = torch.ones(2, 6840, dtype=BF16, device=device)
    x[:, 3420:] = 2
    assert identical(jk.silu_and_mul(x), torch.full((2, 3420), 1.462, dtype=BF16))


@pytest.mark.gpu
@pytest.mark.big
def test_silu_on_a_huge_batch():
    x = torch.randn(65536, 34816, dtype=BF16, device="cuda")
    assert_accurate(jk.silu_and_mul(x)[[0, -1]], expected("silu_and_mul", {"input": x[[0, -1]]})["out"])
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_activations_in_the_tails(device, name, dtype):
    for gate in (torch.linspace(-4, -3, 256), torch.linspace(-1e-3, 1e-3, 256), torch.linspace(-6e4, 6e4, 256)):
        x = torch.cat([gate, torch.ones(256)]).to(device, dtype)
        check(name, input=x, out=x.new_empty(256))


def test_a_gated_activation_may_overwrite_its_gates(device):
    x = randn(5, 128, device=device)
    check("silu_and_mul", input=x, out=x[:, :64])


@pytest.mark.parametrize("over", [0, 1])
def test_two_projections_in_place(device, over):
    both = randn(5, 192, device=device)[:, :64], randn(5, 64, device=device)
    check("silu_and_mul", input=both[0], up=both[1], out=both[over])
