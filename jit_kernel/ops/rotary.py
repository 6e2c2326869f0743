"""RoPE from tables, for any head size."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from ..kernels.template import Variant
from . import heads, steps
from .machinery import expect, outputs
from .machinery.builtin_kernel import BOTH, BuiltinKernel
from .machinery.op import Arguments, declare

KERNEL = BuiltinKernel("rotary", macros=lambda **_: {"op": "rotary_embedding"}, interleave=BOTH, dtype=expect.FLOATS)


def variant(is_neox: bool, dtype: torch.dtype) -> Variant:
    return {"interleave": not is_neox, "dtype": dtype}


@dataclass
class ByPosition(Arguments):
    positions: Tensor
    query: Tensor
    key: Tensor | None
    head_size: int
    cos_sin_cache: Tensor
    is_neox: bool
    enable_pdl: bool | None

    kernel, launcher, any_stride = KERNEL, "RotaryByPosition", ("positions",)

    def check(self) -> None:
        expect.dtype("positions", self.positions, *expect.INDICES)
        expect.rank("positions", self.positions, (1, 2), "[tokens] or [batch, tokens]")
        expect.integer("head_size", self.head_size, 1, heads.MAX_HEAD_DIM)
        expect.dtype("query", self.query, *expect.FLOATS)
        for name, part in (("query", self.query), ("key", self.key)):
            if part is not None:
                expect.dtype(name, part, self.query.dtype)
                heads.count_heads(name, part, tuple(self.positions.shape), self.head_size, "positions")
        heads.angle_table(self.cos_sin_cache, self.query, self.head_size)

    def variant(self) -> Variant:
        return variant(self.is_neox, self.query.dtype)

    def compute(self) -> None:
        cos, sin = steps.look_up(self.cos_sin_cache, self.positions.unsqueeze(-1))
        for part in (self.query, self.key):
            if part is not None:
                front = steps.as_heads(part, self.positions.dim(), self.head_size)[..., : self.cos_sin_cache.shape[1]]
                front.copy_(steps.rotate(front, cos, sin, self.is_neox))


def _by_batch(table: Tensor) -> Tensor:
    """A [batch or 1, rows, width] view."""
    return table[None] if table.dim() == 2 else table.flatten(2)


@dataclass
class ByToken(Arguments):
    x: Tensor
    cos: Tensor
    sin: Tensor
    out: Tensor
    enable_pdl: bool | None
    is_neox: bool
    interleaved: bool = False

    kernel, launcher, may_be_same = KERNEL, "RotaryByToken", (("out", "x"),)

    def _check_table(self) -> None:
        cos, tokens, dim = self.cos, self.x.shape[-3], self.x.shape[-1]
        batch = self.x.shape[0] if self.x.dim() == 4 else 1
        if cos.dim() in (2, 3) or (cos.dim() == 4 and cos.shape[2] == 1):
            tables, rows, width = _by_batch(cos).shape
            fits_batch = tables == batch or tables == 1
            if self.is_neox and fits_batch and rows >= tokens and width == dim:
                return
            is_wide = self.interleaved and width == dim
            if not self.is_neox and fits_batch and rows == tokens and (width == dim // 2 or is_wide):
                return
        if self.is_neox:
            expected = f"[rows, {dim}] with at least {tokens} rows,"
        else:
            expected = f"[{tokens}, {dim // 2}], or [{tokens}, {dim}] with interleaved=True,"
        raise ValueError(
            f"cos must have shape {expected} to match x {list(self.x.shape)}, got {list(cos.shape)}; "
            "it may also have a batch dimension, and then a head dimension of 1"
        )

    def check(self) -> None:
        x = self.x
        expect.dtype("x", x, *expect.FLOATS)
        layout = "[tokens, heads, dim] or " * (not self.is_neox) + "[batch, tokens, heads, dim]"
        expect.rank("x", x, (4,) if self.is_neox else (3, 4), layout)
        if x.shape[-1] % 2 or not 0 < x.shape[-1] <= heads.MAX_HEAD_DIM:
            raise ValueError(f"x must have an even last dimension from 2 to {heads.MAX_HEAD_DIM}, got {list(x.shape)}")
        heads.count_heads("x", x, tuple(x.shape[:-2]), x.shape[-1], "itself")
        expect.dtype("cos", self.cos, x.dtype, torch.float32)
        self._check_table()
        expect.like("sin", self.sin, "cos", self.cos)
        expect.like("out", self.out, "x", x)

    def check_values(self) -> None:
        """A table as wide as a head repeats each angle, and shows by that which pairs it is for."""
        if self.sin.shape[-1] != self.x.shape[-1] or (self.sin.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        by_neighbours = torch.equal(self.sin[..., ::2], self.sin[..., 1::2])
        by_halves = torch.equal(*self.sin.chunk(2, dim=-1))
        if self.is_neox and by_neighbours and not by_halves:
            raise ValueError(
                "sin repeats each angle for two neighbours, as Flux's tables do, but this op pairs the halves of a "
                "head; call apply_rotary_embedding(x, cos, sin, interleaved=True)"
            )
        if not self.is_neox and by_halves and not by_neighbours:
            raise ValueError(
                "sin repeats its first half, as Llama's tables do, but this op pairs neighbours; call apply_rotary_emb"
            )

    def variant(self) -> Variant:
        return variant(self.is_neox, self.x.dtype)

    def compute(self) -> None:
        x, cos, sin = self.x.float(), _by_batch(self.cos), _by_batch(self.sin)
        if self.is_neox:
            cos, sin = (table[:, : x.shape[1], None].float() for table in (cos, sin))
            first, second = x.chunk(2, dim=-1)
            self.out.copy_(x * cos + torch.cat([-second, first], dim=-1) * sin)
        else:
            step = 2 if cos.shape[-1] == x.shape[-1] else 1
            batch = x if x.dim() == 4 else x[None]
            self.out.copy_(steps.rotate(batch, cos[..., ::step], sin[..., ::step], is_neox=False).view(x.shape))


_by_position = declare(
    "rotary_embedding(Tensor positions, Tensor(a1!) query, Tensor(a2!)? key, SymInt head_size, Tensor cos_sin_cache, "
    "bool is_neox, bool? enable_pdl)",
    ByPosition,
)
_adjacent = declare(
    "apply_rotary_embedding(Tensor x, Tensor cos, Tensor sin, bool interleaved, Tensor(a4!) out, bool? enable_pdl)",
    ByToken,
    copies_inputs=True,
    is_neox=False,
)
_halves = declare(
    "apply_rotary_emb(Tensor x, Tensor cos, Tensor sin, Tensor(a3!) out, bool? enable_pdl)",
    ByToken,
    copies_inputs=True,
    is_neox=True,
)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True,
    *, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """Rotate `query` and `key` in place by the rows `positions` (`[T]` or `[B, S]`) of a table.

    They have those leading dimensions, then `[heads, head_size]` or `[heads * head_size]`. The table is
    `[max_position, rotary_dim]`, cosines then sines. A position outside it gives NaN.

    Args:
        positions: The row of the table for each token.
        query: The queries.
        key: The keys, or None.
        head_size: The size of a head.
        cos_sin_cache: `[max_position, rotary_dim]`, cosines then sines.
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> table = jk.RopeConfig.from_axes([64]).cos_sin_cache(128, device=device)
        >>> q = torch.randn(8, 2, 64, device=device)
        >>> jk.rotary_embedding(torch.arange(8, device=device), q, None, 64, table)
    """
    _by_position[is_dynamo_compiling()](positions, query, key, head_size, cos_sin_cache, is_neox, enable_pdl)


def apply_rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False,
    *, out: Tensor | None = None, enable_pdl: bool | None = None,
) -> Tensor:  # fmt: skip
    """Rotate adjacent pairs of `x`, `[S, H, D]` or `[B, S, H, D]`, by tables `[S, D/2]`.

    `interleaved` does not change the pairing. It also allows tables `[S, D]`, of which the even columns are used.
    Tables may also be `[B or 1, S, ·]` or `[B or 1, S, 1, ·]`.

    Args:
        x: The heads to rotate.
        cos: The table of cosines.
        sin: The table of sines, like `cos`.
        interleaved: Also allow tables as wide as a head.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x, angles = torch.randn(8, 2, 64, device=device), torch.rand(8, 32, device=device)
        >>> y = jk.apply_rotary_embedding(x, angles.cos(), angles.sin())
    """
    out = outputs.like(x) if out is None else out
    _adjacent[is_dynamo_compiling()](x, cos, sin, interleaved, out, enable_pdl)
    return out


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, *, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Computes `x * cos + concat(-x[D/2:], x[:D/2]) * sin` for `x` `[B, S, H, D]`.

    Tables are `[≥S, D]`, `[B or 1, ≥S, D]` or `[B or 1, ≥S, 1, D]`.

    Args:
        x: The heads to rotate.
        cos: The table of cosines.
        sin: The table of sines, like `cos`.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x, angles = torch.randn(1, 8, 2, 64, device=device), torch.rand(8, 32, device=device).repeat(1, 2)
        >>> y = jk.apply_rotary_emb(x, angles.cos(), angles.sin())
    """
    out = outputs.like(x) if out is None else out
    _halves[is_dynamo_compiling()](x, cos, sin, out, enable_pdl)
    return out


@probe
def can_use_rotary_embedding(is_neox: bool, dtype: torch.dtype) -> None:
    """Says whether `rotary_embedding` runs on the current GPU.

    Args:
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_rotary_embedding(True, torch.bfloat16)
    """
    KERNEL.load(**variant(is_neox, dtype))


@probe
def can_use_apply_rotary_embedding(dtype: torch.dtype) -> None:
    """Says whether `apply_rotary_embedding` runs on the current GPU.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_apply_rotary_embedding(torch.bfloat16)
    """
    KERNEL.load(**variant(False, dtype))


@probe
def can_use_apply_rotary_emb(dtype: torch.dtype) -> None:
    """Says whether `apply_rotary_emb` runs on the current GPU.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_apply_rotary_emb(torch.bfloat16)
    """
    KERNEL.load(**variant(True, dtype))
