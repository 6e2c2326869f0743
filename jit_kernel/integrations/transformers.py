"""All that `patch` knows of transformers: the lines that it fuses, and how the library passes RoPE's angles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..ops import rotary
from . import angles, fused, recognize
from .rules import Rule

VERSIONS = ((5, 0), (6, 0))  # from, and up to
PRODUCTS = "one-token products"  # no reason by themselves to take a module over

_ANGLES = """
    E = torch.cat((F, F), dim=-1)
    C = E.cos() * FACTOR
    S = E.sin() * FACTOR
"""
_OUR_ANGLES = """
    E = torch.cat((F, F), dim=-1)
    C, S = ours.cos_and_sin(E, FACTOR)
"""
_RETURN = "return C.to(dtype=DTYPE), S.to(dtype=DTYPE)"
_RETURN_TABLE = "return ours.with_table(C, S, FACTOR, DTYPE)"
_IN_CONTEXT = "with CONTEXT:\n    F = ANGLES"

_QKV = """
    Q = {q}
    K = {k}
    V = {v}.view(S).transpose(1, 2)
"""


def _joined_qkv(heads: str) -> Rule:
    """`heads` makes Q's or K's from a projection."""
    old = _QKV.format(q=heads.format("LINEAR1(X)", 1), k=heads.format("LINEAR2(X)", 2), v="LINEAR3(X)")
    new = _QKV.format(q=heads.format("Q", 1), k=heads.format("K", 2), v="V")
    return Rule(PRODUCTS, old, f"    Q, K, V = products.qkv(LINEAR1, LINEAR2, LINEAR3, X){new}")


RULES = [
    _joined_qkv("{0}.view(S).transpose(1, 2)"),
    _joined_qkv("MODULE{1}({0}.view(S)).transpose(1, 2)"),
    Rule(
        "QK norm + RoPE",
        """
        Q = NORM1(QUERY).transpose(1, 2)
        K = NORM2(KEY).transpose(1, 2)
        V = VALUE
        C, S = P
        Q, K = ROPE(Q, K, C, S)
        """,
        """
        Q, K, V = QUERY, KEY, VALUE
        C, S = P
        Q, K = ours.norm_rope((NORM1, NORM2), False, ROPE, Q, K, C, S)
        """,
    ),
    Rule(
        "QK norm + RoPE",
        """
        Q = NORM1(Q)
        K = NORM2(K)
        C, S = P
        Q, K = ROPE(Q, K, C, S)
        """,
        """
        C, S = P
        Q, K = ours.norm_rope((NORM1, NORM2), True, ROPE, Q, K, C, S)
        """,
    ),
    Rule("RoPE", "Q, K = ROPE(Q, K, C, S)", "Q, K = ours.rope(ROPE, Q, K, C, S)"),
    Rule("RoPE table", f"{_ANGLES}    {_RETURN}", f"{_OUR_ANGLES}    {_RETURN_TABLE}"),
    Rule("RoPE table", _IN_CONTEXT + _ANGLES + _RETURN, _IN_CONTEXT + _OUR_ANGLES + _RETURN_TABLE),
    Rule(
        "add + norm",
        """
        H = R + ADDEND
        R = H
        H = NORM(H)
        """,
        "H, R = fused.add_norm(NORM, R, ADDEND)",
    ),
    Rule("gated activation", "ACT(LINEAR1(X)) * LINEAR2(X)", "products.gated(ACT, LINEAR1, LINEAR2, X)"),
    Rule("gated activation", "ACT(INPUT) * UP", "fused.gated(ACT, INPUT, UP)"),
    Rule("gated activation", "U * ACT(G)", "fused.gated(ACT, G, U)"),
    Rule(PRODUCTS, "LINEAR(INPUT)", "products.linear(LINEAR, INPUT)"),
]


def cos_and_sin(turns: Tensor, factor: Any) -> tuple[Tensor, Tensor]:
    cos, sin = turns.cos(), turns.sin()
    return (cos, sin) if type(factor) is float and factor == 1 else (cos * factor, sin * factor)


def with_table(cos: Tensor, sin: Tensor, factor: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rotary module's result, whose second halves repeat the first, with our positions and table noted on it."""
    if type(cos) is not Tensor or cos.dim() != 3 or isinstance(factor, Tensor):  # which could differ between the halves
        return cos.to(dtype), sin.to(dtype)
    batch, tokens, width = cos.shape
    cos, sin = angles.copies(cos, sin, dtype)
    table = torch.cat((cos, sin), -1).flatten(0, 1).narrow(1, width // 2, width)
    positions = None if batch == 1 else torch.arange(batch * tokens, device=cos.device).view(batch, tokens)
    return angles.noted(cos, sin, (positions, table))


class _Rope(NamedTuple):
    is_neox: bool
    takes_any_angles: bool  # it is `apply_rotary_emb`, also where the two halves differ


def _find_rope(function: Callable[..., Any], head_dim: int, width: int) -> _Rope | None:
    q, k = recognize.random(2, 3, 5, head_dim), recognize.random(2, 1, 5, head_dim)
    cos, sin = recognize.random(2, 2, 5, width)
    if function(*(each.bfloat16() for each in (q, k, cos, sin)))[0].dtype != torch.bfloat16:
        return None
    if width == head_dim:
        wanted = tuple(reference.apply_rotary_emb(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))
        if recognize.agree(function(q.clone(), k.clone(), cos, sin), wanted):
            return _Rope(True, True)
    halves = cos[..., : width // 2], sin[..., : width // 2]
    got = function(q.clone(), k.clone(), *(half.repeat(1, 1, 2) for half in halves))
    table, positions = torch.cat(halves, -1).flatten(0, 1), torch.arange(10, device="cpu").view(2, 5)
    for is_neox in (True, False):
        wanted = q.clone(), k.clone()
        reference.rotary_embedding(
            positions, wanted[0].transpose(1, 2), wanted[1].transpose(1, 2), head_dim, table, is_neox
        )
        if recognize.agree(got, wanted):
            return _Rope(is_neox, False)
    return None


def _rope_of(function: Callable[..., Any], head_dim: int, width: int) -> _Rope | None:
    return recognize.remembered((_find_rope, function, head_dim, width), _find_rope, function, head_dim, width)


def knows_rope(function: Callable[..., Any]) -> bool:
    return bool(_rope_of(function, 64, 64))


def _try(norms: Any, heads_first: bool, function: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """Q and K as `[batch, heads, tokens, head_dim]`, or None."""
    if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and q.dim() == k.dim() == 4 and cos.dim() == 3):
        return None
    if heads_first:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    (_, tokens, _, head_dim), (_, rows, width) = q.shape, cos.shape
    fits = cos.dtype == q.dtype == k.dtype and rows == tokens == k.shape[1]
    if not (fits and fused.can_skip(function) and (kind := _rope_of(function, head_dim, width))):
        return None
    table = angles.note_on(cos, sin) if fused.takes_heads(q, k) else None
    if not (table or (norms is None and kind.takes_any_angles)):
        return None
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    if table:
        done = fused.try_qk_norm_rope(norms, q, k, *table, is_neox=kind.is_neox, q_out=q_out, k_out=k_out)
    else:
        done = all(fused.attempt(rotary.apply_rotary_emb, x, cos, sin, out=out) for x, out in ((q, q_out), (k, k_out)))
    return (q_out.transpose(1, 2), k_out.transpose(1, 2)) if done else None


def rope(function: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
    return _try(None, True, function, q, k, cos, sin) or function(q, k, cos, sin)


def norm_rope(norms: Any, heads_first: bool, function: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """`q` and `k` come as the stock code gives them to the norms: with the heads before the tokens, or after."""
    if found := _try(norms, heads_first, function, q, k, cos, sin):
        return found
    q, k = (norm(x) if heads_first else norm(x).transpose(1, 2) for norm, x in zip(norms, (q, k), strict=True))
    return rope(function, q, k, cos, sin)
