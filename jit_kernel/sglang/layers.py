"""Hooks for SGLang's norms and activations, with the float8 quantising that may follow them."""

from typing import Any

import torch
from torch import Tensor

from ..ops import activation, norm, norm_quant, quantize
from ..ops.machinery.expect import has_dense_rows
from .choice import Original, must_repeat_sglangs_bits, takes

_GROUP = 128
_ACTIVATIONS = {None: "silu_and_mul", "tanh": "gelu_tanh_and_mul", "none": "gelu_and_mul"}  # by `approximate`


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
        "inference is to be deterministic": must_repeat_sglangs_bits(),
        "its inputs are strided, and SGLang may add to copies of them": is_copied,
        "its tensors differ in dtype or device": not are_alike,
        "its rows have gaps": not all(map(has_dense_rows, tensors)),
        "its residual is its input, or of another shape": not residual_fits,
    }


def rms_obstacles(module: Any) -> dict[str, object]:
    return {
        "it rounds before the weight": module.cast_x_before_out_mul,
        "its variance is over part of a row": module.variance_size_override is not None,
    }


def _norm_and_quantize(module: Any, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """The norm, which carries its float8 form to the projection that follows. Any other reader sees a plain tensor."""
    linear = vars(module).get("_jit_kernel_feeds")
    layout = _scale_layout(linear) if linear is not None and x.dim() == 2 else None
    probe = norm_quant.can_use_rmsnorm_quant if residual is None else norm_quant.can_use_fused_add_rmsnorm_quant
    if not (layout and takes("RMSNorm + float8", {}, probe, x.shape[-1], x.dtype, extended=True)):
        return None
    op: Any = norm_quant.rmsnorm_quant if residual is None else norm_quant.fused_add_rmsnorm_quant
    inputs, out = [x] if residual is None else [x, residual], x.new_empty(x.shape)
    options = {"eps": module.variance_epsilon, "group_size": _GROUP, "scale_layout": layout, "norm_out": out}
    vars(out)["_jit_kernel_float8"] = (linear, op(*inputs, module.weight.data, **options))
    return out


def project(linear: Any, x: Any) -> Tensor:
    meant_for, quantized = getattr(x, "_jit_kernel_float8", (None, None))
    return linear(quantized if meant_for is linear else x)[0]


def new_layer(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Tells a decoder layer's norms which projection each feeds."""
    from sglang.srt.models.qwen3 import Qwen3DecoderLayer

    original(layer, *args, **kwargs)
    if type(layer) is not Qwen3DecoderLayer:
        return
    vars(layer.input_layernorm)["_jit_kernel_feeds"] = layer.self_attn.qkv_proj
    vars(layer.post_attention_layernorm)["_jit_kernel_feeds"] = layer.mlp.gate_up_proj


def rmsnorm(
    original: Original, module: Any, x: Tensor, residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None, quant_linear: Any = None,
) -> Any:  # fmt: skip
    from sglang.srt.layers.layernorm import _fp8_static_input_scale

    linear = module._quant_linear if quant_linear is None else quant_linear
    obstacles = {
        **_norm_obstacles(module, x, residual),
        **rms_obstacles(module),
        "it adds a third tensor": post_residual_addition is not None,
        "SGLang fuses a static float8 scale": linear is not None and _fp8_static_input_scale(linear) is not None,
    }
    probe = norm.can_use_rmsnorm if residual is None else norm.can_use_fused_add_rmsnorm
    if not takes("RMSNorm", obstacles, probe, x.shape[-1], x.dtype):
        return original(module, x, residual, post_residual_addition, quant_linear)
    if (out := _norm_and_quantize(module, x, residual)) is not None:
        return out if residual is None else (out, residual)
    if residual is None:
        return norm.rmsnorm(x, module.weight.data, module.variance_epsilon)
    norm.fused_add_rmsnorm(x, residual, module.weight.data, module.variance_epsilon)
    return x, residual


def gemma_rmsnorm(
    original: Original, module: Any, x: Tensor, residual: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    adds_more = any(each is not None for each in (*args, *kwargs.values()))
    obstacles = {**_norm_obstacles(module, x, residual), "it adds a third tensor": adds_more}
    probe = norm.can_use_rmsnorm if residual is None else norm.can_use_fused_add_rmsnorm
    if not takes("Gemma's RMSNorm", obstacles, probe, x.shape[-1], x.dtype):
        return original(module, x, residual, *args, **kwargs)
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    if residual is None:
        return norm.gemma_rmsnorm(x, module.weight.data, eps)
    norm.gemma_fused_add_rmsnorm(x, residual, module.weight.data, eps)
    return x, residual


def gated_activation(original: Original, module: Any, x: Tensor) -> Any:
    name = _ACTIVATIONS.get(getattr(module, "approximate", None))
    obstacles = {"inference is to be deterministic": must_repeat_sglangs_bits()}
    if name and takes(name, obstacles, getattr(activation, f"can_use_{name}"), x.dtype):
        return getattr(activation, name)(x)
    return original(module, x)


def float8_mlp(original: Original, mlp: Any, x: Any, forward_batch: Any = None) -> Any:
    from sglang.srt.layers.activation import SiluAndMul

    layout = _scale_layout(mlp.down_proj)
    if not layout:
        return original(mlp, x, forward_batch)
    obstacles = {"it is not the plain gated SiLU": type(mlp.act_fn) is not SiluAndMul or mlp.dual_gemm.mode is not None}
    if not takes("SiLU + float8", obstacles, quantize.can_use_silu_and_mul_quant, torch.bfloat16):
        return original(mlp, x, forward_batch)
    quantized = quantize.silu_and_mul_quant(project(mlp.gate_up_proj, x), group_size=_GROUP, scale_layout=layout)
    return mlp.down_proj(quantized, forward_batch=forward_batch)[0]
