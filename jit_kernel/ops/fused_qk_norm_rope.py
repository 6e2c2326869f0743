"""QK norm and RoPE on a packed QKV, with the angles computed in the kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from ..kernels.template import Variant
from . import heads, steps
from .frequencies import frequencies
from .machinery import expect
from .machinery.builtin_kernel import BOTH, BuiltinKernel
from .machinery.op import Arguments, declare

KERNEL = BuiltinKernel("fused_qk_norm_rope", head_dim=heads.HEAD_DIMS, interleave=BOTH, yarn=BOTH, dtype=expect.HALVES)


def variant(head_dim: int, is_neox: bool, dtype: torch.dtype, yarn: bool) -> Variant:
    return {"head_dim": head_dim, "interleave": not is_neox, "yarn": bool(yarn), "dtype": dtype}


@dataclass
class FusedQkNormRope(Arguments):
    qkv: Tensor
    num_heads_q: int
    num_heads_k: int
    num_heads_v: int
    head_dim: int
    eps: float
    q_weight: Tensor
    k_weight: Tensor
    base: float
    is_neox: bool
    position_ids: Tensor
    factor: float
    low: float
    high: float
    attention_factor: float
    rotary_dim: int | None
    enable_pdl: bool | None

    kernel, launcher, any_stride = KERNEL, "FusedQkNormRope", ("position_ids",)

    def check(self) -> None:
        qkv, head_dim = self.qkv, self.head_dim
        expect.dtype("qkv", qkv, *expect.HALVES)
        counts = {"num_heads_q": self.num_heads_q, "num_heads_k": self.num_heads_k, "num_heads_v": self.num_heads_v}
        for name, count in counts.items():
            expect.integer(name, count, 0, heads.MAX_HEADS)
        heads.built_head_dim("head_dim", head_dim)
        width = sum(counts.values()) * head_dim
        if qkv.dim() != 2 or qkv.shape[1] != width:
            raise ValueError(
                f"qkv must have shape [tokens, {width}] for {' + '.join(map(str, counts.values()))} heads of "
                f"{head_dim}, got {list(qkv.shape)}"
            )
        heads.head_weight("q_weight", self.q_weight, qkv, head_dim)
        heads.head_weight("k_weight", self.k_weight, qkv, head_dim)
        expect.dtype("position_ids", self.position_ids, *expect.INDICES)
        expect.shape("position_ids", self.position_ids, qkv.shape[:1], "qkv", qkv)
        if self.rotary_dim is not None:
            expect.integer("rotary_dim", self.rotary_dim, 2, head_dim)
            if self.rotary_dim % 2:
                raise ValueError(f"rotary_dim must be even, got {self.rotary_dim}")
        expect.number("eps", self.eps, at_least=0)
        expect.number("base", self.base, above=0)
        expect.number("factor", self.factor, above=0)

    def variant(self) -> Variant:
        return variant(self.head_dim, self.is_neox, self.qkv.dtype, self.factor != 1)

    def compute(self) -> None:
        device = self.qkv.device
        # MPS and NPUs have no float64, which far positions need.
        where = device if device.type in ("cuda", "meta") else torch.device("cpu")
        rates = frequencies(self.base, self.rotary_dim or self.head_dim, self.factor, self.low, self.high, where)
        angle = self.position_ids.to(where)[:, None] * rates
        cos, sin = ((wave * self.attention_factor).float().to(device) for wave in (angle.cos(), angle.sin()))
        packed = steps.as_heads(self.qkv, 1, self.head_dim)
        q, k = packed[:, : self.num_heads_q], packed[:, self.num_heads_q : self.num_heads_q + self.num_heads_k]
        for part, weight in ((q, self.q_weight), (k, self.k_weight)):
            part.copy_(steps.rotate(steps.normalize(part, weight, self.eps), cos, sin, self.is_neox))


_run = declare(
    "fused_qk_norm_rope(Tensor(a0!) qkv, SymInt num_heads_q, SymInt num_heads_k, SymInt num_heads_v, SymInt head_dim, "
    "float eps, Tensor q_weight, Tensor k_weight, float base, bool is_neox, Tensor position_ids, float factor, "
    "float low, float high, float attention_factor, SymInt? rotary_dim, bool? enable_pdl)",
    FusedQkNormRope,
    aliases=["fused_qk_norm_rope_out"],
)


def fused_qk_norm_rope(
    qkv: Tensor, num_heads_q: int, num_heads_k: int, num_heads_v: int, head_dim: int, eps: float,
    q_weight: Tensor, k_weight: Tensor, base: float, is_neox: bool, position_ids: Tensor,
    factor: float, low: float, high: float, attention_factor: float, rotary_dim: int | None = None,
    *, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """RMSNorm, then RoPE, on each Q and K head of `qkv` `[tokens, (q + k + v heads) * head_dim]`, in place.

    The first `rotary_dim` values of a head (by default all) turn by `position * base ** (-2i / rotary_dim)`
    and are scaled by `attention_factor`. A `factor` other than 1 applies YaRN, ramped from pair `low` to
    pair `high`. `RopeConfig.from_hf(...).fused_arguments()` gives these scalars for a model.

    Args:
        qkv: Q, K and V side by side. V is not touched.
        num_heads_q: The number of Q's heads.
        num_heads_k: That of K's.
        num_heads_v: That of V's.
        head_dim: The size of a head.
        eps: Added under the square root.
        q_weight: `[head_dim]`, for Q's norm.
        k_weight: `[head_dim]`, for K's norm.
        base: That of the frequencies.
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        position_ids: `[tokens]`.
        factor: YaRN's scaling factor, or 1.
        low: The pair at which YaRN's ramp starts.
        high: The pair at which it ends.
        attention_factor: Scales the rotated values.
        rotary_dim: How many values of a head turn.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> qkv = torch.randn(8, 4 * 64, dtype=torch.bfloat16, device=device)
        >>> weight, positions = torch.ones(64, device=device), torch.arange(8, device=device)
        >>> jk.fused_qk_norm_rope(qkv, 2, 1, 1, 64, 1e-6, weight, weight, 1e4, True, positions, 1.0, 0, 0, 1.0)
    """
    _run[is_dynamo_compiling()](
        qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, q_weight, k_weight, base, is_neox, position_ids,
        factor, low, high, attention_factor, rotary_dim, enable_pdl,
    )  # fmt: skip


def fused_qk_norm_rope_out(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, position_ids: Tensor,
    num_heads_q: int, num_heads_k: int, num_heads_v: int, head_dim: int, eps: float, base: float, is_neox: bool,
    factor: float, low: float, high: float, attention_factor: float, rotary_dim: int | None,
    *, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """Computes `fused_qk_norm_rope` with the tensors first.

    Args:
        qkv: As in `fused_qk_norm_rope`, like all the others.

    Example:
        >>> qkv = torch.randn(8, 4 * 64, dtype=torch.bfloat16, device=device)
        >>> weight, positions = torch.ones(64, device=device), torch.arange(8, device=device)
        >>> jk.fused_qk_norm_rope_out(qkv, weight, weight, positions, 2, 1, 1, 64, 1e-6, 1e4, True, 1.0, 0, 0, 1.0, 64)
    """
    _run[is_dynamo_compiling()](
        qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, q_weight, k_weight, base, is_neox, position_ids,
        factor, low, high, attention_factor, rotary_dim, enable_pdl,
    )  # fmt: skip


@probe
def can_use_fused_qk_norm_rope(head_dim: int, is_neox: bool, dtype: torch.dtype, yarn: bool = False) -> None:
    """Says whether both `fused_qk_norm_rope` functions run on the current GPU. `yarn` means `factor != 1`.

    Args:
        head_dim: The size of a head.
        is_neox: Whether a head's halves pair up, rather than its neighbours.
        dtype: That of the inputs.
        yarn: Whether `factor` is not 1.

    Example:
        >>> jk.can_use_fused_qk_norm_rope(128, True, torch.bfloat16)
    """
    KERNEL.load(**variant(head_dim, is_neox, dtype, yarn))
