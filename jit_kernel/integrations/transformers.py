"""All that `patch` knows of transformers: the lines that it fuses, and its RoPE functions."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import model_rope, rotary
from ..ops.expect import FLOATS
from . import fused, recognize
from .rules import Rule
from .trial import agree, random

VERSIONS = ((5, 0), (6, 0))  # from, and up to
PRODUCTS = "one-token products"  # no reason by themselves to take a module over

_ATTENTION_LOOKUPS = ("ALL_ATTENTION_FUNCTIONS.get_interface(NAME, DEFAULT)", "ALL_ATTENTION_FUNCTIONS[NAME]")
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
    *(Rule("decode attention", lookup, f"attention.interface({lookup})") for lookup in _ATTENTION_LOOKUPS),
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


class _Rope(NamedTuple):
    is_neox: bool
    by_value: bool  # its angles have a column for each value that turns, and else one for each pair
    columns: int  # that it reads


def _find_rope(function: Callable[..., Any], head_dim: int, width: int) -> _Rope | None:
    kinds = [_Rope(is_neox, True, width) for is_neox in (True, False)]
    kinds += [_Rope(is_neox, False, columns) for is_neox in (True, False) for columns in (width // 2, width)]
    tensors = [random(2, 3, 5, head_dim), random(2, 1, 5, head_dim, seed=1), *random(2, 2, 5, width, seed=2)]
    for dtype in FLOATS:
        q, k, cos, sin = before = [each.to(dtype) for each in tensors]
        got = function(*(given := [each.clone() for each in before]))
        if not all(map(torch.equal, before, given)):
            return None

        def ours(x: Tensor, kind: _Rope, cos: Tensor = cos, sin: Tensor = sin) -> Tensor:
            angles = cos[..., : kind.columns], sin[..., : kind.columns]
            return (
                model_rope.rotate(x.transpose(1, 2), *angles, kind.is_neox, kind.by_value).transpose(1, 2).to(x.dtype)
            )

        fitting = (kind for kind in kinds if kind.columns * (1 if kind.by_value else 2) <= head_dim)
        kinds = [kind for kind in fitting if agree(got, (ours(q, kind), ours(k, kind)))]
    return kinds[0] if kinds else None


@functools.cache
def _hub_wrapper(forward: Any) -> tuple[Any, ContextVar[Any] | None] | None:
    """With the package `kernels`, a RoPE function is a module that calls it unless a kernel is switched on."""
    if not (inspect.isfunction(forward) and forward.__globals__["__name__"].partition(".")[0] == "kernels"):
        return None
    found = inspect.getclosurevars(forward)
    switch = next((each for each in found.globals.values() if isinstance(each, ContextVar)), None)
    return found.nonlocals.get("func"), switch


def _rope_of(function: Any, head_dim: int, width: int) -> _Rope | None:
    if isinstance(function, nn.Module):
        wrapper = _hub_wrapper(type(function).forward) if fused.can_skip(function) else None
        if not wrapper or (wrapper[1] and wrapper[1].get()):
            return None
        function = wrapper[0]
    return recognize.of_function(_find_rope, function, head_dim, width)


def knows_rope(function: Callable[..., Any]) -> bool:
    return bool(_rope_of(function, 64, 64) or _rope_of(function, 64, 32))


def _try(norms: Any, heads_first: bool, function: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """Q and K as `[batch, heads, tokens, head_dim]`, or None."""
    if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and q.dim() == k.dim() == 4 and cos.dim() == 3):
        return None
    if heads_first:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    (_, tokens, _, head_dim), (_, rows, width) = q.shape, cos.shape
    fits = cos.dtype == q.dtype == k.dtype and rows == tokens == k.shape[1]
    if not (fits and (kind := _rope_of(function, head_dim, width))):
        return None
    if kind.columns != width:
        cos, sin = cos[..., : kind.columns], sin[..., : kind.columns]
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    if fused.takes_heads(q, k):
        done = fused.try_rope(norms, q, k, cos, sin, q_out, k_out, kind.is_neox, kind.by_value)
    else:
        pairs = (q, q_out), (k, k_out)
        done = norms is None and kind == (True, True, head_dim)
        done = done and all(fused.attempt(rotary.apply_rotary_emb, x, cos, sin, out=out) for x, out in pairs)
    return (q_out.transpose(1, 2), k_out.transpose(1, 2)) if done else None


def rope(function: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
    return _try(None, True, function, q, k, cos, sin) or function(q, k, cos, sin)


def norm_rope(norms: Any, heads_first: bool, function: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """`q` and `k` come as the stock code gives them to the norms: with the heads before the tokens, or after."""
    if found := _try(norms, heads_first, function, q, k, cos, sin):
        return found
    q, k = (norm(x) if heads_first else norm(x).transpose(1, 2) for norm, x in zip(norms, (q, k), strict=True))
    return rope(function, q, k, cos, sin)
