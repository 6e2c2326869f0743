"""The norms in plain torch."""

from torch import Tensor

from .. import outputs
from ..checks import norm as checks
from ..checks.expect import validate
from .steps import LARGEST_FLOAT8, normalize, to_float8

_SMALLEST_SCALE = 1e-12


def _norm(
    op: str, offset: float, input: Tensor, weight: Tensor, eps: float, out: Tensor | None, enable_pdl: bool | None
) -> Tensor:
    out = outputs.like(input) if out is None else out
    validate(op, checks.rmsnorm, input, weight, eps, out, enable_pdl)
    return out.copy_(normalize(input, weight, eps, offset))


def _add(input: Tensor, residual: Tensor) -> Tensor:
    """Store the rounded sum, and return the unrounded one."""
    total = input.float() + residual.float()
    residual.copy_(total)
    return total


def _quantize(x: Tensor, scale: Tensor | None, out: Tensor, scale_out: Tensor) -> tuple[Tensor, Tensor]:
    if scale is not None:
        return out.copy_(to_float8(x, scale.reshape(()))), scale
    if x.numel():
        scale_out.copy_((x.abs().amax(-1, keepdim=True) / LARGEST_FLOAT8).clamp(min=_SMALLEST_SCALE))
    return out.copy_(to_float8(x, scale_out)), scale_out


def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _norm("rmsnorm", 0, input, weight, eps, out, enable_pdl)


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _norm("gemma_rmsnorm", 1, input, weight, eps, out, enable_pdl)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rmsnorm(x, weight, eps)


def triton_one_pass_rms_norm(x: Tensor, w: Tensor, eps: float = 1e-6) -> Tensor:
    return rmsnorm(x, w, eps)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    validate("fused_add_rmsnorm", checks.fused_add_rmsnorm, input, residual, weight, eps, enable_pdl)
    input.copy_(normalize(_add(input, residual), weight, eps))


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    validate("gemma_fused_add_rmsnorm", checks.fused_add_rmsnorm, input, residual, weight, eps, enable_pdl)
    input.copy_(normalize(_add(input, residual), weight, eps, 1))


def rmsnorm_quant(
    input: Tensor, weight: Tensor, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    results = outputs.quantized(input, scale, out, scale_out)
    validate("rmsnorm_quant", checks.rmsnorm_quant, input, weight, scale, eps, *results, enable_pdl)
    return _quantize(normalize(input, weight, eps), scale, *results)


def fused_add_rmsnorm_quant(
    input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    results = outputs.quantized(input, scale, out, scale_out)
    validate(
        "fused_add_rmsnorm_quant", checks.fused_add_rmsnorm_quant, input, residual, weight, scale, eps, *results,
        enable_pdl,
    )  # fmt: skip
    return _quantize(normalize(_add(input, residual), weight, eps), scale, *results)
