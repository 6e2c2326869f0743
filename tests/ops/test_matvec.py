"""The one-token product of `patch`, against float64. It is no public op, so the common suite does not run it."""

import pytest
import torch
from torch.nn import functional

from jit_kernel.ops.matvec import GATED_OPS, OP

from ..suite.draw import randn
from ..suite.harness import assert_accurate
from ..suite.maker import LAYOUTS, Maker, identical

GATES = {
    "silu_and_mul": functional.silu,
    "gelu_and_mul": functional.gelu,
    "gelu_tanh_and_mul": lambda x: functional.gelu(x, approximate="tanh"),
}


def matvec(input, out, weight, bias, weight2=None, bias2=None, weight3=None, bias3=None, gate=None):
    OP.routes[False](input, out, weight, bias, weight2, bias2, weight3, bias3, gate)


def check_case(seed, device, layout, shape=None):
    m = Maker(seed, device, layout)
    dtype, ones = m.pick(torch.bfloat16, torch.float16), [1] * m.pick(0, 1, 2)
    rows, width = shape or (m.pick(37, 64, 130), m.pick(1, 8, 100, 256, 1032, 2309))
    x, gate = m.normal([*ones, width], dtype), [None, None, None, *GATES][seed % 6]
    sizes = [rows, rows] if gate else [rows, m.pick(1, 6, 32), m.pick(3, 16)][: seed % 6 + 1]
    layers = [
        (m.normal([size, width], dtype, std=width**-0.5), m.pick(None, m.normal([size], dtype))) for size in sizes
    ]
    parts = [functional.linear(*(t if t is None else t.cpu().double() for t in (x, *layer))) for layer in layers]
    exact = GATES[gate](parts[0]) * parts[1] if gate else torch.cat(parts, -1)
    out = m.normal(exact.shape, dtype)
    matvec(x, out, *(each for layer in layers for each in layer), gate=gate and GATED_OPS.index(gate))
    assert_accurate(out, exact)
    assert m.unchanged_except([out])
    return out


@pytest.mark.parametrize("seed", range(24))
def test_random_cases_give_the_same_bits_in_any_layout(kernel_device, seed):
    results = [check_case(seed, kernel_device, layout) for layout in LAYOUTS]
    assert all(identical(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3072, 1024), (4096, 14336)])
def test_real_shapes(shape):
    for seed in (2, 3):
        check_case(seed, "cuda", "dense", shape)


SHAPES = {"input": (1, 16), "out": (1, 12), "weight": (8, 16), "bias": (8,), "weight2": (4, 16), "bias2": (4,)}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("input", (2, 16)), ("out", (1, 8)), ("weight", (16,)), ("weight2", (4, 8)), ("bias", (1,)), ("bias2", (8,))],
)
def test_what_torch_would_broadcast_or_refuse_is_refused(kernel_device, name, shape):
    arguments = {key: randn(*each, device=kernel_device).half() for key, each in SHAPES.items()}
    matvec(**arguments)
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        matvec(**arguments | {name: randn(*shape, device=kernel_device).half()})
    with pytest.raises(TypeError, match=r"must be .*float16, got float32"):
        matvec(**arguments | {name: arguments[name].float()})
    with pytest.raises(ValueError, match="a gate needs two weights of one shape"):
        matvec(**arguments, gate=0)
