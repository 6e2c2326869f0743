"""QK norm, RoPE from a table and the KV store, in one launch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from ..kernels.template import Variant
from . import heads, steps
from .machinery import expect
from .machinery.builtin_kernel import BOTH, BuiltinKernel
from .machinery.expect import FLOAT8
from .machinery.op import Arguments, declare

MAX_AXES = 8  # a lane each
MAX_WIDTH_ACROSS_HEADS = 10240  # one block holds that, whatever the head size

KERNEL = BuiltinKernel(
    "qk_norm_rope",
    head_dim=heads.HEAD_DIMS,
    interleave=BOTH,
    kv_cache=("none", "same", "fp8"),
    stages=("basic", "extended", "across_heads"),
    dtype=expect.HALVES,
)


def variant(
    head_dim: int, is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None,
    *, extended: bool = False, across_heads: bool = False,
) -> Variant:  # fmt: skip
    kv_cache = {None: "none", dtype: "same", FLOAT8: "fp8"}.get(cache_dtype)
    if kv_cache is None:
        raise ValueError(f"qk_norm_rope: cache_dtype must be None, {dtype} or {FLOAT8}, got {cache_dtype}")
    stages = "across_heads" if across_heads else "extended" if extended else "basic"
    return {"head_dim": head_dim, "interleave": not is_neox, "kv_cache": kv_cache, "stages": stages, "dtype": dtype}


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
    k: Tensor | None
    positions: Tensor | None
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
    norm_across_heads: bool
    q_out: Tensor | None
    k_out: Tensor | None

    kernel, launcher = KERNEL, "QkNormRope"
    any_stride = ("positions", "axis_map", "slots", "k_scale", "v_scale")
    may_be_same, stand_ins = (("q_out", "q"), ("k_out", "k")), (("q", "q_out"), ("k", "k_out"))

    def _head_dim(self) -> int:
        return int(self.q.shape[-1]) if self.head_dim is None else self.head_dim

    def _leading_dims(self) -> int:
        """1 for tokens, 2 for a batch of them. The launcher decides in the same way."""
        q, by_batch = self.q, self.positions is not None and self.positions.dim() == 2 + (self.axis_map is not None)
        return 2 if by_batch or q.dim() == 4 or (q.dim() == 3 and q.shape[2] != self._head_dim()) else 1

    def _v_head_dim(self) -> int:
        """That of whichever of V and its cache has a dimension for it."""
        if self.v is not None and self.v.dim() == self._leading_dims() + 2:
            return self.v.shape[-1]
        return self.v_cache.shape[-1] if self.v_cache is not None and self.v_cache.dim() > 2 else self._head_dim()

    def _check_positions(self, leading: tuple[int, ...]) -> None:
        positions, table = self.positions, self.cos_sin_cache
        if positions is None:
            if self.axis_map is not None:
                raise ValueError("axis_map needs positions for its axes, got None")
            if table.shape[0] < leading[-1]:
                raise ValueError(
                    f"cos_sin_cache must have a row for each of the {leading[-1]} tokens if positions is None, "
                    f"got shape {list(table.shape)}"
                )
            return
        expect.dtype("positions", positions, *expect.INDICES)
        if self.axis_map is None:
            expect.rank("positions", positions, (1, 2), "[tokens] or [batch, tokens], or come with an axis_map")
        else:
            expect.rank("positions", positions, (2, 3), "[axes, tokens] or [axes, batch, tokens] beside an axis_map")
            if not 1 <= positions.shape[0] <= MAX_AXES:
                raise ValueError(f"positions must have 1 to {MAX_AXES} axes, got shape {list(positions.shape)}")
            expect.dtype("axis_map", self.axis_map, *expect.INDICES)
            expect.shape("axis_map", self.axis_map, [table.shape[1] // 2], "cos_sin_cache", table)
        axes = positions.shape[: self.axis_map is not None]
        *batch, tokens = positions.shape[len(axes) :]
        if tokens != leading[-1] or (batch and batch[0] != leading[0] and batch[0] != 1):
            expect.shape("positions", positions, (*axes, *leading), "q", self.q)

    def _check_part(self, name: str, part: Tensor, weight: Tensor | None, out: Tensor | None, count: int) -> None:
        width, of = self._head_dim(), "head_dim"
        if self.norm_across_heads:
            width, of = count * width, f"all heads of {name}"
            if width > MAX_WIDTH_ACROSS_HEADS:
                raise ValueError(
                    f"norm_across_heads takes at most {MAX_WIDTH_ACROSS_HEADS} values a token, got {width} in {name}"
                )
        if weight is not None:
            heads.head_weight(f"{name}_weight", weight, part, width, of)
            if not self.norm:
                raise ValueError(f"{name}_weight belongs to the norm, but norm is False")
        if out is not None:
            expect.like(f"{name}_out", out, name, part)

    def _check_store(self, leading: tuple[int, ...], k_heads: int, head_dim: int) -> None:
        v, k_cache, v_cache, slots = self.v, self.k_cache, self.v_cache, self.slots
        if v is None or k_cache is None or v_cache is None or slots is None:
            needed = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
            if any(value is not None for value in (*needed.values(), self.k_scale, self.v_scale)):
                missing = ", ".join(name for name, value in needed.items() if value is None)
                raise ValueError(f"the KV store needs v, k_cache, v_cache and slots together, got no {missing}")
            return
        expect.dtype("v", v, self.q.dtype)
        expect.dtype("k_cache", k_cache, self.q.dtype, FLOAT8)
        expect.dtype("v_cache", v_cache, k_cache.dtype)
        expect.rank("k_cache", k_cache, (2, 3, 4), "[slots, heads, head_dim] or [blocks, block size, heads, head_dim]")
        paged = k_cache.dim() == 4
        expect.rank("v_cache", v_cache, (4,) if paged else (2, 3), f"{'paged' if paged else 'flat'} like k_cache")
        if (v_dim := self._v_head_dim()) % 16 or not 0 < v_dim <= head_dim:
            raise ValueError(
                f"v and v_cache must have a head size that is a multiple of 16 up to {head_dim}, got {v_dim}"
            )
        v_heads = heads.count_heads("v", v, leading, v_dim, "q")
        cache_slots = tuple(k_cache.shape[: 2 if paged else 1])
        if math.prod(cache_slots) >= 2**31:
            raise ValueError(f"k_cache must have fewer than 2^31 slots, got shape {list(k_cache.shape)}")
        _check_cache("k", k_cache, self.k_scale, cache_slots, k_heads, head_dim)
        _check_cache("v", v_cache, self.v_scale, cache_slots, v_heads, v_dim)
        expect.dtype("slots", slots, *expect.INDICES)
        expect.shape("slots", slots, leading, "q", self.q)

    def check(self) -> None:
        q, k = self.q, self.k
        expect.dtype("q", q, *expect.HALVES)
        expect.rank("q", q, (2, 3, 4), "[tokens, heads, head_dim], flat or in a batch")
        leading = tuple(q.shape[: self._leading_dims()])
        if self.head_dim is None and q.dim() != len(leading) + 2:
            expect.refuse_shape("q", q, [*leading, "heads", "head_dim"], ", unless head_dim is given")
        heads.built_head_dim("head_dim", head_dim := self._head_dim())
        heads.angle_table(self.cos_sin_cache, q, head_dim)
        self._check_positions(leading)
        expect.number("eps", self.eps, at_least=0)
        if self.norm_across_heads and not self.norm:
            raise ValueError("norm_across_heads belongs to the norm, but norm is False")
        self._check_part("q", q, self.q_weight, self.q_out, heads.count_heads("q", q, leading, head_dim, "positions"))
        k_heads = 0
        if k is not None:
            expect.dtype("k", k, q.dtype)
            k_heads = heads.count_heads("k", k, leading, head_dim, "q")
            self._check_part("k", k, self.k_weight, self.k_out, k_heads)
        elif unused := [name for name in ("k_weight", "k_out", "k_cache") if getattr(self, name) is not None]:
            raise ValueError(f"{unused[0]} belongs to k, but k is None")
        self._check_store(leading, k_heads, head_dim)

    def variant(self) -> Variant:
        head_dim, cache_dtype = self._head_dim(), None if self.k_cache is None else self.k_cache.dtype
        has_outputs = self.q_out is not None or self.k_out is not None
        extended = has_outputs or self.positions is None or self._v_head_dim() != head_dim
        return variant(
            head_dim, self.is_neox, self.q.dtype, cache_dtype, extended=extended, across_heads=self.norm_across_heads
        )

    def _positions_by_pair(self) -> Tensor:
        positions, axis_map = self.positions, self.axis_map
        if positions is None:
            positions = torch.arange(self.q.shape[self._leading_dims() - 1], device=self.q.device)
        if axis_map is None:
            return positions.unsqueeze(-1)
        known = (axis_map >= 0) & (axis_map < positions.shape[0])
        return torch.where(known, positions.movedim(0, -1)[..., torch.where(known, axis_map, 0).long()], -1)

    def compute(self) -> None:
        cos, sin = steps.look_up(self.cos_sin_cache, self._positions_by_pair())
        leading_dims, head_dim = self._leading_dims(), self._head_dim()
        for part, weight, out in ((self.q, self.q_weight, self.q_out), (self.k, self.k_weight, self.k_out)):
            if part is not None:
                x = steps.as_heads(part, leading_dims, head_dim)
                if self.norm:
                    rows = x.flatten(-2) if self.norm_across_heads else x
                    x = steps.normalize(rows, weight, self.eps, self.weight_offset).view(x.shape)
                turned = steps.rotate(x, cos, sin, self.is_neox)
                steps.as_heads(part if out is None else out, leading_dims, head_dim).copy_(turned)
        if self.v is not None and self.k_cache is not None and self.v_cache is not None and self.slots is not None:
            steps.store(self.k_cache, turned, self.slots, self.k_scale)
            v = steps.as_heads(self.v, leading_dims, self._v_head_dim())
            steps.store(self.v_cache, v, self.slots, self.v_scale)


_run = declare(
    "qk_norm_rope(Tensor(a0!) q, Tensor(a1!)? k, Tensor? positions, Tensor cos_sin_cache, SymInt? head_dim, "
    "bool is_neox, bool norm, float eps, Tensor? q_weight, Tensor? k_weight, float weight_offset, Tensor? axis_map, "
    "Tensor? v, Tensor(a13!)? k_cache, Tensor(a14!)? v_cache, Tensor? slots, Tensor? k_scale, Tensor? v_scale, "
    "bool? enable_pdl, bool norm_across_heads=False, Tensor(a20!)? q_out=None, Tensor(a21!)? k_out=None)",
    QkNormRope,
)


def qk_norm_rope(
    q: Tensor, k: Tensor | None, positions: Tensor | None, cos_sin_cache: Tensor, *, head_dim: int | None = None,
    is_neox: bool = True, norm: bool = True, eps: float = 1e-6, q_weight: Tensor | None = None,
    k_weight: Tensor | None = None, weight_offset: float = 0.0, axis_map: Tensor | None = None,
    v: Tensor | None = None, k_cache: Tensor | None = None, v_cache: Tensor | None = None, slots: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, enable_pdl: bool | None = None,
    norm_across_heads: bool = False, q_out: Tensor | None = None, k_out: Tensor | None = None,
) -> None:  # fmt: skip
    """RMSNorm, then RoPE, on each head of `q` and `k` in place, and optionally store K and V in a cache.

    Args:
        q, k: `[tokens, heads, head_dim]`, or `[tokens, heads * head_dim]` with `head_dim` given. Here
            and below, `tokens` may be `batch, tokens`.
        positions: `[tokens]`, or `[axes, tokens]` with `axis_map`. Outside the table they give NaN. A batch may
            share one row of them. None stands for each token's index in its sequence.
        cos_sin_cache: `[max_position, rotary_dim]`, cosines then sines; see `RopeConfig`.
        norm: False for models with no QK norm.
        q_weight, k_weight: `[head_dim]`. The norm is multiplied by `weight_offset + weight`, or by 1 if None.
        axis_map: `[rotary_dim / 2]`, the row of `positions` that each pair uses.
        v: Shaped like `k`, or with smaller heads. Only copied.
        k_cache, v_cache: `[slots, heads, head_dim]`, `[slots, heads * head_dim]` or
            `[blocks, block size, heads, head_dim]`, in q's dtype or float8_e4m3fn.
        slots: `[tokens]`. A token whose slot is negative or past the end is not stored.
        k_scale, v_scale: float32, one value or one per head. A float8 cache gets `value / scale`, saturated.
        norm_across_heads: Norm each of `q` and `k` over all its heads, with weights `[heads * head_dim]`.
        q_out, k_out: Written instead of `q` and `k`, whose shapes they have.
        head_dim: The size of a head.
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        eps: Added under the square root.
        weight_offset: Added to the weight, as Gemma's 1 is.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> table = jk.RopeConfig.from_axes([64]).cos_sin_cache(128, device=device)
        >>> q, k = torch.randn(2, 8, 2, 64, dtype=torch.bfloat16, device=device)
        >>> jk.qk_norm_rope(q, k, torch.arange(8, device=device), table)
    """
    _run[is_dynamo_compiling()](
        q, k, positions, cos_sin_cache, head_dim, is_neox, norm, eps, q_weight, k_weight, weight_offset, axis_map,
        v, k_cache, v_cache, slots, k_scale, v_scale, enable_pdl, norm_across_heads, q_out, k_out,
    )  # fmt: skip


@probe
def can_use_qk_norm_rope(
    head_dim: int, is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None = None,
    *, extended: bool = False, norm_across_heads: bool = False,
) -> None:  # fmt: skip
    """Says whether `qk_norm_rope` runs on the current GPU. `cache_dtype` is None for calls with no KV store.

    `extended` is for calls with `q_out`, `k_out`, `positions=None` or a V with smaller heads.

    Args:
        head_dim: The size of a head.
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        dtype: That of the inputs.
        cache_dtype: That of the cache.
        extended: Answer for the calls that need the second variant.
        norm_across_heads: Whether Q and K are each normed over all their heads.

    Example:
        >>> jk.can_use_qk_norm_rope(128, True, torch.bfloat16)
    """
    KERNEL.load(**variant(head_dim, is_neox, dtype, cache_dtype, extended=extended, across_heads=norm_across_heads))
