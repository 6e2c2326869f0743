"""Each op as a model's author would write it in torch: a peer as it stands, and under torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import EPS, FLOAT8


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


def _modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def _add_norm_quantize(
    input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor | None, scale_out: Tensor
) -> Tensor:
    total = input.float() + residual
    residual.copy_(total)
    normed = _rms(total, weight.float())
    return _quantize(normed, scale, None) if scale is not None else _quantize_groups(normed, scale_out)


def _mla(
    q_pe: Tensor, latent: Tensor, weight: Tensor, positions: Tensor, cos_sin_cache: Tensor, cache: Tensor, slots: Tensor
) -> None:
    cos, sin = cos_sin_cache[positions].chunk(2, dim=-1)
    q_pe.copy_(_rotate_adjacent(q_pe, cos, sin))
    compressed, key = latent.split([len(weight), q_pe.shape[-1]], dim=-1)
    cache[slots] = latent.copy_(
        torch.cat([_rms(compressed, weight), _rotate_adjacent(key[:, None], cos, sin)[:, 0]], -1)
    )


def _across_heads(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cos_sin_cache: Tensor
) -> None:
    cos, sin = cos_sin_cache[positions].chunk(2, dim=-1)
    for x, weight in ((q, q_weight), (k, k_weight)):
        x.copy_(_rotate_adjacent(_rms(x.flatten(1), weight).view(x.shape), cos, sin))


# Their parameters name the arguments that they take.
_IN_TORCH: dict[str, Callable[..., Any]] = {
    "rmsnorm": lambda input, weight: _rms(input, weight),
    "gemma_rmsnorm": lambda input, weight: _rms(input, 1 + weight),
    "fused_add_rmsnorm": lambda input, residual, weight: _add_rms(input, residual, weight),
    "gemma_fused_add_rmsnorm": lambda input, residual, weight: _add_rms(input, residual, 1 + weight),
    "rmsnorm_quant": lambda input, weight, scale, scale_out: _quantize(_rms(input, weight), scale, scale_out),
    "fused_add_rmsnorm_quant": _add_norm_quantize,
    "layernorm": lambda input, scale, shift: _modulate(input, scale, shift),
    "fused_add_layernorm": lambda input, residual, gate, scale, shift: _modulate(
        residual.add_(gate * input), scale, shift
    ),
    "gated_rmsnorm": lambda input, gate, weight: _rms(input, weight) * F.silu(gate),
    "mla_norm_rope_store": _mla,
    "across heads": _across_heads,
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


def in_torch(op: str, a: Any, *, compiled: bool = False) -> Callable[[], Any] | None:
    op = "across heads" if hasattr(a, "norm_across_heads") else op
    if op not in _IN_TORCH or (compiled and op == "copy_to_gpu_no_ce"):
        return None
    code = _IN_TORCH[op].__code__
    arguments = [getattr(a, name) for name in code.co_varnames[: code.co_argcount]]
    return functools.partial(_compiled(op) if compiled else _IN_TORCH[op], *arguments)
