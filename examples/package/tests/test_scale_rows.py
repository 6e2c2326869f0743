"""Runs on a GPU if there is one, and else under emulation."""

import contextlib

import pytest
import torch
from scale_rows import scale_rows_

from jit_kernel import testing


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_row_is_scaled(dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, scales = torch.randn(3, 200, dtype=dtype, device=device), torch.randn(3, dtype=dtype, device=device)
    wanted = x * scales[:, None]
    with contextlib.nullcontext() if x.is_cuda else testing.emulate():
        assert torch.equal(scale_rows_(x, scales), wanted)
