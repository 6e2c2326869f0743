import pytest
import torch
from softcap import can_use_softcap, softcap


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1, 1000, 70_001])
def test_it_agrees_with_float64(kernel_device, dtype, size):
    x = 50 * torch.randn(size, dtype=dtype, device=kernel_device)
    assert can_use_softcap(dtype)
    torch.testing.assert_close(softcap(x, 30.0), (30 * torch.tanh(x.double() / 30)).to(dtype))


def test_the_probe_refuses_another_dtype(kernel_device):
    assert not can_use_softcap(torch.float64)
