"""Attention of one new token for each row, over a cache into which it also stores that token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.template import Variant
from ..machinery import expect
from ..machinery.builtin_kernel import BuiltinKernel
from ..machinery.op import Arguments, Op

HEAD_DIMS = (64, 96, 128, 256)
_HEADS_PER_BLOCK, _MAX_SPLITS = 8, 64  # as in params.h

KERNEL = BuiltinKernel(
    "decode_attention",
    macros=lambda head_dim, dtype: {"warps": 4 if head_dim > 128 else 8},  # which keeps shared memory under 48 KB
    head_dim=HEAD_DIMS,
    dtype=expect.HALVES,
)


def _blocks(heads: int, kv_heads: int) -> int:
    return kv_heads * -(-heads // kv_heads // _HEADS_PER_BLOCK)


def workspace(batch: int, heads: int, kv_heads: int, head_dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`partials` and `arrivals`, with as many splits as give each SM a block. Calls in a row may share them."""
    sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 32
    splits = max(1, min(_MAX_SPLITS, sms // (batch * (blocks := _blocks(heads, kv_heads)))))
    partials = torch.empty(batch, blocks, splits, _HEADS_PER_BLOCK * (head_dim + 2), dtype=torch.float32, device=device)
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

    kernel, launcher = KERNEL, "DecodeAttention"

    def check(self) -> None:
        q, k = self.q, self.k
        expect.dtype("q", q, *expect.HALVES)
        expect.rank("q", q, (3,), "[batch, heads, head_dim]")
        expect.rank("k", k, (3,), "[batch, KV heads, head_dim]")
        batch, heads, head_dim = q.shape
        if head_dim not in HEAD_DIMS:
            raise ValueError(f"head_dim must be {expect.either(HEAD_DIMS)}, got {head_dim}")
        expect.integer("the batch", batch, 1, 65535)
        if not 0 < k.shape[1] <= heads or heads % k.shape[1]:
            raise ValueError(f"the KV heads must divide the {heads} of q, got {k.shape[1]}")
        expect.dtype("k", k, q.dtype)
        expect.shape("k", k, [batch, k.shape[1], head_dim], "q", q)
        expect.like("v", self.v, "k", k)
        expect.like("out", self.out, "q", q)
        splits = self.partials.shape[2] if self.partials.dim() == 4 else 1
        expect.integer("the number of splits", splits, 1, _MAX_SPLITS)
        sets = [batch, _blocks(heads, k.shape[1])]
        for name, dtype, shape in (
            ("place", torch.int64, [4]),
            ("lengths", torch.int64, [batch]),
            ("pads", torch.int64, [batch]),
            ("partials", torch.float32, [*sets, splits, _HEADS_PER_BLOCK * (head_dim + 2)]),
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
        if cos.dim() != 2 or cos.shape[0] not in (1, len(q)) or cos.shape[1] not in (q.shape[2], q.shape[2] // 2):
            expect.refuse_shape("cos", cos, [f"{len(q)} or 1", f"{q.shape[2]} or half of it"], "")
        expect.like("sin", self.sin, "cos", cos)
        for name, weight in (("q_weight", self.q_weight), ("k_weight", self.k_weight)):
            if weight is not None:
                expect.dtype(name, weight, q.dtype)
                expect.shape(name, weight, q.shape[2:], "q", q)

    def variant(self) -> Variant:
        return {"head_dim": self.q.shape[2], "dtype": self.q.dtype}


OP = Op(
    "_decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a3!) out, Tensor(a4!) cache, Tensor place, Tensor lengths, "
    "Tensor pads, Tensor(a8!) partials, Tensor(a9!) arrivals, float scale, float softcap=0.0, Tensor? cos=None, "
    "Tensor? sin=None, bool norm=False, float eps=0.0, Tensor? q_weight=None, Tensor? k_weight=None, "
    "float weight_offset=0.0)",
    DecodeAttention,
)
