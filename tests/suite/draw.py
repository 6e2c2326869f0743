"""What the ops' random cases share. `m` is a Maker."""

import math

import torch

from jit_kernel.torch_bridge import gpu

BF16, FLOAT8 = torch.bfloat16, torch.float8_e4m3fn
HALVES = (BF16, torch.float16)
FLOATS = (*HALVES, torch.float32)
ANY = (BF16, FLOAT8, torch.float32, torch.int64)
TABLE_ROWS = 50
NORM_WIDTHS = (111, 769, 2047, 2048, 3584, 4095, 4097, 8192, 16383, 16384, 16392, 131072, 131075)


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


def slots(m, leading, pages):
    """Some are negative and some past the end."""
    return m.index(torch.randperm(math.prod(pages) + 2, generator=m.generator)[: math.prod(leading)] - 1, leading)


def norm_input(m, width=None):
    """The arguments that all norms have, with the input's shape and dtype."""
    dtype = m.dtype(*FLOATS)
    width = width or m.pick(1, 8, 64, 111, 128, 769, 1024, 4096, 5125, 7168, 16384, 20001, m.random.randint(1, 9000))
    shape = (*(leading(m) if width < 2000 else (m.tokens,)), width)
    return {"input": m.normal(shape, dtype), "weight": weight(m, width, dtype), "eps": m.pick(1e-6, 0.1)}, shape, dtype


def modulation(m, shape, dtype, *names):
    """Most of `names`, each broadcast in its own way."""
    dtypes, operands = m.pick((dtype,), (dtype, torch.float32)), {}
    for name in names:
        own = [m.pick(1, size) for size in shape[:-1]][m.pick(0, 0, 1, 9) :]
        operands[name] = m.normal((*own, shape[-1]), m.pick(*dtypes)) if m.pick(True, True, False) else None
    return operands


def gated_residual(m, shape, dtype):
    residual_dtype = m.pick(dtype, dtype, torch.float32)
    return modulation(m, shape, dtype, "gate") | {
        "residual": m.normal(shape, residual_dtype),
        "out": m.normal(shape, dtype) if m.pick(True, False) else None,
        "residual_out": m.normal(shape, residual_dtype) if m.pick(True, False) else None,
    }


def float8_scales(m, shape, group_size, exponents=True):
    """A static scale, or room for computed ones."""
    if not group_size and m.pick(True, False):
        return {"scale": m.normal(m.pick((), (1,)), torch.float32, mean=m.pick(0.5, 0.003), std=0.0003)}
    groups, packed = shape[-1] // (group_size or shape[-1]), exponents and m.pick(True, False)
    size = (*shape[:-1], math.ceil(groups / 4) if packed else groups)
    scale_out = m.raw(size, torch.int32 if packed else torch.float32, any_stride=True)
    return {"scale": None, "scale_out": scale_out, "group_size": group_size}


def seeds_and_floats(device, width):
    """Each dtype is another compile, so under emulation they take turns over the widths."""
    pairs = list(enumerate(FLOATS))
    return [pairs[width % 3]] if device == "cpu" and gpu.is_emulating() else pairs
