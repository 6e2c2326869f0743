"""The gated delta rule, against float64."""

import pytest
import torch
from torch.nn import functional

from jit_kernel.ops.decode.delta_rule import OP

from ..slow import mostly_slow
from ..suite.maker import Maker
from .test_matvec import assert_close, exact

SIZES = [(128, 128, torch.float16), (16, 24, torch.bfloat16), (96, 192, torch.bfloat16), (256, 128, torch.float16)]


def check_case(seed, device, layout="dense"):
    m = Maker(seed, device)
    key_dim, value_dim, dtype = SIZES[seed % (4 if device == "cuda" else 2)]
    batch, tokens, key_heads, group = m.pick(1, 2), m.pick(1, 1, 5, 19), m.pick(1, 2), m.pick(1, 2)
    heads, normalises, is_sigmoid = key_heads * group, m.pick(True, True, False), m.pick(False, True)
    # As a convolution leaves them, with the tokens last.
    q, k = (m.normal([batch, key_heads, key_dim, tokens], dtype, std=key_dim**-0.5).permute(0, 3, 1, 2) for _ in "qk")
    v, gate = (m.normal([batch, tokens, heads, value_dim], dtype) for _ in range(2))
    decay, beta = -m.normal(v.shape[:3], torch.float32).abs(), m.normal(v.shape[:3], dtype).sigmoid()
    first = torch.randn(batch, heads, key_dim, value_dim, generator=m.generator).to(device)
    state = m.pick(None, first.clone())
    new_state = m.pick(None, first.clone(), state)
    gate, gain = m.pick((None, None), (gate, m.normal([value_dim], dtype)))
    out = v.new_empty(v.shape)
    OP.routes[False](q, k, v, decay, beta, state, out, new_state, normalises, gate, gain, 0.01, is_sigmoid, False)

    q, k = (exact(each).repeat_interleave(group, 2) for each in (q, k))
    if normalises:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    memory, results = exact(first) * (state is not None), []
    for at in range(tokens):
        key, share = k[:, at, :, :, None], exact(beta)[:, at, :, None, None]
        forgetting = torch.eye(key_dim) - share * key @ key.mT
        memory = exact(decay)[:, at, :, None, None].exp() * forgetting @ memory + share * key * exact(v)[:, at, :, None]
        results.append((memory.mT @ q[:, at, :, :, None])[..., 0] / key_dim**0.5)
    wanted = torch.stack(results, 1)
    if gate is not None:
        opening = (torch.sigmoid if is_sigmoid else functional.silu)(exact(gate))
        wanted = functional.rms_norm(wanted, [value_dim], exact(gain), 0.01) * opening
    assert_close(out, wanted)
    assert m.unchanged_except()
    if new_state is not None:
        torch.testing.assert_close(exact(new_state), memory, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", mostly_slow(range(12), every=3))
def test_random_cases(kernel_device, seed):
    check_case(seed, kernel_device)
