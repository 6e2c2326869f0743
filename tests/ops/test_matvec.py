"""The one-token product of `patch`, against float64. It is no public op, so the common suite does not run it."""

import pytest
import torch
from torch.nn import functional

from jit_kernel.ops.matvec import GATED_OPS, matvec

from ..suite.draw import randn
from ..suite.harness import assert_accurate
from ..suite.maker import LAYOUTS, Maker, identical

GATES = {
    "silu_and_mul": functional.silu,
    "gelu_and_mul": functional.gelu,
    "gelu_tanh_and_mul": lambda x: functional.gelu(x, approximate="tanh"),
}


def check_case(seed, device, layout, shape=None):
    m = Maker(seed, device, layout)
    dtype, ones = m.pick(torch.bfloat16, torch.float16), [1] * m.pick(0, 1, 2)
    rows, width = shape or (m.pick(37, 64, 130), m.pick(1, 8, 100, 256, 1032, 2309))
    x, out = m.normal([*ones, width], dtype), m.normal([*ones, rows], dtype)
    layers = [(m.normal([rows, width], dtype, std=width**-0.5), m.pick(None, m.normal([rows], dtype))) for _ in "ab"]
    first, up = (functional.linear(*(t if t is None else t.cpu().double() for t in (x, *layer))) for layer in layers)
    if gate := [None, *GATES][seed % 4]:
        matvec(x, out, *layers[0], *layers[1], GATED_OPS.index(gate))
    else:
        matvec(x, out, *layers[0])
    assert_accurate(out, GATES[gate](first) * up if gate else first)
    assert m.unchanged_except([out])
    return out


@pytest.mark.parametrize("seed", range(24))
def test_random_cases_give_the_same_bits_in_any_layout(kernel_device, seed):
    results = [check_case(seed, kernel_device, layout) for layout in LAYOUTS]
    assert all(identical(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3072, 1024), (4096, 14336)])
def test_real_shapes(shape):
    for seed in range(2):
        check_case(seed, "cuda", "dense", shape)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("input", (2, 16)),
        ("input", (1, 8)),
        ("out", (1, 16)),
        ("weight", (16,)),
        ("bias", (1,)),
        ("up_weight", (9, 16)),
    ],
)
def test_what_torch_would_broadcast_or_refuse_is_refused(kernel_device, name, shape):
    shapes = {"input": (1, 16), "out": (1, 8), "weight": (8, 16), "bias": (8,), "up_weight": (8, 16)}
    arguments = {key: randn(*each, device=kernel_device).half() for key, each in shapes.items()}
    matvec(**arguments)
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        matvec(**arguments | {name: randn(*shape, device=kernel_device).half()})
    with pytest.raises(TypeError, match=r"must be .*float16, got float32"):
        matvec(**arguments | {name: arguments[name].float()})
