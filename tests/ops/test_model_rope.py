"""The QK norm + RoPE of `patch`, against float64. It is no public op, so the common suite does not run it."""

import pytest
import torch

from jit_kernel.ops.heads import HEAD_DIMS
from jit_kernel.ops.model_rope import OP

from ..suite import draw
from ..suite.harness import assert_accurate
from ..suite.maker import LAYOUTS, Maker, identical


def exact(x, weight, cos, sin, is_neox, by_value, norm, across_heads, offset):
    x, cos, sin = x.cpu().double(), cos.cpu().double()[:, :, None], sin.cpu().double()[:, :, None]
    if norm:
        x = x / (x.square().mean((2, 3) if across_heads else 3, keepdim=True) + 0.01).sqrt()
        x = x if weight is None else x * (weight.cpu().double() + offset).view(-1, x.shape[3])
    pairs = torch.arange(cos.shape[-1] // (1 + by_value))
    a, b = (pairs, pairs + len(pairs)) if is_neox else (2 * pairs, 2 * pairs + 1)
    of_a, of_b = (a, b) if by_value else (pairs, pairs)
    y = x.clone()
    y[..., a] = x[..., a] * cos[..., of_a] - x[..., b] * sin[..., of_a]
    y[..., b] = x[..., b] * cos[..., of_b] + x[..., a] * sin[..., of_b]
    return y


def check_case(seed, device, layout, tokens=None):
    m = Maker(seed, device, layout, tokens=tokens)
    # Few enough variants to emulate.
    head_dim, dtype = (m.pick(*HEAD_DIMS), m.pick(*draw.HALVES)) if device == "cuda" else (96, torch.bfloat16)
    batch, (is_neox, by_value, across_heads) = m.pick(1, 3), (bool(seed >> bit & 1) for bit in range(3))
    norm, offset = across_heads or m.pick(True, False), m.pick(0.0, 1.0)
    shape = (m.pick(1, batch), m.tokens, draw.rotary_dim(m, head_dim) // (2 - by_value))
    cos, sin = (m.normal(shape, kind) for kind in [m.pick(dtype, torch.float32)] * 2)
    parts = [m.normal((batch, m.tokens, m.pick(1, 2, 5, 8), head_dim), dtype) for _ in "qk"]
    outs = [m.normal(part.shape, dtype) for part in parts]
    widths = [part.shape[2] * head_dim if across_heads else head_dim for part in parts]
    weights = [m.pick(None, draw.weight(m, width, dtype)) if norm else None for width in widths]
    OP.routes[False](*parts, cos, sin, *outs, is_neox, by_value, norm, across_heads, 0.01, *weights, offset)
    for part, weight, out in zip(parts, weights, outs, strict=True):
        assert_accurate(out, exact(part, weight, cos, sin, is_neox, by_value, norm, across_heads, offset))
    assert m.unchanged_except(outs)
    return outs


@pytest.mark.parametrize("seed", range(32))
def test_random_cases_give_the_same_bits_in_any_layout(device, seed):
    results = [check_case(seed, device, layout) for layout in LAYOUTS]
    assert all(all(map(identical, result, results[0])) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_prefill(seed):
    check_case(seed, "cuda", "dense", tokens=3000)


@pytest.mark.parametrize("shape", [(2, 3, 64), (1, 2, 64), (1, 3, 66), (3, 64)])
def test_angles_that_do_not_fit_are_refused(device, shape):
    q, cos = draw.randn(1, 3, 2, 64, device=device), draw.randn(*shape, device=device)
    with pytest.raises(ValueError, match="cos must have shape"):
        OP.routes[False](q, None, cos, cos, torch.empty_like(q), None, True, True, False, False, 0.0, None, None, 0.0)
