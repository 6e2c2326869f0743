"""The methods of SGLang that the plugin wraps. Each hook leaves to the original what we lack."""

from collections.abc import Callable
from typing import Any

import sglang
import torch

from . import attention, layers, loader
from .choice import log

VERSION = "1.0."
_MLA = "srt.models.deepseek_common.attention_forward_methods.forward_mla.DeepseekMLAForwardMixin"

HOOKS: dict[str, Callable[..., Any]] = {
    "kernels.jit.utils.compile.loader.load_jit": torch.compiler.disable(loader.load_jit),
    "kernels.jit.utils.compile.ninja.generate": loader.intercept,
    "srt.layers.layernorm.RMSNorm.forward_cuda": layers.rmsnorm,
    "srt.layers.layernorm.GemmaRMSNorm.forward_cuda": layers.gemma_rmsnorm,
    "srt.layers.layernorm.Gemma3RMSNorm.forward_cuda": layers.gemma_rmsnorm,
    "srt.layers.activation.SiluAndMul.forward_cuda": layers.gated_activation,
    "srt.layers.activation.GeluAndMul.forward_cuda": layers.gated_activation,
    "srt.models.qwen2.Qwen2MLP.forward": layers.float8_mlp,
    "srt.models.qwen3.Qwen3DecoderLayer.__init__": layers.new_layer,
    "srt.models.qwen3.Qwen3Attention.forward": attention.qwen3,
    "srt.models.qwen3_moe.Qwen3MoeAttention.forward": attention.qwen3,
    "srt.models.gemma3_causal.Gemma3RotaryEmbedding.forward": attention.gemma3_angles,
    "srt.models.gemma3_causal.Gemma3Attention.forward": attention.gemma3,
    f"{_MLA}.forward_absorb_prepare": attention.mla_prepare,
    f"{_MLA}.forward_absorb_core": attention.mla_core,
}


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if not sglang.__version__.startswith(VERSION):
        log.warning("jit-kernel's plugin is for SGLang %sx, so it leaves %s alone", VERSION, sglang.__version__)
    elif torch.version.hip is None:
        for target, hook in HOOKS.items():
            HookRegistry.register(f"sglang.{target}", hook, HookType.AROUND)
