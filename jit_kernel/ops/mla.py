"""What multi-head latent attention (MLA) does before its attention, in one launch."""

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

MAX_ROTARY_DIM = 256  # a warp's worth

KERNEL = BuiltinKernel(
    "mla", macros=lambda **_: {"op": "mla_norm_rope_store"}, interleave=BOTH, float8=BOTH, dtype=expect.HALVES
)


def variant(is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None) -> Variant:
    if cache_dtype not in (None, dtype, FLOAT8):
        raise ValueError(f"mla_norm_rope_store: cache_dtype must be {dtype} or {FLOAT8}, got {cache_dtype}")
    return {"interleave": not is_neox, "float8": cache_dtype == FLOAT8, "dtype": dtype}


@dataclass
class Mla(Arguments):
    q_pe: Tensor
    latent: Tensor
    weight: Tensor | None
    positions: Tensor
    cos_sin_cache: Tensor
    cache: Tensor
    slots: Tensor
    eps: float
    is_neox: bool
    scale: Tensor | None
    enable_pdl: bool | None

    kernel, launcher, any_stride = KERNEL, "Mla", ("positions", "slots")

    def _check_store(self) -> None:
        cache, width = self.cache, self.latent.shape[-1]
        expect.dtype("cache", cache, self.latent.dtype, FLOAT8)
        if cache.dim() not in (2, 3, 4) or cache.shape[-1] != width or (cache.dim() == 4 and cache.shape[2] != 1):
            raise ValueError(
                f"cache must have shape [slots, {width}] or [blocks, block size, {width}] to match latent, "
                f"with or without a head dimension of 1, got {list(cache.shape)}"
            )
        if math.prod(cache.shape[:-1]) >= 2**31:
            raise ValueError(f"cache must have fewer than 2^31 slots, got shape {list(cache.shape)}")
        expect.like("slots", self.slots, "positions", self.positions, *expect.INDICES)
        if self.scale is not None:
            expect.dtype("scale", self.scale, torch.float32)
            if cache.dtype != FLOAT8:
                raise ValueError(f"scale is for a float8 cache, got one of {expect.either([cache.dtype])}")
            if self.scale.dim() > 1 or self.scale.numel() != 1:
                raise ValueError(f"scale must have shape [] or [1], got {list(self.scale.shape)}")

    def check(self) -> None:
        q_pe, latent, table = self.q_pe, self.latent, self.cos_sin_cache
        expect.dtype("q_pe", q_pe, *expect.HALVES)
        expect.dtype("latent", latent, q_pe.dtype)
        expect.dtype("positions", self.positions, *expect.INDICES)
        expect.rank("positions", self.positions, (1, 2), "[tokens] or [batch, tokens]")
        heads.angle_table(table, q_pe, MAX_ROTARY_DIM)
        leading, rotary_dim = tuple(self.positions.shape), table.shape[1]
        if q_pe.dim() != len(leading) + 2 or q_pe.shape[-1] != rotary_dim:
            expect.refuse_shape("q_pe", q_pe, [*leading, "heads", rotary_dim], " to match cos_sin_cache")
        heads.count_heads("q_pe", q_pe, leading, rotary_dim, "positions")
        if latent.shape[:-1] != leading or not rotary_dim < latent.shape[-1] <= heads.MAX_HEAD_DIM:
            why = f" to match positions and cos_sin_cache, at most {heads.MAX_HEAD_DIM} wide"
            expect.refuse_shape("latent", latent, [*leading, f"rank + {rotary_dim}"], why)
        if self.weight is not None:
            expect.dtype("weight", self.weight, latent.dtype, torch.float32)
            expect.shape("weight", self.weight, [latent.shape[-1] - rotary_dim], "the rank of latent", latent)
        expect.number("eps", self.eps, at_least=0)
        self._check_store()

    def variant(self) -> Variant:
        return variant(self.is_neox, self.q_pe.dtype, self.cache.dtype)

    def compute(self) -> None:
        cos, sin = steps.look_up(self.cos_sin_cache, self.positions.unsqueeze(-1))
        self.q_pe.copy_(steps.rotate(self.q_pe, cos, sin, self.is_neox))
        head, rank = self.latent.unsqueeze(-2), self.latent.shape[-1] - self.q_pe.shape[-1]
        normed = steps.normalize(head[..., :rank], self.weight, self.eps)
        head.copy_(row := torch.cat([normed, steps.rotate(head[..., rank:], cos, sin, self.is_neox)], -1))
        steps.store(self.cache if self.cache.dim() == 4 else self.cache.unsqueeze(-2), row, self.slots, self.scale)


_run = declare(
    "mla_norm_rope_store(Tensor(a0!) q_pe, Tensor(a1!) latent, Tensor? weight, Tensor positions, "
    "Tensor cos_sin_cache, Tensor(a5!) cache, Tensor slots, float eps, bool is_neox, Tensor? scale, bool? enable_pdl)",
    Mla,
)


def mla_norm_rope_store(
    q_pe: Tensor, latent: Tensor, weight: Tensor | None, positions: Tensor, cos_sin_cache: Tensor, cache: Tensor,
    slots: Tensor, *, eps: float = 1e-6, is_neox: bool = False, scale: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """Rotate `q_pe`, and norm and rotate `latent`, both in place; then store each token's latent in `cache`.

    Args:
        q_pe: `[tokens, heads, R]`. Here and below, `tokens` may be `batch, tokens`.
        latent: `[tokens, rank + R]`. The first `rank` values are normed, with `weight`, and the last R rotated.
        positions: `[tokens]`. Outside the table they give NaN.
        cos_sin_cache: `[max_position, R]`, cosines then sines.
        cache: `[slots, rank + R]` or `[blocks, block size, rank + R]`, with or without a head dimension of 1.
        slots: `[tokens]`. A token whose slot is negative or past the end is not stored.
        scale: One float32 value. A float8_e4m3fn cache gets `value / scale`, saturated.
        weight: `[rank]`.
        eps: Added under the square root.
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> table = jk.RopeConfig.from_axes([64]).cos_sin_cache(128, device=device)
        >>> q_pe, latent, cache = (torch.randn(8, *size, device=device).half() for size in ([2, 64], [576], [576]))
        >>> rows = torch.arange(8, device=device)
        >>> jk.mla_norm_rope_store(q_pe, latent, torch.ones(512, device=device), rows, table, cache, slots=rows)
    """
    _run[is_dynamo_compiling()](
        q_pe, latent, weight, positions, cos_sin_cache, cache, slots, eps, is_neox, scale, enable_pdl
    )


@probe
def can_use_mla_norm_rope_store(is_neox: bool, dtype: torch.dtype, cache_dtype: torch.dtype | None = None) -> None:
    """Says whether `mla_norm_rope_store` runs on the current GPU. `cache_dtype` is `dtype` by default.

    Args:
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        dtype: That of the inputs.
        cache_dtype: That of the cache.

    Example:
        >>> jk.can_use_mla_norm_rope_store(True, torch.bfloat16)
    """
    KERNEL.load(**variant(is_neox, dtype, cache_dtype))
