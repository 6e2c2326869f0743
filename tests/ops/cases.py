"""For each op, a function from a Maker to random valid arguments. An op without one fails the suite."""

import math

import torch

from jit_kernel.checks.heads import HEAD_DIMS

from .maker import Tokens

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
FLOAT8 = torch.float8_e4m3fn
ANY = (torch.bfloat16, FLOAT8, torch.float32, torch.int64)
TABLE_ROWS = 50


def _weight(m, size, dtype):
    return m.normal((size,), m.pick(dtype, torch.float32), mean=1, std=0.5)


def _rotary_dim(m, head_dim):
    return m.pick(head_dim, head_dim, 32, head_dim - 16, 2 * m.random.randint(1, head_dim // 2))


def _leading(m):
    return m.pick((m.tokens,), (m.tokens,), (2, m.tokens), (m.tokens, 3), (2, m.tokens, 3), (2, 2, 2, m.tokens, 2, 2))


def _heads(m, leading, heads, dim, dtype, flat):
    return m.normal((*leading, heads * dim) if flat else (*leading, heads, dim), dtype)


def fused_qk_norm_rope(m, head_dim=None):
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
        "q_weight": _weight(m, head_dim, dtype),
        "k_weight": _weight(m, head_dim, dtype),
        "base": m.pick(10000, 1e6, 5e6),
        "is_neox": m.pick(True, False),
        "position_ids": m.indices((m.tokens,), *m.pick((0, 4096), (-(2**31), 2**31))),
        "factor": factor,
        "low": low,
        "high": high,
        "attention_factor": m.pick(1, 1.25),
        "rotary_dim": m.pick(None, _rotary_dim(m, head_dim)),
    }


def _kv_store(m, leading, heads, dim, dtype, flat):
    cache_dtype, tokens = m.pick(dtype, FLOAT8), math.prod(leading)
    pages = m.pick((tokens + 3,), (tokens // 3 + 1, 3))
    cache_is_flat = m.pick(True, False) and len(pages) == 1
    store = {
        "v": _heads(m, leading, heads, dim, dtype, flat),
        "k_cache": _heads(m, pages, heads, dim, cache_dtype, cache_is_flat),
        "v_cache": _heads(m, pages, heads, dim, cache_dtype, cache_is_flat),
        # Some are negative and some past the end.
        "slots": m.index(torch.randperm(math.prod(pages) + 2, generator=m.generator)[:tokens] - 1, leading),
    }
    for name in ("k_scale", "v_scale") if cache_dtype == FLOAT8 else ():
        if (shape := m.pick(None, (), (1,), (heads,))) is not None:
            store[name] = m.normal(shape, torch.float32, mean=m.pick(0.5, 0.003), std=0.0003)
    return store


def qk_norm_rope(m, head_dim=None):
    dtype, head_dim = m.dtype(*HALVES), head_dim or m.pick(*HEAD_DIMS)
    leading, flat, rotary_dim = m.pick((m.tokens,), (2, m.tokens)), m.pick(True, False), _rotary_dim(m, head_dim)
    (q_heads, kv_heads), axes, norm = m.pick((8, 2), (5, 1), (3, 3)), m.pick((), (), (3,)), m.pick(True, True, False)
    arguments = {
        "q": _heads(m, leading, q_heads, head_dim, dtype, flat),
        "k": _heads(m, leading, kv_heads, head_dim, dtype, flat),
        "positions": m.indices((*axes, *leading), 0, TABLE_ROWS),
        "cos_sin_cache": m.normal((TABLE_ROWS, rotary_dim), m.pick(dtype, torch.float32)),
        "head_dim": head_dim if flat else None,
        "is_neox": m.pick(True, False),
        "norm": norm,
        "eps": m.pick(1e-6, 0.1),
        "weight_offset": m.pick(0.0, 1.0),
        "axis_map": m.indices((rotary_dim // 2,), 0, 3) if axes else None,
    }
    for name in ("q_weight", "k_weight"):
        arguments[name] = _weight(m, head_dim, dtype) if norm and m.pick(True, True, False) else None
    return arguments | (_kv_store(m, leading, kv_heads, head_dim, dtype, flat) if m.pick(True, True, False) else {})


def _norm_input(m, width):
    dtype = m.dtype(*FLOATS)
    width = width or m.pick(1, 8, 64, 111, 128, 769, 1024, 4096, 5125, 7168, 16384, 20001, m.random.randint(1, 9000))
    shape = (*(_leading(m) if width < 2000 else (m.tokens,)), width)
    return {"input": m.normal(shape, dtype), "weight": _weight(m, width, dtype), "eps": m.pick(1e-6, 0.1)}, shape


def rmsnorm(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | {"out": m.normal(shape, arguments["input"].dtype)}


def fused_add_rmsnorm(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | {"residual": m.normal(shape, arguments["input"].dtype)}


def _quantized(m, shape):
    if m.pick(True, False):
        return {"out": m.normal(shape, FLOAT8), "scale": None, "scale_out": m.normal((*shape[:-1], 1), torch.float32)}
    scale = m.normal(m.pick((), (1,)), torch.float32, mean=m.pick(0.5, 0.003), std=0.0003)
    return {"out": m.normal(shape, FLOAT8), "scale": scale}


def rmsnorm_quant(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | _quantized(m, shape)


def fused_add_rmsnorm_quant(m, width=None):
    arguments, shape = _norm_input(m, width)
    return arguments | _quantized(m, shape) | {"residual": m.normal(shape, arguments["input"].dtype)}


def silu_and_mul(m, halves=2):
    dtype, leading, width = m.dtype(*FLOATS), _leading(m), m.pick(1, 8, 24, 256, 1000, 3420, m.random.randint(1, 600))
    return {"input": m.normal((*leading, halves * width), dtype, std=2), "out": m.normal((*leading, width), dtype)}


def gelu_quick(m):
    return silu_and_mul(m, halves=1)


gemma_rmsnorm, gemma_fused_add_rmsnorm = rmsnorm, fused_add_rmsnorm
gelu_and_mul = gelu_tanh_and_mul = silu_and_mul


def rotary_embedding(m):
    dtype, size = m.dtype(*FLOATS), m.pick(33, 40, 64, 80, 128, 128, 1200)
    leading = m.pick((m.tokens,), (2, m.tokens))
    return {
        "positions": m.indices(leading, 0, TABLE_ROWS),
        "query": _heads(m, leading, m.pick(4, 5), size, dtype, m.pick(True, False)),
        "key": _heads(m, leading, m.pick(1, 2), size, dtype, m.pick(True, False)) if m.pick(1, 1, 0) else None,
        "head_size": size,
        "cos_sin_cache": m.normal((TABLE_ROWS, _rotary_dim(m, size) // 2 * 2), m.pick(dtype, torch.float32)),
        "is_neox": m.pick(True, False),
    }


def _by_token(m, shape, table_shape):
    dtype = m.dtype(*FLOATS)
    table_dtype = m.pick(dtype, torch.float32)
    tables = {name: m.normal(table_shape, table_dtype) for name in ("cos", "sin")}
    return {"x": m.normal(shape, dtype), **tables, "out": m.normal(shape, dtype)}


def apply_rotary_embedding(m):
    dim, (interleaved, step) = m.pick(2, 30, 64, 128, 1200), m.pick((False, 2), (True, 2), (True, 1))
    shape = (*m.pick((), (2,)), m.tokens, m.pick(1, 3, 4), dim)
    return _by_token(m, shape, (m.tokens, dim // step)) | {"interleaved": interleaved}


def apply_rotary_emb(m):
    dim = m.pick(2, 30, 64, 128, 1200)
    return _by_token(m, (m.pick(1, 2), m.tokens, m.pick(1, 3, 4), dim), m.pick((m.tokens, dim), (1, m.tokens, 1, dim)))


def concat_mla_k(m):
    dtype, heads, (nope, rope) = m.dtype(*ANY), m.pick(1, 8, 13), m.pick((128, 64), (128, 64), (5, 3), (6, 10))
    shapes = {"k": (heads, nope + rope), "k_nope": (heads, nope), "k_rope": (1, rope)}
    return {name: m.raw((m.tokens, *shape), dtype) for name, shape in shapes.items()}


def concat_mla_absorb_q(m):
    dtype, leading, (a, b) = m.dtype(*ANY), _leading(m), m.pick((512, 64), (512, 64), (5, 3), (6, 10))
    return {name: m.raw((*leading, width), dtype) for name, width in (("a", a), ("b", b), ("out", a + b))}


def copy_to_gpu_no_ce(m):
    dtype, count = m.dtype(torch.int32, *ANY), m.pick(1, 63, 64, 256, 1009, 8192)
    shape = (Tokens(count if m.tokens else 0),)
    return {"input": m.raw(shape, dtype, contiguous=True, device="cpu"), "output": m.raw(shape, dtype, contiguous=True)}
