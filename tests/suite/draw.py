"""What the ops' random cases share. `m` is a Maker."""

import torch

BF16, FLOAT8 = torch.bfloat16, torch.float8_e4m3fn
HALVES = (BF16, torch.float16)
FLOATS = (*HALVES, torch.float32)
ANY = (BF16, FLOAT8, torch.float32, torch.int64)
TABLE_ROWS = 50


def randn(*shape, device, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def weight(m, size, dtype):
    return m.normal((size,), m.pick(dtype, torch.float32), mean=1, std=0.5)


def rotary_dim(m, head_dim):
    return m.pick(head_dim, head_dim, 32, head_dim - 16, 2 * m.random.randint(1, head_dim // 2))


def leading(m):
    return m.pick((m.tokens,), (m.tokens,), (2, m.tokens), (m.tokens, 3), (2, m.tokens, 3), (2, 2, 2, m.tokens, 2, 2))


def heads(m, leading, count, dim, dtype, flat):
    return m.normal((*leading, count * dim) if flat else (*leading, count, dim), dtype)
