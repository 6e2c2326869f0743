"""What is measured: an op, its arguments at a token count, and the bytes it must move."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import jit_kernel as jk
from jit_kernel.ops.machinery.op import OPS

GRID = (1, 64, 512, 4096, 32768)
EPS, BASE = 1e-6, 1e6
FLOAT8 = torch.float8_e4m3fn
DEVICE = "cuda"  # the tests set the CPU; asking torch here would start CUDA before the workers fork

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    make: Callable[[int], Arguments]
    bytes_per_token: int  # activations, caches and the token's row of a table; not weights or indices
    grid: tuple[int, ...] = GRID
    aligned_twin: str | None = None

    def bind(self, arguments: Arguments, module: Any = jk) -> Callable[[], Any]:
        """A call with arguments by position where possible, as servers write it."""
        function = getattr(module, self.op)
        bound = inspect.signature(function).bind(**arguments)
        return functools.partial(function, *bound.args, **bound.kwargs)

    def results(self, arguments: Arguments) -> list[Tensor]:
        """What the op writes, `out` first."""
        names = sorted(OPS[self.op].writes, key=lambda name: name != "out")
        return [arguments[name] for name in names if arguments.get(name) is not None]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).to(dtype)


def _gain(size: int) -> Tensor:
    return 1 + randn(size) / 8


@functools.cache
def table(dim: int) -> Tensor:
    return jk.RopeConfig.from_axes([dim], BASE).cos_sin_cache(max(GRID), device=DEVICE)


def _fused(q: int, kv: int, dim: int, is_neox: bool = True) -> Case:
    def make(tokens: int) -> Arguments:
        return dict(
            qkv=randn(tokens, (q + 2 * kv) * dim), num_heads_q=q, num_heads_k=kv, num_heads_v=kv, head_dim=dim, eps=EPS,
            q_weight=_gain(dim), k_weight=_gain(dim), base=BASE, is_neox=is_neox,
            position_ids=torch.arange(tokens, dtype=torch.int32, device=DEVICE), factor=1.0, low=0.0, high=0.0,
            attention_factor=1.0,
        )  # fmt: skip

    name = f"fused_qk_norm_rope {q}/{kv}x{dim}{'' if is_neox else ' interleaved'}"
    return Case(name, "fused_qk_norm_rope", make, 4 * (q + kv) * dim)


def _packed(tokens: int) -> tuple[Tensor, ...]:
    return randn(tokens, 48, 128).split([32, 8, 8], dim=1)


def _qk(label: str, cache: torch.dtype | None = None, axes: bool = False) -> Case:
    def make(tokens: int) -> Arguments:
        (q, k, v), positions = _packed(tokens), torch.arange(tokens, device=DEVICE)
        arguments = dict(
            q=q, k=k, positions=positions, cos_sin_cache=table(128), q_weight=_gain(128), k_weight=_gain(128)
        )
        if axes:
            arguments |= dict(positions=torch.stack([positions, positions // 2, positions // 3]))
            arguments |= dict(axis_map=torch.arange(64, dtype=torch.int32, device=DEVICE) % 3)
        if cache:
            arguments |= {name: randn(tokens, 8, 128, dtype=cache) for name in ("k_cache", "v_cache")}
            arguments |= dict(v=v, slots=torch.randperm(tokens, device=DEVICE))
        if cache == FLOAT8:
            arguments |= {name: torch.full((), 0.1, device=DEVICE) for name in ("k_scale", "v_scale")}
        return arguments

    stored = 1024 * (2 + 2 * cache.itemsize) if cache else 0
    return Case(f"qk_norm_rope 32/8x128{label}", "qk_norm_rope", make, 4 * 41 * 128 + stored)


def _norm(op: str, width: int, twin: int | None = None, per_token_scale: bool = False) -> Case:
    def make(tokens: int) -> Arguments:
        arguments = dict(input=randn(tokens, width), weight=_gain(width), eps=EPS)
        if "add" in op:
            arguments["residual"] = randn(tokens, width)
        if "quant" in op:
            arguments["out"] = randn(tokens, width, dtype=FLOAT8)
            arguments["scale"] = None if per_token_scale else torch.full((1,), 0.1, device=DEVICE)
            arguments["scale_out"] = randn(tokens, 1, dtype=torch.float32) if per_token_scale else None
        elif "add" not in op:
            arguments["out"] = randn(tokens, width)
        return arguments

    moved = width * (2 + 4 * ("add" in op) + (1 if "quant" in op else 2))
    name = f"{op} {width}{' per token' * per_token_scale}"
    return Case(name, op, make, moved, aligned_twin=f"{op} {twin}" if twin else None)


def _misaligned_norm(tokens: int) -> Arguments:
    x, out = (randn(tokens, 4097)[:, 1:] for _ in range(2))
    return dict(input=x, weight=_gain(4096), eps=EPS, out=out)


def _quantize(op: str, width: int, group_size: int | None = 128) -> Case:
    halves, groups, add = 1 + ("mul" in op), width // (group_size or width), "add" in op

    def make(tokens: int) -> Arguments:
        scales = randn(groups, (tokens + 3) // 4 * 4, dtype=torch.float32).T[:tokens]  # as DeepGEMM reads them
        arguments = dict(input=randn(tokens, halves * width), out=randn(tokens, width, dtype=FLOAT8))
        if add:
            arguments |= dict(residual=randn(tokens, width), weight=_gain(width), scale=None, eps=EPS)
        return arguments | dict(scale_out=scales, group_size=group_size)

    name = f"{op} {width} {f'in groups of {group_size}' if group_size else 'per token'}"
    return Case(name, op, make, (2 * halves + 4 * add + 1) * width + 4 * groups)


def _layernorm(op: str, width: int) -> Case:
    def make(tokens: int) -> Arguments:
        arguments = dict(input=randn(1, tokens, width), eps=EPS, scale=randn(1, 1, width), shift=randn(1, 1, width))
        if op == "layernorm":
            return arguments | dict(out=randn(1, tokens, width))
        return arguments | dict(residual=randn(1, tokens, width), gate=randn(1, 1, width))

    return Case(f"{op} {width} with modulation", op, make, (4 if op == "layernorm" else 8) * width)


def _gated_norm(tokens: int) -> Arguments:
    x, gate, out = (randn(tokens * 32, 128) for _ in range(3))
    return dict(input=x, gate=gate, weight=_gain(128), eps=EPS, out=out)


def _mla(heads: int) -> Case:
    def make(tokens: int) -> Arguments:
        return dict(
            q_pe=randn(tokens, heads, 192)[..., 128:], latent=randn(tokens, 576), weight=_gain(512),
            positions=torch.arange(tokens, device=DEVICE), cos_sin_cache=table(64), cache=randn(tokens + 1, 576),
            slots=torch.randperm(tokens, device=DEVICE) + 1,  # SGLang skips slot 0
        )  # fmt: skip

    return Case(f"mla_norm_rope_store {heads} heads", "mla_norm_rope_store", make, 4 * heads * 64 + 6 * 576 + 4 * 64)


def _across_heads(tokens: int) -> Arguments:
    return dict(
        q=randn(tokens, 40, 128), k=randn(tokens, 40, 128), positions=torch.arange(tokens, device=DEVICE),
        cos_sin_cache=table(128), is_neox=False, q_weight=_gain(5120), k_weight=_gain(5120), norm_across_heads=True,
    )  # fmt: skip


def _narrow_norm(label: str, rows: Callable[[int], Tensor]) -> Case:
    def make(tokens: int) -> Arguments:
        x = rows(tokens)
        return dict(input=x, weight=_gain(128), eps=EPS, out=randn(*x.shape))

    return Case(f"rmsnorm 32x128{label}", "rmsnorm", make, 4 * 32 * 128)


def _activation(op: str, width: int, twin: int | None = None) -> Case:
    halves = 1 if op == "gelu_quick" else 2

    def make(tokens: int) -> Arguments:
        return dict(input=randn(tokens, halves * width), out=randn(tokens, width))

    return Case(f"{op} {width}", op, make, 2 * (halves + 1) * width, aligned_twin=f"{op} {twin}" if twin else None)


def _rotary(tokens: int) -> Arguments:
    q, k, _ = _packed(tokens)
    return dict(positions=torch.arange(tokens, device=DEVICE), query=q, key=k, head_size=128, cos_sin_cache=table(128))


def _by_token(op: str, table_width: int) -> Case:
    def make(tokens: int) -> Arguments:
        cos, sin = (half[:tokens].repeat(1, table_width // 64) for half in table(128).chunk(2, dim=1))
        return dict(x=randn(1, tokens, 32, 128), cos=cos, sin=sin, out=randn(1, tokens, 32, 128))

    return Case(f"{op} 32x128", op, make, 4 * 32 * 128 + 8 * table_width)


def _concat_k(tokens: int) -> Arguments:
    return dict(
        k=randn(tokens, 128, 192), k_nope=randn(tokens, 128, 256)[..., :128], k_rope=randn(tokens, 1, 576)[..., 512:]
    )


def _concat_q(tokens: int) -> Arguments:
    return dict(
        a=randn(32, tokens, 512).transpose(0, 1), b=randn(tokens, 32, 192)[..., 128:], out=randn(tokens, 32, 576)
    )


def _upload(_: int) -> Arguments:
    counts = torch.randint(1000, (256,), dtype=torch.int32, pin_memory=DEVICE == "cuda")
    return dict(input=counts, output=torch.zeros_like(counts, device=DEVICE))


_ALL = [
    _fused(32, 8, 128),
    _fused(32, 8, 128, is_neox=False),
    _fused(8, 1, 128),
    _fused(64, 8, 64),
    _fused(16, 2, 256),
    _qk(""),
    _qk(" mrope", axes=True),
    _qk(" + KV store", torch.bfloat16),
    _qk(" + float8 KV store", FLOAT8),
    Case("qk_norm_rope across 40x128", "qk_norm_rope", _across_heads, 4 * 81 * 128),
    _mla(16),
    _mla(128),
    _norm("rmsnorm", 4096),
    Case("rmsnorm 4096 misaligned", "rmsnorm", _misaligned_norm, 4 * 4096, aligned_twin="rmsnorm 4096"),
    _norm("rmsnorm", 5120),
    _norm("rmsnorm", 5125, twin=5120),
    _norm("rmsnorm", 7168),
    _norm("rmsnorm", 16384),
    _narrow_norm("", lambda tokens: randn(tokens * 32, 128)),
    _narrow_norm(" of a packed QKV", lambda tokens: _packed(tokens)[0][None]),
    _norm("gemma_rmsnorm", 4096),
    *(_norm("fused_add_rmsnorm", width) for width in (1024, 4096, 7168)),
    _norm("gemma_fused_add_rmsnorm", 4096),
    _norm("rmsnorm_quant", 4096),
    _norm("rmsnorm_quant", 4096, per_token_scale=True),
    _norm("fused_add_rmsnorm_quant", 4096),
    _quantize("fused_add_rmsnorm_quant", 7168),
    _layernorm("layernorm", 3072),
    _layernorm("fused_add_layernorm", 3072),
    Case("gated_rmsnorm 32x128", "gated_rmsnorm", _gated_norm, 6 * 32 * 128),
    _activation("silu_and_mul", 14336),
    _activation("silu_and_mul", 3424),
    _activation("silu_and_mul", 3420, twin=3424),
    _activation("gelu_and_mul", 14336),
    _activation("gelu_tanh_and_mul", 14336),
    _activation("gelu_quick", 4096),
    _quantize("quantize_fp8", 7168),
    _quantize("quantize_fp8", 7168, None),
    _quantize("silu_and_mul_quant", 2048),
    _quantize("silu_and_mul_quant", 14336),
    _quantize("silu_and_mul_quant", 14336, None),
    Case("rotary_embedding 32/8x128", "rotary_embedding", _rotary, 4 * 41 * 128),
    _by_token("apply_rotary_embedding", 64),
    _by_token("apply_rotary_emb", 128),
    Case("concat_mla_k 128 heads", "concat_mla_k", _concat_k, 2 * (128 * (128 + 192) + 64)),
    Case("concat_mla_absorb_q 32 heads", "concat_mla_absorb_q", _concat_q, 4 * 32 * 576),
    Case("copy_to_gpu_no_ce 256 int32", "copy_to_gpu_no_ce", _upload, 1024, grid=(1,)),
]
CASES = {case.name: case for case in _ALL}
