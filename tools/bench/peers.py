"""The other implementations.

An adapter takes the op's name and our arguments, and returns a call with no arguments, or None if
the peer has no such kernel. A call that returns a tensor gives its first result that way.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import baseline
from .cases import EPS, FLOAT8, Arguments, Case, table

Call = Callable[[], Any]
OURS = "jit-kernel"
PACKAGES = {"sglang": "sglang", "flashinfer": "flashinfer", "torch": "torch", "compile": "torch"}
CACHE_VARIABLES = ("JIT_KERNEL_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")


def _sglang(module: str) -> Any:
    return importlib.import_module(f"sglang.kernels.ops.{module}")


def _as_table_op(op: str, a: Any) -> Any:
    """The arguments of either fused op, as a kernel that reads a table wants them."""
    if op == "qk_norm_rope":
        return None if hasattr(a, "axis_map") or hasattr(a, "k_scale") else SimpleNamespace(**vars(a), is_neox=True)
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
    if getattr(a, "group_size", None):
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


def sglang_two_kernels(op: str, a: Any) -> Call | None:
    if not (t := _as_table_op(op, a)):
        return None
    norm = partial(_sglang("layernorm.norm").fused_inplace_qknorm, t.q, t.k, t.q_weight, t.k_weight, EPS)
    rope = partial(
        _sglang("attention.rope").apply_rope_inplace, t.q, t.k, t.cos_sin_cache, t.positions, is_neox=t.is_neox
    )
    if hasattr(t, "v"):
        store = (t.v, t.k_cache.flatten(1), t.v_cache.flatten(1), t.cos_sin_cache, t.positions, t.slots)
        rope = partial(_sglang("attention.rope").apply_rope_inplace_with_kvcache, t.q, t.k, *store, is_neox=True)
    return lambda: (norm(), rope())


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
    # With an unaligned half its loads fault, which would end the CUDA context.
    if op.endswith("_and_mul") and a.out.shape[-1] % 8 == 0:
        return partial(find("activation"), a.input, a.out)
    if op == "rotary_embedding":
        rope = find("rope", "apply_rope_with_cos_sin_cache_inplace")
        return partial(rope, a.positions, a.query.flatten(1), a.key.flatten(1), a.head_size, a.cos_sin_cache, True)
    return None


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def _add_rms(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return _rms(residual.add_(x), weight)


def _quantize(y: Tensor, scale: Tensor | None, scale_out: Tensor | None) -> Tensor:
    y = y.float()
    if scale is None:
        scale = scale_out.copy_(y.abs().amax(-1, keepdim=True) / 448)
    return (y / scale).clamp(-448, 448).to(FLOAT8)


def _quantize_groups(y: Tensor, scale_out: Tensor) -> Tensor:
    return _quantize(y.unflatten(-1, (scale_out.shape[-1], -1)), None, scale_out[..., None]).flatten(-2)


def _gate(x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return activation(gate) * up


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)


def _rotate_adjacent(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2).to(x.dtype)


def _rotate_in_place(positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor) -> None:
    cos, sin = (half.repeat(1, 2) for half in cos_sin_cache[positions].chunk(2, dim=-1))
    query.copy_(_rotate_halves(query, cos, sin))
    key.copy_(_rotate_halves(key, cos, sin))


# As a model's author would write them. Their parameters name the arguments they take.
_IN_TORCH: dict[str, Callable[..., Any]] = {
    "rmsnorm": lambda input, weight: _rms(input, weight),
    "gemma_rmsnorm": lambda input, weight: _rms(input, 1 + weight),
    "fused_add_rmsnorm": lambda input, residual, weight: _add_rms(input, residual, weight),
    "gemma_fused_add_rmsnorm": lambda input, residual, weight: _add_rms(input, residual, 1 + weight),
    "rmsnorm_quant": lambda input, weight, scale, scale_out: _quantize(_rms(input, weight), scale, scale_out),
    "silu_and_mul": lambda input: _gate(input, F.silu),
    "gelu_and_mul": lambda input: _gate(input, F.gelu),
    "gelu_tanh_and_mul": lambda input: _gate(input, lambda x: F.gelu(x, approximate="tanh")),
    "gelu_quick": lambda input: input * torch.sigmoid(1.702 * input),
    "rotary_embedding": _rotate_in_place,
    "apply_rotary_embedding": _rotate_adjacent,
    "apply_rotary_emb": _rotate_halves,
    "quantize_fp8": lambda input, scale_out: _quantize_groups(input, scale_out),
    "silu_and_mul_quant": lambda input, scale_out: _quantize_groups(_gate(input, F.silu), scale_out),
    "concat_mla_k": lambda k_nope, k_rope: torch.cat([k_nope, k_rope.expand(-1, k_nope.shape[1], -1)], dim=-1),
    "concat_mla_absorb_q": lambda a, b: torch.cat([a, b], dim=-1),
    "copy_to_gpu_no_ce": lambda input, output: output.copy_(input, non_blocking=True),
}


@functools.cache
def _compiled(op: str) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    return torch.compile(_IN_TORCH[op], dynamic=False, fullgraph=True, options={"compile_threads": 1})


def in_torch(op: str, a: Any, *, compiled: bool = False) -> Call | None:
    if op not in _IN_TORCH or (compiled and op == "copy_to_gpu_no_ce"):
        return None
    code = _IN_TORCH[op].__code__
    arguments = [getattr(a, name) for name in code.co_varnames[: code.co_argcount]]
    return partial(_compiled(op) if compiled else _IN_TORCH[op], *arguments)


_ADAPTERS: dict[str, dict[str, Callable[[str, Any], Call | None]]] = {
    "sglang": {"SGLang": sglang, "SGLang table": sglang_table, "SGLang 2 kernels": sglang_two_kernels},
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
        return case.bind(arguments, baseline.package()) if hasattr(baseline.package(), case.op) else None
    adapter = next(group[implementation] for group in _ADAPTERS.values() if implementation in group)
    return adapter(case.op, SimpleNamespace(**arguments))
