"""QK norm and RoPE on a packed QKV: random cases and float64 oracles for the common suite, and known answers."""

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops.heads import HEAD_DIMS

from ..slow import mostly_slow
from ..suite import draw, exact
from ..suite.draw import BF16, HALVES, randn
from ..suite.harness import Call, assert_accurate, check, describe, expected
from ..suite.maker import identical


def fused_qk_norm_rope_case(m, head_dim=None):
    dtype, head_dim = m.dtype(*HALVES), head_dim or m.pick(*HEAD_DIMS)
    q, k, v = m.pick((8, 2, 2), (5, 1, 1), (3, 3, 0), (1, 0, 2))
    factor, low, high = m.pick((1, 0, 0), (1.0, 3, 9), (4.0, 7, 20), (16, 2.5, 2.5))
    return {
        "qkv": m.normal((m.tokens, (q + k + v) * head_dim), dtype),
        "num_heads_q": q,
        "num_heads_k": k,
        "num_heads_v": v,
        "head_dim": head_dim,
        "eps": m.pick(1e-6, 0.1),
        "q_weight": draw.weight(m, head_dim, dtype),
        "k_weight": draw.weight(m, head_dim, dtype),
        "base": m.pick(10000, 1e6, 5e6),
        "is_neox": m.pick(True, False),
        "position_ids": m.indices((m.tokens,), *m.pick((0, 4096), (-(2**31), 2**31))),
        "factor": factor,
        "low": low,
        "high": high,
        "attention_factor": m.pick(1, 1.25),
        "rotary_dim": m.pick(None, draw.rotary_dim(m, head_dim)),
    }


def fused_qk_norm_rope_oracle(
    qkv, num_heads_q, num_heads_k, head_dim, eps, q_weight, k_weight, base, is_neox, position_ids, factor, low, high,
    attention_factor, rotary_dim, **_,
):  # fmt: skip
    size, rates = rotary_dim or head_dim, []
    for i in range(size // 2):
        mix = min(max((i - low) / (high - low or 0.001), 0), 1) if factor != 1 else 0
        rates.append(base ** (-2 * i / size) * (1 - mix + mix / factor))
    angle = position_ids.double()[:, None] * torch.tensor(rates, dtype=torch.float64)
    turn = attention_factor * torch.complex(angle.cos(), angle.sin())
    heads = exact.heads(qkv, qkv.shape[:1], head_dim)
    for part, weight in ((slice(num_heads_q), q_weight), (slice(num_heads_q, num_heads_q + num_heads_k), k_weight)):
        heads[:, part] = exact.turn(exact.norm(heads[:, part], weight.double(), eps), turn, is_neox)
    return {"qkv": heads.flatten(1)}


describe(
    "fused_qk_norm_rope",
    fused_qk_norm_rope_case,
    fused_qk_norm_rope_oracle,
    bad=[
        ("position_ids", lambda a: a["position_ids"].float()),
        ("position_ids", lambda a: a["position_ids"][1:]),
        ("q_weight", lambda a: a["q_weight"][1:]),
        ("k_weight", lambda a: a["qkv"][0, : a["head_dim"]]),
        ("qkv", lambda a: a["qkv"][:, 1:]),
        ("qkv", lambda a: a["qkv"].float()),
        ("qkv", lambda a: a["qkv"][:1].expand_as(a["qkv"])),
        *(("rotary_dim", lambda a, size=size: size) for size in (0, -2, 31, 514, 2**32 + 32, 32.0)),
        *(("num_heads_q", lambda a, count=count: a["num_heads_q"] + count) for count in (-100, 2**32)),
        ("head_dim", lambda a: 72),
        ("base", lambda a: 0),
        ("factor", lambda a: -1.0),
        ("eps", lambda a: -1e-6),
    ],
)


def fused_arguments(device, tokens, dtype=BF16, **changes):
    weights = randn(2, 128, device=device, dtype=dtype)
    return {
        "qkv": randn(tokens, 8 * 128, device=device, dtype=dtype),
        **{"num_heads_q": 4, "num_heads_k": 2, "num_heads_v": 2, "head_dim": 128, "eps": 1e-6},
        **{"q_weight": weights[0], "k_weight": weights[1], "base": 1e6, "is_neox": True},
        "position_ids": torch.arange(tokens, device=device) * 37,
        **{"factor": 1.0, "low": 0, "high": 0, "attention_factor": 1.0, "rotary_dim": None},
    } | changes


@pytest.mark.parametrize(("position", "turned"), [(131071, (-0.817983, -0.575242)), (1048575, (0.788042, -0.615621))])
def test_a_unit_vector_at_far_positions(device, position, turned):
    qkv = torch.zeros(1, 64, dtype=torch.float16, device=device)
    qkv[0, 0] = 1
    weight, positions = torch.full((64,), 1 / 8, device=device), torch.tensor([position], device=device)
    jk.fused_qk_norm_rope(qkv, 1, 0, 0, 64, 0, weight, weight, 10000, False, positions, 1, 0, 0, 1)
    assert qkv[0, :2].tolist() == torch.tensor(turned).half().tolist()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("last", [2**17, 2**20, 2**24 + 1, 2**31 - 1])
def test_angles_are_exact_at_any_position(device, dtype, last):
    positions = (last - torch.arange(64, device=device)).int()
    check("fused_qk_norm_rope", **fused_arguments(device, 64, dtype, position_ids=positions))


@pytest.mark.parametrize("rotary_dim", mostly_slow([32, 96, 128], every=3))
@pytest.mark.parametrize("tokens", [1, 8192])
def test_yarn_with_partial_rotary_leaves_v_alone(device, tokens, rotary_dim):
    yarn = {"factor": 4, "low": 5, "high": 12, "attention_factor": 1.138629}
    arguments = fused_arguments(device, tokens, rotary_dim=rotary_dim, **yarn)
    before = arguments["qkv"].clone()
    check("fused_qk_norm_rope", **arguments)
    assert identical(arguments["qkv"][:, 768:], before[:, 768:])
    jk.fused_qk_norm_rope_out(**arguments | {"qkv": before})
    assert identical(arguments["qkv"], before)


def test_position_zero_is_the_plain_norm_whatever_the_factor(device):
    arguments = fused_arguments(device, 1, factor=16, low=3, high=20)
    q = arguments["qkv"][:, :512].view(4, 128)
    wanted = expected("rmsnorm", {"input": q, "weight": arguments["q_weight"], "eps": 1e-6})["out"]
    jk.fused_qk_norm_rope(**arguments)
    assert_accurate(q, wanted)


def test_layers_may_alternate_between_many_bases(device):
    for base in [1e4, 1e5, 1e6, 2e6, 3e6, 4e6, 1e4, 4e6, 0.5]:
        check("fused_qk_norm_rope", **fused_arguments(device, 5, base=base))


@pytest.mark.parametrize("name", ["fused_qk_norm_rope", "qk_norm_rope"])
@pytest.mark.parametrize("head_dim", mostly_slow(HEAD_DIMS, every=3))
def test_every_head_size(device, name, head_dim):
    for seed in range(16) if device == "cuda" else range(1, 4):
        Call(name, seed, device, "sliced", {"head_dim": head_dim}, tokens=300 if seed % 4 == 0 else None).check()
