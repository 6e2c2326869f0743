"""Every op in plain torch, with the same arguments and checks: what runs off NVIDIA GPUs, and a fallback on them."""

from .activation import gelu_and_mul, gelu_quick, gelu_tanh_and_mul, silu_and_mul
from .copy import concat_mla_absorb_q, concat_mla_k, copy_to_gpu_no_ce
from .norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rms_norm,
    rmsnorm,
    rmsnorm_quant,
    triton_one_pass_rms_norm,
)
from .qk import fused_qk_norm_rope, fused_qk_norm_rope_out, qk_norm_rope
from .rotary import apply_rotary_emb, apply_rotary_embedding, rotary_embedding

__all__ = [
    "apply_rotary_emb", "apply_rotary_embedding", "concat_mla_absorb_q", "concat_mla_k", "copy_to_gpu_no_ce",
    "fused_add_rmsnorm", "fused_add_rmsnorm_quant", "fused_qk_norm_rope", "fused_qk_norm_rope_out", "gelu_and_mul",
    "gelu_quick", "gelu_tanh_and_mul", "gemma_fused_add_rmsnorm", "gemma_rmsnorm", "qk_norm_rope", "rms_norm",
    "rmsnorm", "rmsnorm_quant", "rotary_embedding", "silu_and_mul", "triton_one_pass_rms_norm",
]  # fmt: skip
