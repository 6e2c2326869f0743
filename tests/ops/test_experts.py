"""The router and the sum of a mixture of experts, against float64."""

import pytest
import torch

from jit_kernel.ops.decode.experts import COMBINE, ROUTE

from ..suite.harness import assert_accurate
from ..suite.maker import Maker
from .test_matvec import exact


def check_case(seed, device, layout="dense"):
    m = Maker(seed, device)
    dtype, tokens, count = m.pick(torch.bfloat16, torch.float16), m.pick(1, 5, 20), m.pick(2, 8, 33, 128, 512)
    slots, renormalises, width = min(count, m.pick(1, 2, 8, 11, 32)), m.pick(False, True), m.pick(8, 130, 300)
    logits = m.place(
        (torch.randn(tokens, count, generator=m.generator) * 8).round().add(0.0).div(4).to(dtype), [tokens, count]
    )
    shares = m.normal([tokens, slots], m.pick(dtype, torch.float32))
    chosen = m.raw([tokens, slots], torch.int64)
    ROUTE.routes[False](logits, shares, chosen, renormalises)
    wanted, order = (each[:, :slots] for each in exact(logits).softmax(1).sort(descending=True, stable=True))
    assert torch.equal(chosen.cpu(), order)  # among many ties
    assert_accurate(shares, wanted / wanted.sum(1, keepdim=True) if renormalises else wanted)

    parts, out = m.normal([tokens, slots, width], dtype), m.normal([tokens, width], dtype)
    residual = m.pick(None, m.normal([tokens, width], dtype))
    COMBINE.routes[False](parts, shares, out, residual)
    assert_accurate(
        out, (exact(parts) * exact(shares)[..., None]).sum(1) + (0 if residual is None else exact(residual))
    )
    assert m.unchanged_except([shares, chosen, out])


@pytest.mark.parametrize("seed", range(20))
def test_random_cases(kernel_device, seed):
    check_case(seed, kernel_device)


def test_logits_that_are_nan_still_choose_experts_that_exist(kernel_device):
    logits = torch.full((2, 40), torch.nan, dtype=torch.float16, device=kernel_device)
    logits[1] = -logits[1]
    shares, chosen = logits.new_empty(2, 4), torch.full((2, 4), -1, device=kernel_device)
    ROUTE.routes[False](logits, shares, chosen, True)
    assert ((chosen >= 0) & (chosen < 40)).all() and shares.isnan().all()
