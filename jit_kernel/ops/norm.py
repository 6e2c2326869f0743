"""RMSNorm over the last dimension, with its residual, Gemma and float8 forms."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import outputs
from ..checks import expect
from ..checks import norm as checks
from ..kernel import Variant
from ..probes import probe
from .declare import BOTH, builtin_kernel
from .dispatch import Op, Routes, dispatcher

KERNEL = builtin_kernel("rmsnorm", row_size=("small", "medium", "large"), add=BOTH, quant=BOTH, dtype=expect.FLOATS)


def variant(hidden_size: int, dtype: torch.dtype, *, add: bool = False, quant: bool = False) -> Variant:
    expect.integer("hidden_size", hidden_size, 0, checks.MAX_WIDTH)
    row_bytes = hidden_size * (4 if dtype == torch.float32 else 2)
    # What a block holds in registers: see ops/rmsnorm/params.h.
    row_size = "small" if row_bytes <= 8192 else "medium" if row_bytes <= 32768 else "large"
    return {"row_size": row_size, "add": add, "quant": quant, "dtype": dtype}


def _declare(name: str, check: Callable[..., None], *writes: str) -> Routes:
    form = {"add": "residual" in writes, "quant": "scale_out" in writes}
    return dispatcher(Op(name, KERNEL, check, writes, lambda input: variant(input.shape[-1], input.dtype, **form)))


_rmsnorm = _declare("rmsnorm", checks.rmsnorm, "out")
_gemma = _declare("gemma_rmsnorm", checks.rmsnorm, "out")
_add = _declare("fused_add_rmsnorm", checks.fused_add_rmsnorm, "input", "residual")
_gemma_add = _declare("gemma_fused_add_rmsnorm", checks.fused_add_rmsnorm, "input", "residual")
_quant = _declare("rmsnorm_quant", checks.rmsnorm_quant, "out", "scale_out")
_add_quant = _declare("fused_add_rmsnorm_quant", checks.fused_add_rmsnorm_quant, "residual", "out", "scale_out")


def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`input / sqrt(mean(input²) + eps) * weight` over the last dimension."""
    out = outputs.like(input) if out is None else out
    _rmsnorm[is_dynamo_compiling()](input, weight, eps, out, enable_pdl)
    return out


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rmsnorm` with `1 + weight`, added in float32."""
    out = outputs.like(input) if out is None else out
    _gemma[is_dynamo_compiling()](input, weight, eps, out, enable_pdl)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Another name for `rmsnorm`."""
    return rmsnorm(x, weight, eps)


def triton_one_pass_rms_norm(x: Tensor, w: Tensor, eps: float = 1e-6) -> Tensor:
    """Another name for `rmsnorm`. No Triton is involved."""
    return rmsnorm(x, w, eps)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Store `input + residual` in `residual`, and the `rmsnorm` of the unrounded sum in `input`."""
    _add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`fused_add_rmsnorm` with `1 + weight`, added in float32."""
    _gemma_add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl)


def rmsnorm_quant(
    input: Tensor, weight: Tensor, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`rmsnorm(input) / scale` as saturated float8_e4m3fn. Returns that and the scale.

    `scale` is one float32 value. If None, each row gets `max(|row|) / 448`, returned with shape `[..., 1]`.
    """
    result, row_scales = outputs.quantized(input, scale, out, scale_out)
    _quant[is_dynamo_compiling()](input, weight, scale, eps, result, row_scales, enable_pdl)
    return result, row_scales if scale is None else scale


def fused_add_rmsnorm_quant(
    input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Store `input + residual` in `residual`, and return `rmsnorm_quant` of the unrounded sum. `input` is kept."""
    result, row_scales = outputs.quantized(input, scale, out, scale_out)
    _add_quant[is_dynamo_compiling()](input, residual, weight, scale, eps, result, row_scales, enable_pdl)
    return result, row_scales if scale is None else scale


@probe
def can_use_rmsnorm(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `rmsnorm`, its other names and `gemma_rmsnorm` run on the current GPU."""
    KERNEL.load(**variant(hidden_size, dtype))


@probe
def can_use_fused_add_rmsnorm(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `fused_add_rmsnorm` and its Gemma form run on the current GPU."""
    KERNEL.load(**variant(hidden_size, dtype, add=True))


@probe
def can_use_rmsnorm_quant(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `rmsnorm_quant` runs on the current GPU, with either kind of scale."""
    KERNEL.load(**variant(hidden_size, dtype, quant=True))


@probe
def can_use_fused_add_rmsnorm_quant(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `fused_add_rmsnorm_quant` runs on the current GPU, with either kind of scale."""
    KERNEL.load(**variant(hidden_size, dtype, add=True, quant=True))


can_use_gemma_rmsnorm = can_use_rms_norm = can_use_triton_one_pass_rms_norm = can_use_rmsnorm
can_use_gemma_fused_add_rmsnorm = can_use_fused_add_rmsnorm
