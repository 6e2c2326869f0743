"""A JIT loader for CUDA kernels, and the kernels that LLM servers run between their matrix products."""

import sys as _sys

if _sys.platform == "win32":
    raise ImportError("jit-kernel needs Linux. On Windows, install it inside WSL 2, where CUDA works too.")

import torch as _torch  # noqa: F401  (before tvm-ffi, whose import depends on it)

from . import reference
from .cache.store import add_readonly_cache
from .errors import CacheError, CompileError, JitKernelError, ToolchainError
from .kernels.autotune.tuner import autotune
from .kernels.kernel import Kernel
from .kernels.launch.shape import Launch
from .kernels.launch.wrappers import TensorMap, strided
from .kernels.module import Module
from .kernels.probes import probe, why_not
from .loader.load_jit import load_jit
from .models.rope import RopeConfig
from .once import cache_once
from .ops.activation import (
    can_use_gelu_and_mul,
    can_use_gelu_quick,
    can_use_gelu_tanh_and_mul,
    can_use_silu_and_mul,
    gelu_and_mul,
    gelu_quick,
    gelu_tanh_and_mul,
    silu_and_mul,
)
from .ops.copy import (
    can_use_concat_mla_absorb_q,
    can_use_concat_mla_k,
    can_use_copy_to_gpu_no_ce,
    concat_mla_absorb_q,
    concat_mla_k,
    copy_to_gpu_no_ce,
)
from .ops.fused_qk_norm_rope import can_use_fused_qk_norm_rope, fused_qk_norm_rope, fused_qk_norm_rope_out
from .ops.gated_norm import can_use_gated_rmsnorm, gated_rmsnorm
from .ops.layernorm import can_use_fused_add_layernorm, can_use_layernorm, fused_add_layernorm, layernorm
from .ops.mla import can_use_mla_norm_rope_store, mla_norm_rope_store
from .ops.norm import (
    can_use_fused_add_rmsnorm,
    can_use_gemma_fused_add_rmsnorm,
    can_use_gemma_rmsnorm,
    can_use_rms_norm,
    can_use_rmsnorm,
    can_use_triton_one_pass_rms_norm,
    fused_add_rmsnorm,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rms_norm,
    rmsnorm,
    triton_one_pass_rms_norm,
)
from .ops.norm_quant import (
    can_use_fused_add_rmsnorm_quant,
    can_use_rmsnorm_quant,
    fused_add_rmsnorm_quant,
    rmsnorm_quant,
)
from .ops.qk_norm_rope import can_use_qk_norm_rope, qk_norm_rope
from .ops.quantize import can_use_quantize_fp8, can_use_silu_and_mul_quant, quantize_fp8, silu_and_mul_quant
from .ops.rotary import (
    apply_rotary_emb,
    apply_rotary_embedding,
    can_use_apply_rotary_emb,
    can_use_apply_rotary_embedding,
    can_use_rotary_embedding,
    rotary_embedding,
)
from .patcher import PatchReport, patch, unpatch
from .patching.explain import explain
from .prewarming import background as _background
from .prewarming.prewarm import prewarm
from .torch_bridge.custom_op import register_custom_op
from .torch_bridge.gpu import is_arch_support_pdl

__version__ = "0.3.0"

__all__ = [
    "CacheError",
    "CompileError",
    "JitKernelError",
    "Kernel",
    "Launch",
    "Module",
    "PatchReport",
    "RopeConfig",
    "TensorMap",
    "ToolchainError",
    "add_readonly_cache",
    "apply_rotary_emb",
    "apply_rotary_embedding",
    "autotune",
    "cache_once",
    "can_use_apply_rotary_emb",
    "can_use_apply_rotary_embedding",
    "can_use_concat_mla_absorb_q",
    "can_use_concat_mla_k",
    "can_use_copy_to_gpu_no_ce",
    "can_use_fused_add_layernorm",
    "can_use_fused_add_rmsnorm",
    "can_use_fused_add_rmsnorm_quant",
    "can_use_fused_qk_norm_rope",
    "can_use_gated_rmsnorm",
    "can_use_gelu_and_mul",
    "can_use_gelu_quick",
    "can_use_gelu_tanh_and_mul",
    "can_use_gemma_fused_add_rmsnorm",
    "can_use_gemma_rmsnorm",
    "can_use_layernorm",
    "can_use_mla_norm_rope_store",
    "can_use_qk_norm_rope",
    "can_use_quantize_fp8",
    "can_use_rms_norm",
    "can_use_rmsnorm",
    "can_use_rmsnorm_quant",
    "can_use_rotary_embedding",
    "can_use_silu_and_mul",
    "can_use_silu_and_mul_quant",
    "can_use_triton_one_pass_rms_norm",
    "concat_mla_absorb_q",
    "concat_mla_k",
    "copy_to_gpu_no_ce",
    "explain",
    "fused_add_layernorm",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_qk_norm_rope",
    "fused_qk_norm_rope_out",
    "gated_rmsnorm",
    "gelu_and_mul",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "is_arch_support_pdl",
    "layernorm",
    "load_jit",
    "mla_norm_rope_store",
    "patch",
    "prewarm",
    "probe",
    "qk_norm_rope",
    "quantize_fp8",
    "reference",
    "register_custom_op",
    "rms_norm",
    "rmsnorm",
    "rmsnorm_quant",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_quant",
    "strided",
    "triton_one_pass_rms_norm",
    "unpatch",
    "why_not",
]  # fmt: skip

_background.start()
