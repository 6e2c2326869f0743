"""The kernel variants that a model's language part can call for."""

import torch

from ..checks.expect import FLOAT8, FLOATS, HALVES, either
from ..checks.heads import HEAD_DIMS
from ..kernel import Kernel, Variant, spell
from ..ops import activation, copy, fused_qk_norm_rope, norm, qk_norm_rope, rotary
from . import families, rope_parameters
from .config import Fields, ModelConfig

Need = tuple[Kernel, Variant]

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "gelu_quick",
}


def stated_dtype(config: ModelConfig) -> torch.dtype:
    name = spell(config.whole.get("dtype", "torch_dtype"))
    for dtype in FLOATS:
        if spell(dtype) == name:
            return dtype
    raise ValueError(f"the model config's dtype must be {either(FLOATS)}, got {name}; choose one with --dtype")


def _fused_forms(config: ModelConfig) -> set[bool]:
    """The values of `yarn` for which layers can use `fused_qk_norm_rope`."""
    if config.family in families.NO_QK_NORM + families.OFFSET_NORM_WEIGHT:
        return set()
    layers = [Fields(layer, *config.layers) for layer in rope_parameters.by_layer_type(config).values()]
    kinds = [layer.text("rope_type", "type", default="default") for layer in layers if not layer.get("mrope_section")]
    return {kind != "default" for kind in kinds if kind in ("default", "linear", "yarn")}


def _attention(config: ModelConfig, dtype: torch.dtype) -> list[Need]:
    family, head_dim = config.family, config.head_dim
    # An unknown family gets both pairings rather than a guess.
    pairings = [True] if family in families.NEOX else [False] if family in families.INTERLEAVED else [True, False]
    needs: list[Need] = [(rotary.KERNEL, rotary.variant(is_neox, dtype)) for is_neox in pairings]
    if config.get("kv_lora_rank"):
        ranks = [config.count(name) for name in ("kv_lora_rank", "q_lora_rank") if config.get(name)]
        return [*needs, (copy.CONCAT, {}), *((norm.KERNEL, norm.variant(rank, dtype)) for rank in ranks)]
    if family not in families.NO_QK_NORM:
        needs.append((norm.KERNEL, norm.variant(head_dim, dtype)))
    if head_dim in HEAD_DIMS and dtype in HALVES:
        for is_neox in pairings:
            # The KV cache's dtype is the server's choice, not the model's.
            for cache in (None, dtype, FLOAT8):
                needs.append((qk_norm_rope.KERNEL, qk_norm_rope.variant(head_dim, is_neox, dtype, cache)))
            for yarn in sorted(_fused_forms(config)):
                needs.append((fused_qk_norm_rope.KERNEL, fused_qk_norm_rope.variant(head_dim, is_neox, dtype, yarn)))
    return needs


def needs_of(config: ModelConfig, dtype: torch.dtype) -> list[Need]:
    width = config.count("hidden_size")
    quantization = str(config.whole.get("quantization_config")).lower()
    quants = [False, True] if "fp8" in quantization or "float-quantized" in quantization else [False]
    needs: list[Need] = [
        (norm.KERNEL, norm.variant(width, dtype, add=add, quant=quant)) for add in (False, True) for quant in quants
    ]
    if function := _ACTIVATIONS.get(config.text("hidden_activation", "hidden_act", default="silu")):
        needs.append((activation.KERNEL, {"function": function, "dtype": dtype}))
    return needs + _attention(config, dtype)
