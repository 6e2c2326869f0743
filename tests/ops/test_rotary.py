"""RoPE from tables: random cases and float64 oracles for the common suite, and known answers."""

import pytest
import torch

import jit_kernel as jk

from ..suite import draw, exact
from ..suite.draw import FLOATS, TABLE_ROWS, randn
from ..suite.harness import check, describe
from ..suite.maker import identical


def rotary_embedding_case(m):
    dtype, size = m.dtype(*FLOATS), m.pick(33, 40, 64, 80, 128, 128, 1200)
    leading = m.pick((m.tokens,), (2, m.tokens))
    return {
        "positions": m.indices(leading, 0, TABLE_ROWS),
        "query": draw.heads(m, leading, m.pick(4, 5), size, dtype, m.pick(True, False)),
        "key": draw.heads(m, leading, m.pick(1, 2), size, dtype, m.pick(True, False)) if m.pick(1, 1, 0) else None,
        "head_size": size,
        "cos_sin_cache": m.normal((TABLE_ROWS, draw.rotary_dim(m, size) // 2 * 2), m.pick(dtype, torch.float32)),
        "is_neox": m.pick(True, False),
    }


def _table_shape(m, shape, width):
    tables = m.pick(1, shape[0], shape[0]) if len(shape) == 4 else 1
    return m.pick((m.tokens, width), (tables, m.tokens, width), (tables, m.tokens, 1, width))


def _by_token(m, shape, table_shape):
    dtype = m.dtype(*FLOATS)
    table_dtype = m.pick(dtype, torch.float32)
    tables = {name: m.normal(table_shape, table_dtype) for name in ("cos", "sin")}
    return {"x": m.normal(shape, dtype), **tables, "out": m.normal(shape, dtype)}


def apply_rotary_embedding_case(m):
    dim, (interleaved, step) = m.pick(2, 30, 64, 128, 1200), m.pick((False, 2), (True, 2), (True, 1))
    shape = (*m.pick((), (2,)), m.tokens, m.pick(1, 3, 4), dim)
    return _by_token(m, shape, _table_shape(m, shape, dim // step)) | {"interleaved": interleaved}


def apply_rotary_emb_case(m):
    dim = m.pick(2, 30, 64, 128, 1200)
    shape = (m.pick(1, 2, 3), m.tokens, m.pick(1, 3, 4), dim)
    return _by_token(m, shape, _table_shape(m, shape, dim))


def rotary_embedding_oracle(positions, query, key, head_size, cos_sin_cache, is_neox, **_):
    turn = exact.table(cos_sin_cache)[positions.long()]
    return {
        name: exact.turn(exact.heads(part, positions.shape, head_size), turn, is_neox).reshape(part.shape)
        for name, part in (("query", query), ("key", key))
        if part is not None
    }


def apply_rotary_embedding_oracle(x, cos, sin, **_):
    turn = torch.complex(cos.double(), sin.double())
    turn = turn.flatten(2) if turn.dim() == 4 else turn
    turn = turn[..., ::2] if turn.shape[-1] == x.shape[-1] else turn
    return {"out": exact.turn(x.double(), turn[0] if turn.dim() == x.dim() else turn, is_neox=False)}


def apply_rotary_emb_oracle(x, cos, sin, **_):
    tokens, dim = x.shape[1], x.shape[3]
    cos, sin = (
        (table if table.dim() == 4 else table[..., None, :]).double()[..., :tokens, :, :] for table in (cos, sin)
    )
    sign = torch.where(torch.arange(dim) < dim // 2, -1, 1)
    return {"out": x.double() * cos + x.double().roll(dim // 2, dims=-1) * sign * sin}


describe(
    "rotary_embedding",
    rotary_embedding_case,
    rotary_embedding_oracle,
    bad=[
        ("key", lambda a: a["query"]),
        ("head_size", lambda a: 0),
        ("positions", lambda a: a["positions"][None, None]),
    ],
)
describe(
    "apply_rotary_embedding",
    apply_rotary_embedding_case,
    apply_rotary_embedding_oracle,
    bad=[("cos", lambda a: a["cos"].flatten(0, -2)[:2]), ("x", lambda a: a["x"][..., 1:])],
)
describe(
    "apply_rotary_emb",
    apply_rotary_emb_case,
    apply_rotary_emb_oracle,
    bad=[
        ("cos", lambda a: a["cos"].flatten(0, -2)[:2]),
        ("cos", lambda a: a["cos"].new_ones(5, 3, a["x"].shape[-1])),
        ("sin", lambda a: a["sin"][..., 1:]),
    ],
)


@pytest.mark.parametrize("name", ["rotary_embedding", "qk_norm_rope"])
def test_a_position_outside_the_table_gives_nan(device, name):
    q, table = randn(4, 2, 64, device=device), randn(10, 32, device=device)
    before, positions = q.clone(), torch.tensor([9, 10, -1, 2**32], device=device)
    if name == "rotary_embedding":
        jk.rotary_embedding(positions, q, None, 64, table)
    else:
        jk.qk_norm_rope(q, q[:, :0], positions, table, norm=False)
    assert q[1:, :, :32].isnan().all() and not q[0].isnan().any()
    assert identical(q[..., 32:], before[..., 32:])


def test_apply_rotary_emb_takes_a_longer_table(device):
    x, (cos, sin) = randn(2, 5, 3, 4, 64, device=device)[:, :, 0], randn(2, 1, 9, 1, 64, device=device)
    check("apply_rotary_emb", x=x, cos=cos, sin=sin, out=torch.empty_like(x))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("rows", [5, 9])
def test_a_table_for_each_batch_element(device, tokens, rows):
    x, (cos, sin) = randn(3, tokens, 4, 64, device=device), randn(2, 3, rows, 64, device=device)
    check("apply_rotary_emb", x=x, cos=cos, sin=sin, out=torch.empty_like(x))


def test_tables_for_the_other_pairing_are_refused(device):
    x, angles = torch.randn(1, 7, 3, 16, device=device), torch.rand(7, 8, device=device)
    neighbours, halves = angles.repeat_interleave(2, 1), angles.repeat(1, 2)
    with pytest.raises(ValueError, match=r"apply_rotary_emb: .*call apply_rotary_embedding"):
        jk.apply_rotary_emb(x, neighbours.cos(), neighbours.sin())
    with pytest.raises(ValueError, match=r"apply_rotary_embedding: .*call apply_rotary_emb$"):
        jk.apply_rotary_embedding(x, halves.cos(), halves.sin(), interleaved=True)
    assert torch.equal(jk.apply_rotary_emb(x, torch.ones_like(halves), torch.zeros_like(halves)), x)
