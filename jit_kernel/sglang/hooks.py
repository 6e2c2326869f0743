"""All that the plugin knows of SGLang. Each hook wraps one of its methods, and leaves to it what we lack."""

import functools
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import sglang
import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..jit.guesses import build_guesses
from ..jit.template import Need
from ..ops import activation, norm, norm_kernel, norm_quant, qk_norm_rope, quantize
from ..ops.machinery.builtin_kernel import BOTH
from ..ops.machinery.expect import has_dense_rows
from ..runtime import gpu

log = logging.getLogger("jit_kernel")

VERSION = "1.0."
_GROUP = 128
_ACTIVATIONS = {None: "silu_and_mul", "tanh": "gelu_tanh_and_mul", "none": "gelu_and_mul"}  # by `approximate`
_said: set[tuple[str, str | None]] = set()

Original = Callable[..., Any]


def _takes(what: str, obstacles: Mapping[str, object], probe: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Whether none of the obstacles is true and the probe passes. Each outcome is logged once."""
    why = next((reason for reason, is_there in obstacles.items() if is_there), None)
    if why is None and not probe(*args, **kwargs):
        why = "its kernel cannot be had"
    if not is_compiling() and (what, why) not in _said:
        _said.add((what, why))
        log.info("%s", f"{what} is left to SGLang: {why}" if why else f"jit-kernel takes over {what}")
    return why is None


def _must_repeat_sglangs_bits() -> bool:
    from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
    from sglang.srt.runtime_context import get_exec

    mode = get_exec().deterministic
    return (
        mode.enable_deterministic_inference or mode.rl_on_policy_target is not None or is_batch_invariant_mode_enabled()
    )


def _scale_layout(linear: Any) -> str | None:
    """How this projection takes an input that is quantised in groups, or None if it does not."""
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
    from sglang.srt.layers.quantization import fp8, fp8_activation, fp8_utils
    from sglang.srt.runtime_context import get_forward

    method: Any = getattr(linear, "quant_method", None)
    if type(linear) not in (MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear):
        return None
    if type(method) is not fp8.Fp8LinearMethod or list(method.weight_block_size or ()) != [_GROUP, _GROUP]:
        return None
    has_other_gemm = method.use_marlin or method.use_mxfp8 or method.block_fp8_as_mxfp8 or linear.small_m_w8a16
    # Given float8, the GEMMs return bfloat16.
    fits = linear.params_dtype == torch.bfloat16 and linear.weight.shape[1] % _GROUP == 0
    is_split_here = get_forward().sp_active or not getattr(linear, "input_is_parallel", True)
    if has_other_gemm or is_split_here or not (fits and fp8_activation.fp8_group_quant_fusion_allowed()):
        return None
    if method.w8a8_block_fp8_linear is fp8_utils.triton_w8a8_block_fp8_linear:
        return "row"
    is_deep_gemm = method.w8a8_block_fp8_linear is fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback
    on_hopper = is_deep_gemm and not deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0
    supported = fp8_utils._deepgemm_block_fp8_supported
    return "column" if on_hopper and supported(linear.weight.shape, [_GROUP, _GROUP], torch.bfloat16) else None


def _norm_obstacles(module: Any, x: Tensor, residual: Tensor | None) -> dict[str, object]:
    tensors = [x, module.weight] if residual is None else [x, module.weight, residual]
    are_alike = all((each.dtype, each.device) == (x.dtype, x.device) for each in tensors)
    residual_fits = residual is None or (residual is not x and residual.shape == x.shape)
    is_copied = residual is not None and x.dim() != 2 and not (x.is_contiguous() and residual.is_contiguous())
    return {
        "inference is to be deterministic": _must_repeat_sglangs_bits(),
        "its inputs are strided, and SGLang may add to copies of them": is_copied,
        "its tensors differ in dtype or device": not are_alike,
        "its rows have gaps": not all(map(has_dense_rows, tensors)),
        "its residual is its input, or of another shape": not residual_fits,
    }


def _rms_obstacles(module: Any) -> dict[str, object]:
    return {
        "it rounds before the weight": module.cast_x_before_out_mul,
        "its variance is over part of a row": module.variance_size_override is not None,
    }


def _norm_and_quantize(module: Any, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """The norm, which carries its float8 form to the projection that follows. Any other reader sees a plain tensor."""
    linear = vars(module).get("_jit_kernel_feeds")
    layout = _scale_layout(linear) if linear is not None and x.dim() == 2 else None
    probe = norm_quant.can_use_rmsnorm_quant if residual is None else norm_quant.can_use_fused_add_rmsnorm_quant
    if not (layout and _takes("RMSNorm + float8", {}, probe, x.shape[-1], x.dtype, extended=True)):
        return None
    op: Any = norm_quant.rmsnorm_quant if residual is None else norm_quant.fused_add_rmsnorm_quant
    inputs, out = [x] if residual is None else [x, residual], x.new_empty(x.shape)
    options = {"eps": module.variance_epsilon, "group_size": _GROUP, "scale_layout": layout, "norm_out": out}
    vars(out)["_jit_kernel_float8"] = (linear, op(*inputs, module.weight.data, **options))
    return out


def _project(linear: Any, x: Any) -> Tensor:
    meant_for, quantized = getattr(x, "_jit_kernel_float8", (None, None))
    return linear(quantized if meant_for is linear else x)[0]


@functools.cache
def _start_builds(device: int, dtype: torch.dtype, width: int, head_dim: int, is_neox: bool, is_float8: bool) -> None:
    """Compiles a layer's kernels while SGLang loads the weights."""
    needs: list[Need] = [(activation.KERNEL, {"function": "silu", "dtype": dtype})]
    needs += [(qk_norm_rope.KERNEL, qk_norm_rope.variant(head_dim, is_neox, dtype, cache)) for cache in (None, dtype)]
    norms = [norm_kernel.variant(width, dtype, add=add) for add in BOTH]
    if is_float8:
        needs.append((quantize.KERNEL, {"gated": True, "dtype": dtype}))
        norms += [norm_kernel.variant(width, dtype, add=add, quant=True, stages="extended") for add in BOTH]
    needs += [(norm_kernel.KERNEL, variant) for variant in norms]
    threading.Thread(target=build_guesses, args=(needs, device)).start()


def _new_layer(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Tells a decoder layer's norms which projection each feeds."""
    from sglang.srt.models.qwen3 import Qwen3DecoderLayer

    original(layer, *args, **kwargs)
    if type(layer) is not Qwen3DecoderLayer:
        return
    attention, weight = layer.self_attn, layer.input_layernorm.weight
    vars(layer.input_layernorm)["_jit_kernel_feeds"] = attention.qkv_proj
    vars(layer.post_attention_layernorm)["_jit_kernel_feeds"] = layer.mlp.gate_up_proj
    if (device := gpu.index_of(weight)) is not None:
        is_float8 = bool(getattr(attention.qkv_proj.quant_method, "weight_block_size", None))
        _start_builds(
            device, weight.dtype, len(weight), attention.head_dim, attention.rotary_emb.is_neox_style, is_float8
        )


def _rmsnorm(
    original: Original, module: Any, x: Tensor, residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None, quant_linear: Any = None,
) -> Any:  # fmt: skip
    from sglang.srt.layers.layernorm import _fp8_static_input_scale

    linear = module._quant_linear if quant_linear is None else quant_linear
    obstacles = {
        **_norm_obstacles(module, x, residual),
        **_rms_obstacles(module),
        "it adds a third tensor": post_residual_addition is not None,
        "SGLang fuses a static float8 scale": linear is not None and _fp8_static_input_scale(linear) is not None,
    }
    probe = norm.can_use_rmsnorm if residual is None else norm.can_use_fused_add_rmsnorm
    if not _takes("RMSNorm", obstacles, probe, x.shape[-1], x.dtype):
        return original(module, x, residual, post_residual_addition, quant_linear)
    if (out := _norm_and_quantize(module, x, residual)) is not None:
        return out if residual is None else (out, residual)
    if residual is None:
        return norm.rmsnorm(x, module.weight.data, module.variance_epsilon)
    norm.fused_add_rmsnorm(x, residual, module.weight.data, module.variance_epsilon)
    return x, residual


def _gemma_rmsnorm(
    original: Original, module: Any, x: Tensor, residual: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    adds_more = any(each is not None for each in (*args, *kwargs.values()))
    obstacles = {**_norm_obstacles(module, x, residual), "it adds a third tensor": adds_more}
    probe = norm.can_use_rmsnorm if residual is None else norm.can_use_fused_add_rmsnorm
    if not _takes("Gemma's RMSNorm", obstacles, probe, x.shape[-1], x.dtype):
        return original(module, x, residual, *args, **kwargs)
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    if residual is None:
        return norm.gemma_rmsnorm(x, module.weight.data, eps)
    norm.gemma_fused_add_rmsnorm(x, residual, module.weight.data, eps)
    return x, residual


def _activation(original: Original, module: Any, x: Tensor) -> Any:
    name = _ACTIVATIONS.get(getattr(module, "approximate", None))
    obstacles = {"inference is to be deterministic": _must_repeat_sglangs_bits()}
    if name and _takes(name, obstacles, getattr(activation, f"can_use_{name}"), x.dtype):
        return getattr(activation, name)(x)
    return original(module, x)


def _mlp(original: Original, mlp: Any, x: Any, forward_batch: Any = None) -> Any:
    from sglang.srt.layers.activation import SiluAndMul

    layout = _scale_layout(mlp.down_proj)
    if not layout:
        return original(mlp, x, forward_batch)
    obstacles = {"it is not the plain gated SiLU": type(mlp.act_fn) is not SiluAndMul or mlp.dual_gemm.mode is not None}
    if not _takes("SiLU + float8", obstacles, quantize.can_use_silu_and_mul_quant, torch.bfloat16):
        return original(mlp, x, forward_batch)
    quantized = quantize.silu_and_mul_quant(_project(mlp.gate_up_proj, x), group_size=_GROUP, scale_layout=layout)
    return mlp.down_proj(quantized, forward_batch=forward_batch)[0]


def _slots_less_one(forward_batch: Any, layer_id: int) -> Tensor:
    """Worked out once in each pass through the layers, also when a graph's capture repeats one batch."""
    source = forward_batch.out_cache_loc
    if is_compiling():
        return source - 1
    last_source, last_layer, slots = vars(forward_batch).get("_jit_kernel_slots", (None, layer_id, None))
    slots = slots if last_source is source and last_layer < layer_id else source - 1
    vars(forward_batch)["_jit_kernel_slots"] = (source, layer_id, slots)
    return slots


def _kv_store(attention: Any, v: Tensor, forward_batch: Any) -> dict[str, Tensor]:
    """The arguments of our store, or none if SGLang's attention is to do it."""
    from sglang.srt.layers.attention import fused_set_kv_buffer as store
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    pool = store.get_token_to_kv_pool()
    # A subclass may translate slots, and another layout has no row for each slot.
    is_plain = type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache
    layer, slots = attention.attn, forward_batch.out_cache_loc
    has_scales = layer.k_scale is not None or layer.v_scale is not None
    obstacles = {
        "the cache is not the plain pool with a row for each slot": not is_plain,
        "this kind of cache has no fused store": not store.enable_fused_set_kv_buffer(forward_batch),
        "the cache has scales or another dtype": has_scales or v.dtype != torch.bfloat16,
        "not every token has a slot": slots is None or slots.shape != v.shape[:1],
    }
    variant = (attention.head_dim, attention.rotary_emb.is_neox_style, v.dtype, v.dtype)
    if not _takes("the KV store", obstacles, qk_norm_rope.can_use_qk_norm_rope, *variant):
        return {}
    cache = store.create_fused_set_kv_buffer_arg(v, layer, forward_batch)
    # Padding goes to slot 0, which must stay as it is. Counted from slot 1 that is -1, which our op skips.
    slots = _slots_less_one(forward_batch, layer.layer_id)
    return {"v": v, "k_cache": cache.k_buffer[1:], "v_cache": cache.v_buffer[1:], "slots": slots}


def _attention(original: Original, attention: Any, positions: Tensor, hidden_states: Any, forward_batch: Any) -> Any:
    from sglang.srt.layers.layernorm import RMSNorm
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding
    from sglang.srt.models.qwen3 import Qwen3Attention

    rope, q_norm, k_norm, kind = attention.rotary_emb, attention.q_norm, attention.k_norm, type(attention.rotary_emb)
    are_plain = type(attention) is Qwen3Attention and type(q_norm) is type(k_norm) is RMSNorm
    if not are_plain:
        return original(attention, positions, hidden_states, forward_batch)
    dtype = q_norm.weight.dtype
    # A subclass that keeps these methods differs only in its table.
    reads_table = all(
        getattr(kind, name, None) is getattr(RotaryEmbedding, name) for name in ("forward", "forward_cuda")
    )
    are_unusual = any(any(_rms_obstacles(each).values()) for each in (q_norm, k_norm))
    obstacles = {
        "inference is to be deterministic": _must_repeat_sglangs_bits(),
        "its RoPE is more than a table": not reads_table or positions.dim() != 1 or rope.position_start != 0,
        "its norms differ from the plain ones": are_unusual or q_norm.variance_epsilon != k_norm.variance_epsilon,
    }
    variant = (attention.head_dim, rope.is_neox_style, dtype)
    if not _takes("QK norm + RoPE", obstacles, qk_norm_rope.can_use_qk_norm_rope, *variant):
        return original(attention, positions, hidden_states, forward_batch)
    q, k, v = _project(attention.qkv_proj, hidden_states).split([attention.q_size, *[attention.kv_size] * 2], -1)
    store: dict[str, Any] = _kv_store(attention, v, forward_batch)
    qk_norm_rope.qk_norm_rope(
        q, k, positions, rope.cos_sin_cache, head_dim=attention.head_dim, is_neox=rope.is_neox_style,
        eps=q_norm.variance_epsilon, q_weight=q_norm.weight.data, k_weight=k_norm.weight.data, **store,
    )  # fmt: skip
    return attention.o_proj(attention.attn(q, k, v, forward_batch, save_kv_cache=not store))[0]


HOOKS: dict[str, Callable[..., Any]] = {
    "layers.layernorm.RMSNorm.forward_cuda": _rmsnorm,
    "layers.layernorm.GemmaRMSNorm.forward_cuda": _gemma_rmsnorm,
    "layers.layernorm.Gemma3RMSNorm.forward_cuda": _gemma_rmsnorm,
    "layers.activation.SiluAndMul.forward_cuda": _activation,
    "layers.activation.GeluAndMul.forward_cuda": _activation,
    "models.qwen2.Qwen2MLP.forward": _mlp,
    "models.qwen3.Qwen3Attention.forward": _attention,
    "models.qwen3.Qwen3DecoderLayer.__init__": _new_layer,
}


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if not sglang.__version__.startswith(VERSION):
        log.warning("jit-kernel's plugin is for SGLang %sx, so it leaves %s alone", VERSION, sglang.__version__)
    elif torch.version.hip is None:
        for target, hook in HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
