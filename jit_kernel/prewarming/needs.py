"""The kernel variants that a model can call for: in a server, its language part, and under `patch`, all of it."""

import logging
from collections.abc import Iterator

import torch

from ..kernels.axes import spell
from ..kernels.template import Need
from ..models import families, layers
from ..models.config import ModelConfig, head_dim
from ..models.rope import RopeConfig
from ..once import no_fork
from ..ops import (
    activation,
    copy,
    fused_qk_norm_rope,
    mla,
    model_rope,
    norm_kernel,
    qk_norm_rope,
    quantize,
    rotary,
)
from ..ops.decode import attention, delta_rule, experts, matvec, sample
from ..ops.heads import HEAD_DIMS
from ..ops.machinery.expect import FLOAT8, FLOATS, HALVES, either

log = logging.getLogger("jit_kernel")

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


def _ropes(config: ModelConfig) -> list[RopeConfig]:
    """One for each kind of layer that has RoPE."""
    ropes = []
    for layer_type in layers.distinct_layer_types(config):
        try:
            ropes.append(RopeConfig.from_hf(config, layer_type=layer_type))
        except layers.NoRope:
            continue
    return ropes


def _norms_across_heads(config: ModelConfig) -> bool:
    return config.family in families.NORM_ACROSS_HEADS or config.get("qk_norm_type") == "per_layer"


def _rope_needs(config: ModelConfig, size: int, scalars: dict[str, float] | None, dtype: torch.dtype) -> list[Need]:
    family = config.family
    # An unknown family gets both pairings rather than a guess.
    pairings = [True] if family in families.NEOX else [False] if family in families.INTERLEAVED else [True, False]
    needs: list[Need] = [(rotary.KERNEL, rotary.variant(is_neox, dtype)) for is_neox in pairings]
    if config.get("kv_lora_rank") and dtype in HALVES:
        needs += [(mla.KERNEL, mla.variant(is_neox, dtype, cache)) for is_neox in pairings for cache in (dtype, FLOAT8)]
    for is_neox in pairings if size in HEAD_DIMS and dtype in HALVES and not config.get("kv_lora_rank") else ():
        # The KV cache's dtype is the server's choice, not the model's.
        options = {
            "across_heads": _norms_across_heads(config),
            "extended": config.get("v_head_dim") not in (None, size),
        }
        needs += [
            (qk_norm_rope.KERNEL, qk_norm_rope.variant(size, is_neox, dtype, cache, **chosen))
            for cache in (None, dtype, FLOAT8)
            for chosen in ({}, options)
        ]
        if scalars and family not in families.NO_QK_NORM + families.OFFSET_NORM_WEIGHT:
            yarn = scalars["factor"] != 1
            needs.append((fused_qk_norm_rope.KERNEL, fused_qk_norm_rope.variant(size, is_neox, dtype, yarn)))
    return needs


def _norm_widths(config: ModelConfig, head_dims: list[int]) -> list[int]:
    """Returns the widths of the norms inside attention."""
    if config.get("kv_lora_rank"):
        return [config.count(name) for name in ("kv_lora_rank", "q_lora_rank") if config.get(name)]
    if config.family in families.NO_QK_NORM:
        return []
    across = _norms_across_heads(config)
    counts = [
        config.count(name) for name in ("num_attention_heads", "num_key_value_heads") if across and config.get(name)
    ]
    return [size * count for size in head_dims for count in counts or [1]]


def _norm_needs(config: ModelConfig, head_dims: list[int], dtype: torch.dtype, is_float8: bool) -> list[Need]:
    kinds = [(False, "basic")]
    if is_float8:
        kinds += [(True, "basic"), (True, "extended")]
    if any(config.get(name) for name in ("layer_norm_eps", "layer_norm_epsilon")):
        kinds.append((False, "layernorm"))
    variants = [
        norm_kernel.variant(config.count("hidden_size"), dtype, add=add, quant=quant, stages=stages)
        for quant, stages in kinds
        for add in (False, True)
    ]
    variants += [norm_kernel.variant(width, dtype) for width in _norm_widths(config, head_dims)]
    if config.get("linear_value_head_dim"):
        variants.append(norm_kernel.variant(config.count("linear_value_head_dim"), dtype, stages="gated"))
    return [(norm_kernel.KERNEL, variant) for variant in variants]


def _of_servers(config: ModelConfig, dtypes: list[torch.dtype]) -> list[Need]:
    """Logs a warning for what it cannot derive."""
    try:
        ropes = [(rope.head_dim, rope.fused_arguments()) for rope in _ropes(config)]
    except ValueError as error:
        log.warning("this model's RoPE kernels may be incomplete: %s", error)
        ropes = [(head_dim(config), {"factor": factor}) for factor in (1.0, 2.0)]
    activation_name = config.text("hidden_activation", "hidden_act", default="silu")
    function = _ACTIVATIONS.get(activation_name)
    if not function:
        log.warning("no kernel is known for this model's activation, %r", activation_name)
    quantization = str(config.whole.get("quantization_config")).lower()
    is_float8 = "fp8" in quantization or "float-quantized" in quantization
    needs: list[Need] = [(copy.CONCAT, {})] if config.get("kv_lora_rank") else []
    for dtype in dtypes:
        needs += _norm_needs(config, [size for size, _ in ropes], dtype, is_float8)
        if function:
            needs.append((activation.KERNEL, {"function": function, "dtype": dtype}))
        if is_float8:
            needs += [(quantize.KERNEL, {"gated": gated, "dtype": dtype}) for gated in {False, function == "silu"}]
        needs += [need for size, scalars in ropes for need in _rope_needs(config, size, scalars, dtype)]
    return needs


def _usual_of_patch(config: ModelConfig, of_servers: list[Need]) -> Iterator[Need]:
    """Guesses the kernels of `patch` from a server's, for when transformers is not there to build the model."""
    for kernel, variant in of_servers:
        if kernel is norm_kernel.KERNEL and variant["add"] and not variant["quant"] and variant["stages"] == "basic":
            yield kernel, variant | {"stages": "extended"}
            yield from ((each.KERNEL, {"dtype": variant["dtype"]}) for each in (matvec, sample, experts))
        elif kernel is norm_kernel.KERNEL and variant["stages"] == "gated" and config.get("linear_key_head_dim"):
            sizes = {f"{part}_dim": config.count(f"linear_{part}_head_dim") for part in ("key", "value")}
            if variant["dtype"] in HALVES and delta_rule.is_valid(**sizes, dtype=variant["dtype"]):
                yield delta_rule.KERNEL, {**sizes, "dtype": variant["dtype"]}
        elif kernel is qk_norm_rope.KERNEL:
            yield attention.KERNEL, attention.variant(variant["head_dim"], variant["head_dim"], variant["dtype"])
            yield (
                model_rope.KERNEL,
                model_rope.variant(variant["head_dim"], not variant["interleave"], variant["dtype"]),
            )


def needs_of(config: ModelConfig, dtypes: list[torch.dtype]) -> list[Need]:
    with no_fork:
        from .from_config import kernels_for

    if "_class_name" in config.source:
        needs = kernels_for(config.source, dtypes)
        if needs is None:
            raise ValueError(f"diffusers is not installed, or cannot build this {config.source['_class_name']}")
        return needs
    needs, of_patch = _of_servers(config, dtypes), kernels_for(config.source, dtypes)
    return [*needs, *(_usual_of_patch(config, needs) if of_patch is None else of_patch)]
