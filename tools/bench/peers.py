"""The other implementations.

An adapter takes the op's name and our arguments, and returns a call with no arguments, or None if
the peer has no such kernel. A call that returns a tensor, or a pair, gives its first results that way.
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from . import baseline
from .cases import EPS, Arguments, Case, table
from .in_torch import in_torch

Call = Callable[[], Any]
OURS = "jit-kernel"
PACKAGES = {"sglang": "sglang", "flashinfer": "flashinfer", "torch": "torch", "compile": "torch"}
CACHE_VARIABLES = ("JIT_KERNEL_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")


def _sglang(module: str) -> Any:
    return importlib.import_module(f"sglang.kernels.ops.{module}")


def _as_table_op(op: str, a: Any) -> Any:
    """The arguments of either fused op, as a kernel that reads a table wants them."""
    if op == "qk_norm_rope":
        return (
            None
            if vars(a).keys() & {"axis_map", "k_scale", "norm_across_heads"}
            else SimpleNamespace(**vars(a), is_neox=True)
        )
    if op != "fused_qk_norm_rope":
        return None
    q, k, _ = a.qkv.unflatten(1, (-1, a.head_dim)).split([a.num_heads_q, a.num_heads_k, a.num_heads_v], dim=1)
    return SimpleNamespace(**vars(a), q=q, k=k, positions=a.position_ids, cos_sin_cache=table(a.head_dim))


def sglang(op: str, a: Any) -> Call | None:
    if op == "fused_qk_norm_rope":
        return partial(_sglang("attention.fused_qknorm_rope").fused_qk_norm_rope, *vars(a).values())
    if op == "rmsnorm" and a.input.dim() > 2:
        return partial(
            _sglang("diffusion.norm.rmsnorm_onepass_triton").triton_one_pass_rms_norm, a.input, a.weight, EPS
        )
    if op == "rmsnorm" and _sglang("layernorm.norm").is_supported_rmsnorm_hidden_size(a.input.shape[-1]):
        return partial(_sglang("layernorm.norm").rmsnorm, a.input, a.weight, a.out, EPS)
    if op == "fused_add_rmsnorm":
        return partial(_sglang("layernorm.norm").fused_add_rmsnorm, a.input, a.residual, a.weight, EPS)
    if op.endswith("norm_quant") and a.scale is not None:
        inputs = (a.input, a.residual) if "add" in op else (a.input,)
        return partial(getattr(_sglang("layernorm.norm"), op), *inputs, a.weight, a.scale, a.out, EPS)
    if op == "layernorm":
        modulate = importlib.import_module("sglang.kernels.kda_kernels.layernorm_modulate_triton")
        return partial(modulate.fused_layernorm_modulate_raw, a.input, a.scale[0], a.shift[0], EPS)
    if op == "fused_add_layernorm":
        fused = _sglang("diffusion.norm.scale_residual_norm_scale_shift_triton")
        tensors = dict(
            residual=a.residual, x=a.input, gate=a.gate, shift=a.shift, scale=a.scale, weight=None, bias=None
        )
        return partial(fused.fused_scale_residual_norm_scale_shift_triton, **tensors, eps=EPS)
    if op == "gated_rmsnorm":
        gated = partial(
            _sglang("attention.fla.layernorm_gated").rms_norm_gated, norm_before_gate=True, is_rms_norm=True
        )
        return partial(gated, x=a.input, weight=a.weight, bias=None, z=a.gate, eps=EPS)
    if getattr(a, "group_size", None) and "norm" not in op:
        quantize = _sglang("quantization.per_token_group_quant").per_token_group_quant
        return partial(quantize, a.input, a.out, a.scale_out, a.group_size, fuse_silu_and_mul=op != "quantize_fp8")
    if op.endswith("_and_mul"):
        return partial(getattr(_sglang("activation.activation"), op), a.input, a.out)
    if op == "rotary_embedding":
        rope = _sglang("attention.rope").apply_rope_inplace
        return partial(rope, a.query, a.key, a.cos_sin_cache, a.positions, is_neox=True)
    if op == "apply_rotary_embedding":
        return partial(_sglang("diffusion.rope.rotary_triton").apply_rotary_embedding, a.x, a.cos, a.sin)
    if op.startswith("concat"):
        return partial(getattr(_sglang("attention.concat_mla"), op), *vars(a).values())
    return None


def sglang_table(op: str, a: Any) -> Call | None:
    if not (t := _as_table_op(op, a)) or not t.is_neox or hasattr(t, "v"):
        return None
    tensors = (t.q.flatten(1), t.k.flatten(1), t.q_weight, t.k_weight, t.cos_sin_cache, t.positions)
    return partial(_sglang("attention.qk_norm_rope").qk_norm_rope, *tensors, t.q.shape[-1], EPS)


def sglang_by_row(op: str, a: Any) -> Call | None:
    """Its second kernel for SiLU with quantising, which has a block for each row and is the faster on few tokens."""
    if op != "silu_and_mul_quant" or not a.group_size or a.out.shape[-1] > 8192:
        return None
    quantize = _sglang("activation.silu_and_mul_clamp").silu_and_mul_contig_post_quant
    return partial(quantize, a.input, a.out, a.scale_out, a.group_size)


def _in_turn(*calls: Call) -> Call:
    def run() -> None:
        for call in calls:
            call()

    return run


def sglang_three_kernels(op: str, a: Any) -> Call | None:
    if op != "mla_norm_rope_store" and not hasattr(a, "norm_across_heads"):
        return None
    norm, rope = _sglang("layernorm.norm").rmsnorm, _sglang("attention.rope").apply_rope_inplace
    if op == "qk_norm_rope":
        q, k = a.q.flatten(1), a.k.flatten(1)
        turn = partial(rope, a.q, a.k, a.cos_sin_cache, a.positions, is_neox=False)
        return _in_turn(partial(norm, q, a.q_weight, q, EPS), partial(norm, k, a.k_weight, k, EPS), turn)
    compressed, key = a.latent.split([512, 64], dim=1)
    return _in_turn(
        partial(norm, compressed, a.weight, compressed, EPS),
        partial(rope, a.q_pe, key[:, None], a.cos_sin_cache, a.positions, is_neox=False),
        partial(_sglang("kvcache.set_mla_kv_buffer").set_mla_kv_buffer, a.cache, a.slots, compressed, key),
    )


def sglang_two_kernels(op: str, a: Any) -> Call | None:
    if op == "fused_add_rmsnorm_quant" and a.scale is None:
        quantize = _sglang("quantization.per_token_group_quant").per_token_group_quant
        norm = partial(_sglang("layernorm.norm").fused_add_rmsnorm, a.input, a.residual, a.weight, EPS)
        return _in_turn(norm, partial(quantize, a.input, a.out, a.scale_out, a.group_size))
    if not (t := _as_table_op(op, a)):
        return None
    norm = partial(_sglang("layernorm.norm").fused_inplace_qknorm, t.q, t.k, t.q_weight, t.k_weight, EPS)
    rope = partial(
        _sglang("attention.rope").apply_rope_inplace, t.q, t.k, t.cos_sin_cache, t.positions, is_neox=t.is_neox
    )
    if hasattr(t, "v"):
        store = (t.v, t.k_cache.flatten(1), t.v_cache.flatten(1), t.cos_sin_cache, t.positions, t.slots)
        rope = partial(_sglang("attention.rope").apply_rope_inplace_with_kvcache, t.q, t.k, *store, is_neox=True)
    return _in_turn(norm, rope)


def flashinfer(op: str, a: Any) -> Call | None:
    def find(module: str, name: str = op) -> Any:
        return getattr(importlib.import_module(f"flashinfer.{module}"), name)

    if op in ("rmsnorm", "gemma_rmsnorm"):
        x, out = (tensor[0] if tensor.dim() == 4 else tensor for tensor in (a.input, a.out))
        return partial(find("norm"), x, a.weight, EPS, out)
    if op.endswith("fused_add_rmsnorm"):
        return partial(find("norm"), a.input, a.residual, a.weight, EPS)
    if op.endswith("norm_quant") and a.scale is not None:
        return partial(
            find("norm"), a.out, *((a.input, a.residual) if "add" in op else (a.input,)), a.weight, a.scale, EPS
        )
    if op == "fused_add_rmsnorm_quant":  # it also writes the bfloat16 norm, and takes the padded scales transposed
        scales = a.scale_out.as_strided((a.scale_out.shape[1], a.scale_out.stride(1)), (a.scale_out.stride(1), 1))
        fused = find("norm", "fused_add_rmsnorm_fp8_block_quant")
        return _in_turn(partial(fused, a.out, scales, torch.empty_like(a.input), a.input, a.residual, a.weight, EPS))
    # With an unaligned half its loads fault, which would end the CUDA context.
    if op.endswith("_and_mul") and a.out.shape[-1] % 8 == 0:
        return partial(find("activation"), a.input, a.out)
    if op == "rotary_embedding":
        rope = find("rope", "apply_rope_with_cos_sin_cache_inplace")
        return partial(rope, a.positions, a.query.flatten(1), a.key.flatten(1), a.head_size, a.cos_sin_cache, True)
    return None


_ADAPTERS: dict[str, dict[str, Callable[[str, Any], Call | None]]] = {
    "sglang": {
        "SGLang": sglang,
        "SGLang table": sglang_table,
        "SGLang by row": sglang_by_row,
        "SGLang 2 kernels": sglang_two_kernels,
        "SGLang 3 kernels": sglang_three_kernels,
    },
    "flashinfer": {"FlashInfer": flashinfer},
    "torch": {"torch": in_torch},
    "compile": {"torch.compile": partial(in_torch, compiled=True)},
}


def installed() -> list[str]:
    return [peer for peer, package in PACKAGES.items() if importlib.util.find_spec(package)]


def implementations(peers: list[str]) -> list[str]:
    return [OURS, *[baseline.NAME] * baseline.is_installed(), *(name for peer in peers for name in _ADAPTERS[peer])]


def bind(implementation: str, case: Case, arguments: Arguments) -> Call | None:
    if implementation == OURS:
        return case.bind(arguments)
    if implementation == baseline.NAME:
        try:
            return case.bind(arguments, baseline.package())
        except (AttributeError, TypeError):  # it lacks the op, or a keyword
            return None
    if "input" in arguments and arguments["input"].data_ptr() % 16 and not implementation.startswith("torch"):
        return None  # a vector load would fault, and end the CUDA context
    adapter = next(group[implementation] for group in _ADAPTERS.values() if implementation in group)
    return adapter(case.op, SimpleNamespace(**arguments))
