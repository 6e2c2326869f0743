"""QK norm and RoPE on a packed QKV, with the angles computed in the kernel."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..checks import qk as checks
from ..checks.expect import HALVES
from ..checks.heads import HEAD_DIMS
from ..kernel import Variant
from ..probes import probe
from .declare import BOTH, builtin_kernel
from .dispatch import Op, dispatcher

KERNEL = builtin_kernel("fused_qk_norm_rope", head_dim=HEAD_DIMS, interleave=BOTH, yarn=BOTH, dtype=HALVES)


def variant(head_dim: int, is_neox: bool, dtype: torch.dtype, yarn: bool) -> Variant:
    return {"head_dim": head_dim, "interleave": not is_neox, "yarn": bool(yarn), "dtype": dtype}


_run = dispatcher(
    Op(
        "fused_qk_norm_rope",
        KERNEL,
        checks.fused_qk_norm_rope,
        writes=("qkv",),
        variant=lambda qkv, head_dim, is_neox, factor: variant(head_dim, is_neox, qkv.dtype, factor != 1),
    )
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
    """`fused_qk_norm_rope` with the tensors first."""
    _run[is_dynamo_compiling()](
        qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, q_weight, k_weight, base, is_neox, position_ids,
        factor, low, high, attention_factor, rotary_dim, enable_pdl,
    )  # fmt: skip


@probe
def can_use_fused_qk_norm_rope(head_dim: int, is_neox: bool, dtype: torch.dtype, yarn: bool = False) -> None:
    """Whether both `fused_qk_norm_rope` functions run on the current GPU. `yarn` means `factor != 1`."""
    KERNEL.load(**variant(head_dim, is_neox, dtype, yarn))
