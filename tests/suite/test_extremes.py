"""At the ends of float32's range, each norm's kernel gives what its reference implementation gives."""

import math

import pytest
import torch

import jit_kernel as jk

from .draw import randn
from .harness import assert_accurate


def qk(ops, x, eps, **options):
    ops.qk_norm_rope(q := x.unflatten(1, (-1, 64)).clone(), None, None, x.new_ones(3, 64), eps=eps, **options)
    return q


def mla(ops, x, eps):
    latent, index = x[:, :128].clone(), torch.arange(3, device=x.device)
    q, weight, table = x.new_ones(3, 1, 64), x.new_ones(64), x.new_ones(3, 64)
    ops.mla_norm_rope_store(q, latent, weight, index, table, torch.empty_like(latent), index, eps=eps)
    return latent[:, :64]


NORMS = {
    "rmsnorm": lambda ops, x, eps: ops.rmsnorm(x, torch.ones_like(x[0]), eps),
    "layernorm": lambda ops, x, eps: ops.layernorm(x, eps=eps),
    "gated": lambda ops, x, eps: ops.gated_rmsnorm(x, torch.ones_like(x), eps=eps),
    "quant": lambda ops, x, eps: ops.rmsnorm_quant(x, torch.ones_like(x[0]), eps=eps)[1],
    "qk": qk,
    "across heads": lambda ops, x, eps: qk(ops, x, eps, norm_across_heads=True),
    "mla": mla,
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("size", "eps"), [(1e-20, 0.0), (0.0, 1e-40), (1e17, 1e-6), (1e30, 1e-6)])
def test_tiny_and_huge_rows(kernel_device, name, size, eps):
    x = randn(3, 768, device=kernel_device) * size
    got, wanted = NORMS[name](jk, x, eps), NORMS[name](jk.reference, x.cpu(), eps)
    torch.testing.assert_close(got.cpu(), wanted, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("width", [100, 768, 5120, 20000])
@pytest.mark.parametrize("size", [3e6, 1e10, 1e24, 1e30])
def test_a_layernorm_of_a_huge_constant_row_is_zero(kernel_device, width, size):
    x = (size * (1 + torch.rand(8, 1))).expand(8, width).contiguous().to(kernel_device)
    assert jk.layernorm(x).abs().max() < 1e-3


@pytest.mark.parametrize("options", [{}, {"group_size": 32}, {"weight_offset": 1.0}])
def test_an_infinite_weight_gives_a_nan_scale(kernel_device, options):
    x, weight = randn(2, 64, device=kernel_device), torch.ones(64, device=kernel_device)
    weight[3] = math.inf
    got, wanted = (ops.rmsnorm_quant(x, weight, **options) for ops in (jk, jk.reference))
    assert got[1][:, 0].isnan().all()
    assert all(torch.equal(a.float().isnan(), b.float().isnan()) for a, b in zip(got, wanted, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [22, 25, 27])
def test_the_widest_float32_rows_are_as_accurate_as_any(bits):
    x = torch.randn(1, 1 << bits, device="cuda") + 1
    centred = x.double() - x.double().mean()
    for got, exact in ((jk.rmsnorm(x, eps=0), x.double()), (jk.layernorm(x, eps=0), centred)):
        exact = exact / exact.square().mean().sqrt()
        assert (got - exact).norm() < 2e-6 * exact.norm()


def test_rows_that_are_summed_in_several_runs(kernel_device):
    x = randn(1, 300_000, device=kernel_device, dtype=torch.float32)
    assert_accurate(jk.rmsnorm(x, eps=0), (x.double() / x.double().square().mean().sqrt()).cpu())


@pytest.mark.gpu
@pytest.mark.big
def test_too_many_rows_for_one_launch():
    x = torch.ones(1, 1, dtype=torch.bfloat16, device="cuda").expand(2**31, 1)
    with pytest.raises(ValueError, match="pass fewer rows in each call"):
        jk.quantize_fp8(x)
