"""The products of a decode step, against float64."""

import pytest
import torch
from torch.nn import functional

from jit_kernel.ops.decode.matvec import GATED_OPS, OP

from ..slow import mostly_slow
from ..suite.draw import randn
from ..suite.harness import assert_accurate
from ..suite.maker import Maker, identical

GATES = {
    "silu_and_mul": functional.silu,
    "gelu_and_mul": functional.gelu,
    "gelu_tanh_and_mul": lambda x: functional.gelu(x, approximate="tanh"),
}


def matvec(**arguments):
    OP.routes[False](*OP.arguments_from(**arguments))


def exact(tensor):
    return None if tensor is None else tensor.cpu().double()


def assert_close(got, wanted, roundings=2):
    """For a result whose operands were rounded once more on the way."""
    assert (exact(got) - wanted).norm() <= roundings * torch.finfo(got.dtype).eps / 2 * wanted.norm()


def dense(m, shape, dtype):
    return m.place(torch.randn(shape, generator=m.generator).to(dtype), shape, contiguous=True)


def check_case(seed, device, layout, shape=None, tokens=None):
    m = Maker(seed, device, "dense" if layout == "dense" else "sliced")  # it takes only aligned rows
    dtype, tokens = m.pick(torch.bfloat16, torch.float16), tokens or m.pick(1, 1, 1, 2, 7, 9, 16)
    rows, width = shape or (m.pick(37, 64, 130), m.pick(8, 104, 256, 1032, 2312))
    x, gate = m.normal([tokens, width], dtype), [None, None, None, *GATES][seed % 6]
    up = dense(m, [tokens, rows], dtype) if gate and seed % 4 == 1 else None
    sizes = (
        [rows] if up is not None else [rows, rows] if gate else [rows, m.pick(1, 6, 32), m.pick(3, 16)][: seed % 6 + 1]
    )
    arguments, normed, parts = {"input": x, "in_step": m.pick(False, True)}, exact(x), []
    if m.pick(False, True):
        arguments |= {"gain": m.normal([width], dtype), "eps": 0.1, "adds_one": m.pick(False, True)}
        normed = functional.rms_norm(normed, [width], exact(arguments["gain"]) + arguments["adds_one"], 0.1)
    for number, size in zip(("", "2", "3"), sizes, strict=False):
        weight, bias = m.normal([size, width], dtype, std=width**-0.5), m.pick(None, m.normal([size], dtype))
        arguments |= {f"weight{number}": weight, f"bias{number}": bias}
        parts.append(functional.linear(normed, exact(weight), exact(bias)))
    if up is not None:
        arguments["up"], parts = up, [parts[0], exact(up)]
    if gate:
        arguments["gate"], parts = GATED_OPS.index(gate), [GATES[gate](parts[0]) * parts[1]]
    if len(parts) == 1 and up is None and m.pick(False, True):
        arguments["residual"] = dense(m, parts[0].shape, dtype)
        parts[0] += exact(arguments["residual"])
    outs = [dense(m, part.shape, dtype) for part in parts]
    matvec(**arguments, **dict(zip(("out", "out2", "out3"), outs, strict=False)))
    check = assert_close if tokens > 1 and "gain" in arguments else assert_accurate
    check(got := torch.cat(outs, 1), torch.cat(parts, 1))
    assert m.unchanged_except(outs)
    return got


@pytest.mark.parametrize("seed", mostly_slow(range(30), every=3))
def test_random_cases_give_the_same_bits_in_any_layout(kernel_device, seed):
    assert identical(*(check_case(seed, kernel_device, layout) for layout in ("dense", "sliced")))


@pytest.mark.parametrize(
    ("tokens", "shape"),
    [
        *((1, shape) for shape in [(5, 4104), (5, 16392), (4099, 64)]),
        pytest.param(1, (4099, 2568), marks=pytest.mark.slow),
        *[(3, (2051, 72)), (11, (4099, 136)), (16, (16389, 72))],
    ],
)
def test_each_tiling(kernel_device, tokens, shape):
    for seed in (0, 3):
        check_case(seed, kernel_device, "dense", shape, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("shape", [(3072, 1024), (5120, 2880), (4096, 14336), (32000, 1152)])
def test_real_shapes(shape, tokens):
    for seed in (2, 3):
        check_case(seed, "cuda", "dense", shape, tokens)


@pytest.mark.parametrize(("tokens", "slots"), [(1, 1), (1, 5), (3, 1), (3, 2), (16, 6)])
def test_each_token_goes_through_its_own_experts(kernel_device, tokens, slots):
    m, dtype = Maker(tokens, kernel_device), torch.bfloat16
    chosen = torch.rand(tokens, 7).argsort(1)[:, :slots].contiguous()
    x, both, down = m.normal([tokens, 72], dtype), m.normal([7, 80, 72], dtype), m.normal([7, 30, 40], dtype)
    inner, out = m.normal([tokens, slots, 40], dtype), m.normal([tokens, slots, 30], dtype)
    gate, up = both.chunk(2, 1)
    matvec(input=x, out=inner, weight=gate, weight2=up, gate=0, experts=chosen.to(kernel_device))
    halves = torch.einsum("tsrw,tw->tsr", exact(both)[chosen], exact(x)).chunk(2, 2)
    assert_accurate(inner, functional.silu(halves[0]) * halves[1])
    matvec(input=inner, out=out, weight=down, experts=chosen.to(kernel_device))
    assert_accurate(out, torch.einsum("tsrw,tsw->tsr", exact(down)[chosen], exact(inner)))
    assert m.unchanged_except([inner, out])


SHAPES = {"input": (2, 16), "out": (2, 8), "weight": (8, 16), "bias": (8,), "gain": (16,), "residual": (2, 8)}


@pytest.mark.parametrize(
    ("name", "shape"), [("out", (2, 4)), ("weight", (8, 8)), ("bias", (1,)), ("gain", (8,)), ("residual", (1, 8))]
)
def test_what_torch_would_broadcast_or_refuse_is_refused(kernel_device, name, shape):
    arguments = {key: randn(*each, device=kernel_device).half() for key, each in SHAPES.items()}
    matvec(**arguments)
    with pytest.raises(ValueError, match="must have shape"):
        matvec(**arguments | {name: randn(*shape, device=kernel_device).half()})
    with pytest.raises(TypeError, match=r"must be .*float16, got float32"):
        matvec(**arguments | {name: arguments[name].float()})
    with pytest.raises(ValueError, match="a gate needs two weights of one shape"):
        matvec(**arguments, gate=0)
    with pytest.raises(ValueError, match="aligned to 16 bytes"):
        matvec(**arguments | {"input": randn(2, 17, device=kernel_device).half()[:, 1:]})
