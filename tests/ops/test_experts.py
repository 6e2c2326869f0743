"""The product with experts that are stored transposed, against float64."""

import pytest
import torch

from jit_kernel.ops.decode.experts import OP

from ..suite.maker import Maker
from .test_matvec import assert_close, exact


def check_case(seed, device, layout="dense"):
    m = Maker(seed, device)
    dtype, tokens, count = m.pick(torch.bfloat16, torch.float16), m.pick(1, 1, 3, 11), m.pick(1, 2, 5)
    slots, rows, columns = m.pick(1, 2, 4), m.pick(1, 64, 300, 520), m.pick(8, 64, 136)
    weight = m.normal([count, rows + 2, columns], dtype)[:, :rows]
    x = m.normal([tokens, m.pick(1, slots), rows], dtype).expand(-1, slots, -1)
    chosen = torch.randint(count, (tokens, slots), generator=m.generator)
    out = torch.full((tokens, slots, columns + 8), 7, dtype=dtype, device=device)
    OP.routes[False](x, out[..., :columns], weight, chosen.to(device))
    assert_close(out[..., :columns], (exact(x)[:, :, None] @ exact(weight)[chosen])[:, :, 0])
    assert (out[..., columns:] == 7).all() and m.unchanged_except()


@pytest.mark.parametrize("seed", range(10))
def test_random_cases(kernel_device, seed):
    check_case(seed, kernel_device)
