"""Attention of one new token for each row, over a cache into which it also stores that token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.axes import AxisValue, Usual
from ...kernels.template import Variant
from ..machinery import expect
from ..machinery.builtin_kernel import BuiltinKernel
from ..machinery.op import Arguments, Op

HEAD_DIMS = range(8, 576 + 1, 8)
WIDEST_TURNED = 256  # a wider head leaves no registers for a RoPE
_HEADS_PER_BLOCK, _MAX_SPLITS = 8, 64  # as in params.h


def _slice(head_dim: int, value_dim: int) -> int:
    """Returns how much of a value one block takes."""
    return min(-(-value_dim // 32) * 32, 128 if head_dim > 256 else 256)


def _macros(head_dim: int, value_dim: int, latent_dim: int, dtype: torch.dtype) -> dict[str, AxisValue]:
    width = _slice(head_dim, latent_dim or value_dim or head_dim)
    return {"slice": width, "warps": 4 if max(head_dim, width) > 128 else 8}  # which keeps shared memory under 48 KB


def _is_valid(head_dim: int, value_dim: int, latent_dim: int, dtype: torch.dtype) -> bool:
    other = latent_dim or value_dim or head_dim
    return head_dim in HEAD_DIMS and other in HEAD_DIMS and latent_dim <= head_dim and not (latent_dim and value_dim)


KERNEL = BuiltinKernel(
    "decode_attention",
    macros=_macros,
    valid=_is_valid,
    head_dim=Usual((64, 96, 128, 256)),
    value_dim=Usual((0,)),  # if it is not that of the keys
    latent_dim=Usual((0,)),  # of values that are the start of their keys, as MLA's are
    dtype=expect.HALVES,
)


def variant(head_dim: int, value_dim: int, dtype: torch.dtype, is_latent: bool = False) -> Variant:
    own = 0 if is_latent or value_dim == head_dim else value_dim
    return {"head_dim": head_dim, "value_dim": own, "latent_dim": value_dim if is_latent else 0, "dtype": dtype}


def _blocks(heads: int, kv_heads: int, head_dim: int, value_dim: int) -> int:
    return kv_heads * -(-heads // kv_heads // _HEADS_PER_BLOCK) * -(-value_dim // _slice(head_dim, value_dim))


def workspace(
    batch: int, heads: int, kv_heads: int, head_dim: int, value_dim: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """`partials` and `arrivals`, with as many splits as give each SM a block. Calls in a row may share them."""
    sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 32
    blocks, width = _blocks(heads, kv_heads, head_dim, value_dim), _HEADS_PER_BLOCK * (_slice(head_dim, value_dim) + 2)
    splits = max(1, min(_MAX_SPLITS, sms // (batch * blocks)))
    partials = torch.empty(batch, blocks, splits, width, dtype=torch.float32, device=device)
    return partials, torch.zeros(batch, blocks, dtype=torch.int32, device=device)


@dataclass
class DecodeAttention(Arguments):
    q: Tensor  # [batch, heads, head_dim]
    k: Tensor
    v: Tensor
    out: Tensor
    cache: Tensor  # the memory that `place` points into. A graph's replay goes by `place` alone.
    place: Tensor  # a CachePlace
    lengths: Tensor
    pads: Tensor
    partials: Tensor
    arrivals: Tensor
    scale: float
    softcap: float
    cos: Tensor | None  # [batch or 1, head_dim or half of it], for a RoPE that pairs the halves of a head
    sin: Tensor | None
    norm: bool  # before that RoPE
    eps: float
    q_weight: Tensor | None
    k_weight: Tensor | None
    weight_offset: float
    turns_key: bool  # or else the norm and the RoPE are only the queries'
    sinks: Tensor | None
    is_latent: bool  # whether `v` is the start of `k`, and is not stored apart

    kernel, launcher = KERNEL, "DecodeAttention"

    def check(self) -> None:
        q, k = self.q, self.k
        expect.dtype("q", q, *expect.HALVES)
        expect.rank("q", q, (3,), "[batch, heads, head_dim]")
        expect.rank("k", k, (3,), "[batch, KV heads, head_dim]")
        batch, heads, head_dim = q.shape
        expect.rank("v", self.v, (3,), "[batch, KV heads, value_dim]")
        value_dim = self.v.shape[2]
        if not _is_valid(**self.variant()):
            raise ValueError(f"heads must have a multiple of 8 values, up to 576; got {head_dim} and {value_dim}")
        expect.integer("the batch", batch, 1, 65535)
        if not 0 < k.shape[1] <= heads or heads % k.shape[1]:
            raise ValueError(f"the KV heads must divide the {heads} of q, got {k.shape[1]}")
        expect.dtype("k", k, q.dtype)
        expect.shape("k", k, [batch, k.shape[1], head_dim], "q", q)
        for name, like in (("v", k), ("out", q)):
            expect.dtype(name, getattr(self, name), q.dtype)
            expect.shape(name, getattr(self, name), [*like.shape[:2], value_dim], "q", q)
        if self.sinks is not None:
            expect.dtype("sinks", self.sinks, q.dtype)
            expect.shape("sinks", self.sinks, [heads], "q", q)
        splits = self.partials.shape[2] if self.partials.dim() == 4 else 1
        expect.integer("the number of splits", splits, 1, _MAX_SPLITS)
        sets = [batch, _blocks(heads, k.shape[1], head_dim, value_dim)]
        for name, dtype, shape in (
            ("place", torch.int64, [4]),
            ("lengths", torch.int64, [batch]),
            ("pads", torch.int64, [batch]),
            ("partials", torch.float32, [*sets, splits, _HEADS_PER_BLOCK * (_slice(head_dim, value_dim) + 2)]),
            ("arrivals", torch.int32, sets),
        ):
            expect.dtype(name, getattr(self, name), dtype)
            expect.shape(name, getattr(self, name), shape, "q", q)
        expect.contiguous(out=self.out, partials=self.partials, arrivals=self.arrivals)
        self._check_rope()

    def _check_rope(self) -> None:
        q, cos = self.q, self.cos
        if cos is None or self.sin is None:
            if self.norm or cos is not self.sin:
                raise ValueError("the norm belongs to the RoPE, which needs both cos and sin")
            return
        expect.dtype("cos", cos, q.dtype)
        expect.integer("the size of a head that turns", q.shape[2], 8, WIDEST_TURNED)
        if cos.dim() != 2 or cos.shape[0] not in (1, len(q)) or cos.shape[1] not in (q.shape[2], q.shape[2] // 2):
            expect.refuse_shape("cos", cos, [f"{len(q)} or 1", f"{q.shape[2]} or half of it"], "")
        expect.like("sin", self.sin, "cos", cos)
        for name, weight in (("q_weight", self.q_weight), ("k_weight", self.k_weight)):
            if weight is not None:
                expect.dtype(name, weight, q.dtype)
                expect.shape(name, weight, q.shape[2:], "q", q)

    def variant(self) -> Variant:
        return variant(self.q.shape[2], self.v.shape[2], self.q.dtype, self.is_latent)


OP = Op(
    "_decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a3!) out, Tensor(a4!) cache, Tensor place, Tensor lengths, "
    "Tensor pads, Tensor(a8!) partials, Tensor(a9!) arrivals, float scale, float softcap=0.0, Tensor? cos=None, "
    "Tensor? sin=None, bool norm=False, float eps=0.0, Tensor? q_weight=None, Tensor? k_weight=None, "
    "float weight_offset=0.0, bool turns_key=True, Tensor? sinks=None, bool is_latent=False)",
    DecodeAttention,
)
