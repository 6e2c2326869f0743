"""The MLA norm, RoPE and store: a random case and a float64 oracle for the common suite, and known answers."""

import math

import pytest
import torch

import jit_kernel as jk

from ..suite import draw, exact
from ..suite.draw import BF16, FLOAT8, HALVES, TABLE_ROWS, randn
from ..suite.harness import check, describe
from ..suite.maker import identical


def mla_norm_rope_store_case(m):
    dtype, leading = m.dtype(*HALVES), m.pick((m.tokens,), (m.tokens,), (2, m.tokens))
    rank, rotary_dim = m.pick((512, 64), (512, 64), (512, 64), (256, 32), (64, 256), (128, 24), (1001, 6), (1024, 64))
    cache_dtype, tokens = m.pick(dtype, FLOAT8), math.prod(leading)
    pages = m.pick((tokens + 3,), (tokens // 3 + 1, 3))
    arguments = {
        "q_pe": m.normal((*leading, m.pick(1, 16, 21), rotary_dim), dtype),
        "latent": m.normal((*leading, rank + rotary_dim), dtype),
        "weight": draw.weight(m, rank, dtype) if m.pick(True, True, False) else None,
        "positions": m.indices(leading, 0, TABLE_ROWS),
        "cos_sin_cache": m.normal((TABLE_ROWS, rotary_dim), m.pick(dtype, torch.float32)),
        "cache": m.normal((*pages, *m.pick((), (1,)), rank + rotary_dim), cache_dtype),
        "slots": draw.slots(m, leading, pages),
        "eps": m.pick(1e-6, 0.1),
        "is_neox": m.pick(True, False),
    }
    if cache_dtype == FLOAT8 and m.pick(True, True, False):
        arguments["scale"] = m.normal(m.pick((), (1,)), torch.float32, mean=m.pick(0.5, 0.003), std=0.0003)
    return arguments


def mla_norm_rope_store_oracle(
    q_pe, latent, weight, positions, cos_sin_cache, cache, slots, eps=1e-6, is_neox=False, scale=None, **_
):
    turn, size = exact.table(cos_sin_cache)[positions.long()], q_pe.shape[-1]
    compressed, key = latent.double()[..., None, :-size], latent.double()[..., None, -size:]
    row = torch.cat([exact.norm(compressed, exact.gain(weight), eps), exact.turn(key, turn, is_neox)], -1)
    return {
        "q_pe": exact.turn(q_pe.double(), turn, is_neox),
        "latent": row.squeeze(-2),
        "cache": exact.stored(cache, row, slots, scale),
    }


describe(
    "mla_norm_rope_store",
    mla_norm_rope_store_case,
    mla_norm_rope_store_oracle,
    bad=[
        ("q_pe", lambda a: a["q_pe"][..., 2:]),
        ("latent", lambda a: a["latent"][..., : a["q_pe"].shape[-1]]),
        ("weight", lambda a: a["latent"].new_ones(a["latent"].shape[-1])),
        ("cache", lambda a: a["cache"][..., 1:]),
        ("cache", lambda a: a["cache"].new_empty(4, 4, 2, a["cache"].shape[-1])),
        ("slots", lambda a: a["slots"][1:]),
        ("scale", lambda a: a["latent"].new_ones(2).float()),
    ],
)


@pytest.mark.parametrize("cache_dtype", [BF16, FLOAT8])
def test_views_of_deepseeks_projections(device, cache_dtype):
    q_pe, latent = randn(5, 128, 192, device=device)[..., 128:], randn(5, 1536 + 576, device=device)[:, 1536:]
    check(
        "mla_norm_rope_store",
        q_pe=q_pe,
        latent=latent,
        weight=randn(512, device=device),
        positions=torch.arange(5, device=device),
        cos_sin_cache=randn(5, 64, device=device, dtype=torch.float32),
        cache=randn(3, 4, 576, device=device, dtype=cache_dtype),
        slots=torch.tensor([11, -1, 0, 12, 2**32 + 1], device=device),
    )


def test_a_position_outside_the_table_makes_only_the_rotated_values_nan(device):
    q_pe, latent, cache = randn(2, 3, 64, device=device), randn(2, 576, device=device), randn(2, 576, device=device)
    positions = torch.tensor([3, 4], device=device)
    jk.mla_norm_rope_store(q_pe, latent, None, positions, randn(4, 64, device=device), cache, positions - 3)
    assert q_pe.isnan().flatten(1).sum(1).tolist() == [0, 192] and latent.isnan().sum(1).tolist() == [0, 64]
    assert identical(cache, latent)
