"""The gated RMSNorm: a random case and a float64 oracle for the common suite, and known answers."""

import pytest
import torch

from ..suite import draw, exact
from ..suite.draw import FLOATS, randn
from ..suite.harness import Call, check, describe


def gated_rmsnorm_case(m, width=None):
    arguments, shape, dtype = draw.norm_input(m, width)
    return arguments | {
        "gate": m.normal(shape, m.pick(dtype, dtype, torch.float32), std=2),
        "weight": m.pick(None, arguments["weight"], arguments["weight"]),
        "activation": m.pick("silu", "sigmoid"),
        "out": m.normal(shape, dtype),
    }


def gated_rmsnorm_oracle(input, gate, weight=None, eps=1e-6, activation="silu", **_):
    opening = (gate.double() if activation == "silu" else 1) / (1 + (-gate.double()).exp())
    return {"out": exact.norm(input.double(), exact.gain(weight), eps) * opening}


describe(
    "gated_rmsnorm",
    gated_rmsnorm_case,
    gated_rmsnorm_oracle,
    bad=[("gate", lambda a: a["gate"][..., 1:]), ("gate", lambda a: None), ("activation", lambda a: "gelu")],
)


@pytest.mark.parametrize("width", [128, 4097, 8192, 16392])
def test_widths(device, width):
    for seed, dtype in enumerate(FLOATS):
        Call("gated_rmsnorm", seed, device, "sliced", {"width": width}, tokens=2, dtype=dtype).check()


@pytest.mark.parametrize("over", ["input", "gate"])
def test_heads_of_one_projection_in_place(device, over):
    x, gate = randn(5, 4, 256, device=device).chunk(2, dim=-1)
    check("gated_rmsnorm", input=x, gate=gate, out={"input": x, "gate": gate}[over])


def test_gates_far_from_zero(device):
    x, gate = torch.ones(1, 8, device=device), torch.tensor([[-1e4, -100, -20, -1, 0, 1, 100, 1e4]], device=device)
    for activation in ("silu", "sigmoid"):
        check("gated_rmsnorm", input=x, gate=gate, activation=activation, out=torch.empty_like(x))
