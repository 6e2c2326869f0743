"""QK norm, RoPE from a table and the KV store, in one launch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..jit.probes import probe
from ..jit.template import Variant
from . import expect, heads, steps
from .builtin_kernel import BOTH, BuiltinKernel
from .expect import FLOAT8
from .op import Arguments, declare

MAX_AXES = 8  # a lane each

KERNEL = BuiltinKernel(
    "qk_norm_rope", head_dim=heads.HEAD_DIMS, interleave=BOTH, kv_cache=("none", "same", "fp8"), dtype=expect.HALVES
)


def variant(head_dim: int, is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None) -> Variant:
    kv_cache = {None: "none", dtype: "same", FLOAT8: "fp8"}.get(cache_dtype)
    if kv_cache is None:
        raise ValueError(f"qk_norm_rope: cache_dtype must be None, {dtype} or {FLOAT8}, got {cache_dtype}")
    return {"head_dim": head_dim, "interleave": not is_neox, "kv_cache": kv_cache, "dtype": dtype}


def _check_cache(name: str, cache: Tensor, scale: Tensor | None, slots: tuple[int, ...], count: int, size: int) -> None:
    found = heads.count_heads(f"{name}_cache", cache, slots, size, "k_cache" if name == "v" else "k")
    if found != count:
        raise ValueError(f"{name}_cache must have {count} heads to match {name}, got {found}")
    if scale is not None:
        expect.dtype(f"{name}_scale", scale, torch.float32)
        if cache.dtype != FLOAT8:
            raise ValueError(f"{name}_scale is for float8 caches, got a cache of {expect.either([cache.dtype])}")
        if scale.dim() > 1 or scale.numel() not in (1, count):
            raise ValueError(f"{name}_scale must have shape [], [1] or [{count}], got {list(scale.shape)}")


@dataclass
class QkNormRope(Arguments):
    q: Tensor
    k: Tensor
    positions: Tensor
    cos_sin_cache: Tensor
    head_dim: int | None
    is_neox: bool
    norm: bool
    eps: float
    q_weight: Tensor | None
    k_weight: Tensor | None
    weight_offset: float
    axis_map: Tensor | None
    v: Tensor | None
    k_cache: Tensor | None
    v_cache: Tensor | None
    slots: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    enable_pdl: bool | None

    kernel, launcher = KERNEL, "QkNormRope"
    any_stride = ("positions", "axis_map", "slots", "k_scale", "v_scale")

    def _head_dim(self) -> int:
        return int(self.q.shape[-1]) if self.head_dim is None else self.head_dim

    def _check_positions(self) -> tuple[int, ...]:
        """Returns the leading dimensions."""
        positions = self.positions
        expect.dtype("positions", positions, *expect.INDICES)
        if self.axis_map is None:
            expect.rank("positions", positions, (1, 2), "[tokens] or [batch, tokens], or come with an axis_map")
            return tuple(positions.shape)
        expect.rank("positions", positions, (2, 3), "[axes, tokens] or [axes, batch, tokens] beside an axis_map")
        if not 1 <= positions.shape[0] <= MAX_AXES:
            raise ValueError(f"positions must have 1 to {MAX_AXES} axes, got shape {list(positions.shape)}")
        return tuple(positions.shape[1:])

    def _check_store(self, leading: tuple[int, ...], k_heads: int, head_dim: int) -> None:
        v, k_cache, v_cache, slots = self.v, self.k_cache, self.v_cache, self.slots
        if v is None or k_cache is None or v_cache is None or slots is None:
            needed = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
            if any(value is not None for value in (*needed.values(), self.k_scale, self.v_scale)):
                missing = ", ".join(name for name, value in needed.items() if value is None)
                raise ValueError(f"the KV store needs v, k_cache, v_cache and slots together, got no {missing}")
            return
        expect.dtype("v", v, self.q.dtype)
        v_heads = heads.count_heads("v", v, leading, head_dim, "positions")
        expect.dtype("k_cache", k_cache, self.q.dtype, FLOAT8)
        expect.dtype("v_cache", v_cache, k_cache.dtype)
        expect.rank("k_cache", k_cache, (2, 3, 4), "[slots, heads, head_dim] or [blocks, block size, heads, head_dim]")
        paged = k_cache.dim() == 4
        expect.rank("v_cache", v_cache, (4,) if paged else (2, 3), f"{'paged' if paged else 'flat'} like k_cache")
        cache_slots = tuple(k_cache.shape[: 2 if paged else 1])
        if math.prod(cache_slots) >= 2**31:
            raise ValueError(f"k_cache must have fewer than 2^31 slots, got shape {list(k_cache.shape)}")
        _check_cache("k", k_cache, self.k_scale, cache_slots, k_heads, head_dim)
        _check_cache("v", v_cache, self.v_scale, cache_slots, v_heads, head_dim)
        expect.dtype("slots", slots, *expect.INDICES)
        expect.shape("slots", slots, leading, "q", self.q)

    def check(self) -> None:
        q, table = self.q, self.cos_sin_cache
        expect.dtype("q", q, *expect.HALVES)
        expect.dtype("k", self.k, q.dtype)
        leading = self._check_positions()
        if self.head_dim is None and q.dim() != len(leading) + 2:
            layout = f"[{', '.join(map(str, leading))}, heads, head_dim] to match positions, unless head_dim is given"
            expect.rank("q", q, (), layout)
        heads.built_head_dim("head_dim", head_dim := self._head_dim())
        heads.count_heads("q", q, leading, head_dim, "positions")
        k_heads = heads.count_heads("k", self.k, leading, head_dim, "positions")
        heads.angle_table(table, q, head_dim)
        if self.axis_map is not None:
            expect.dtype("axis_map", self.axis_map, *expect.INDICES)
            expect.shape("axis_map", self.axis_map, [table.shape[1] // 2], "cos_sin_cache", table)
        expect.number("eps", self.eps, at_least=0)
        for name, weight in (("q_weight", self.q_weight), ("k_weight", self.k_weight)):
            if weight is not None:
                heads.head_weight(name, weight, q, head_dim)
                if not self.norm:
                    raise ValueError(f"{name} belongs to the norm, but norm is False")
        self._check_store(leading, k_heads, head_dim)

    def variant(self) -> Variant:
        return variant(
            self._head_dim(), self.is_neox, self.q.dtype, None if self.k_cache is None else self.k_cache.dtype
        )

    def compute(self) -> None:
        positions, axis_map = self.positions, self.axis_map
        if axis_map is None:
            by_pair = positions.unsqueeze(-1)
        else:
            known = (axis_map >= 0) & (axis_map < positions.shape[0])
            by_pair = torch.where(known, positions.movedim(0, -1)[..., torch.where(known, axis_map, 0).long()], -1)
        cos, sin = steps.look_up(self.cos_sin_cache, by_pair)
        leading_dims, head_dim = by_pair.dim() - 1, self._head_dim()
        for part, weight in ((self.q, self.q_weight), (self.k, self.k_weight)):
            x = steps.as_heads(part, leading_dims, head_dim)
            normed = steps.normalize(x, weight, self.eps, self.weight_offset) if self.norm else x
            x.copy_(turned := steps.rotate(normed, cos, sin, self.is_neox))
        if self.v is not None and self.k_cache is not None and self.v_cache is not None and self.slots is not None:
            steps.store(self.k_cache, turned, self.slots, self.k_scale)
            steps.store(self.v_cache, steps.as_heads(self.v, leading_dims, head_dim), self.slots, self.v_scale)


_run = declare(
    "qk_norm_rope(Tensor(a0!) q, Tensor(a1!) k, Tensor positions, Tensor cos_sin_cache, SymInt? head_dim, "
    "bool is_neox, bool norm, float eps, Tensor? q_weight, Tensor? k_weight, float weight_offset, Tensor? axis_map, "
    "Tensor? v, Tensor(a13!)? k_cache, Tensor(a14!)? v_cache, Tensor? slots, Tensor? k_scale, Tensor? v_scale, "
    "bool? enable_pdl)",
    QkNormRope,
)


def qk_norm_rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin_cache: Tensor, *, head_dim: int | None = None,
    is_neox: bool = True, norm: bool = True, eps: float = 1e-6, q_weight: Tensor | None = None,
    k_weight: Tensor | None = None, weight_offset: float = 0.0, axis_map: Tensor | None = None,
    v: Tensor | None = None, k_cache: Tensor | None = None, v_cache: Tensor | None = None, slots: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """RMSNorm, then RoPE, on each head of `q` and `k` in place, and optionally store K and V in a cache.

    Args:
        q, k: `[tokens, heads, head_dim]`, or `[tokens, heads * head_dim]` with `head_dim` given. Here
            and below, `tokens` may be `batch, tokens`.
        positions: `[tokens]`, or `[axes, tokens]` with `axis_map`. Outside the table they give NaN.
        cos_sin_cache: `[max_position, rotary_dim]`, cosines then sines; see `RopeConfig`.
        norm: False for models with no QK norm.
        q_weight, k_weight: `[head_dim]`. The norm is multiplied by `weight_offset + weight`, or by 1 if None.
        axis_map: `[rotary_dim / 2]`, the row of `positions` that each pair uses.
        v: Shaped like `k`. Only copied.
        k_cache, v_cache: `[slots, heads, head_dim]`, `[slots, heads * head_dim]` or
            `[blocks, block size, heads, head_dim]`, in q's dtype or float8_e4m3fn.
        slots: `[tokens]`. A token whose slot is negative or past the end is not stored.
        k_scale, v_scale: float32, one value or one per head. A float8 cache gets `value / scale`, saturated.
    """
    _run[is_dynamo_compiling()](
        q, k, positions, cos_sin_cache, head_dim, is_neox, norm, eps, q_weight, k_weight, weight_offset, axis_map,
        v, k_cache, v_cache, slots, k_scale, v_scale, enable_pdl,
    )  # fmt: skip


@probe
def can_use_qk_norm_rope(
    head_dim: int, is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
) -> None:
    """Whether `qk_norm_rope` runs on the current GPU. `cache_dtype` is None for calls with no KV store."""
    KERNEL.load(**variant(head_dim, is_neox, dtype, cache_dtype))
