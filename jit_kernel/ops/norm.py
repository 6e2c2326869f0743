"""RMSNorm over the last dimension, alone or after a residual add, and as Gemma has it."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from .machinery import outputs
from .machinery.op import declare
from .norm_kernel import KERNEL, Norm, rms_stages, variant


class RmsNorm(Norm):
    def stages(self) -> str:
        options = (self.scale, self.shift, self.gate, self.residual_out)
        return rms_stages(self.weight is None or self.has_wider_residual() or any(each is not None for each in options))


_PLAIN = "Tensor input, Tensor? weight, float eps, Tensor(a3!) out, bool? enable_pdl"
_ADD = "Tensor(a0!) input, Tensor(a1!) residual, Tensor? weight, float eps, bool? enable_pdl"
_rmsnorm = declare(
    f"rmsnorm({_PLAIN}, Tensor? scale=None, Tensor? shift=None)",
    RmsNorm,
    copies_inputs=True,
    aliases=["rms_norm", "triton_one_pass_rms_norm"],
)
_gemma = declare(f"gemma_rmsnorm({_PLAIN})", RmsNorm, copies_inputs=True, weight_offset=1.0)
_add = declare(
    f"fused_add_rmsnorm({_ADD}, Tensor? gate=None, Tensor? scale=None, Tensor? shift=None, Tensor(a8!)? out=None, "
    "Tensor(a9!)? residual_out=None)",
    RmsNorm,
)
_gemma_add = declare(
    f"gemma_fused_add_rmsnorm({_ADD}, Tensor(a5!)? out=None, Tensor(a6!)? residual_out=None)",
    RmsNorm,
    weight_offset=1.0,
)


def rmsnorm(
    input: Tensor, weight: Tensor | None = None, eps: float = 1e-6, out: Tensor | None = None,
    enable_pdl: bool | None = None, *, scale: Tensor | None = None, shift: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`input / sqrt(mean(input²) + eps) * weight` over the last dimension, then `* (1 + scale) + shift`."""
    out = outputs.like(input) if out is None else out
    _rmsnorm[is_dynamo_compiling()](input, weight, eps, out, enable_pdl, scale, shift)
    return out


def gemma_rmsnorm(
    input: Tensor, weight: Tensor | None = None, eps: float = 1e-6, out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:  # fmt: skip
    """`rmsnorm` with `1 + weight`, added in float32."""
    out = outputs.like(input) if out is None else out
    _gemma[is_dynamo_compiling()](input, weight, eps, out, enable_pdl)
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Another name for `rmsnorm`."""
    return rmsnorm(x, weight, eps)


def triton_one_pass_rms_norm(x: Tensor, w: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Another name for `rmsnorm`. No Triton is involved."""
    return rmsnorm(x, w, eps)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, enable_pdl: bool | None = None,
    *, gate: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None,
) -> None:  # fmt: skip
    """Store `residual + gate * input` in `residual`, and the `rmsnorm` of the unrounded sum in `input`.

    `residual_out` and `out`, where given, are written instead.
    """
    _add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl, gate, scale, shift, out, residual_out)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, enable_pdl: bool | None = None,
    *, out: Tensor | None = None, residual_out: Tensor | None = None,
) -> None:  # fmt: skip
    """`fused_add_rmsnorm` with `1 + weight`, added in float32."""
    _gemma_add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl, out, residual_out)


@probe
def can_use_rmsnorm(hidden_size: int, dtype: torch.dtype, *, extended: bool = False) -> None:
    """Whether `rmsnorm`, its other names and `gemma_rmsnorm` run on the current GPU.

    By default it answers only for calls that have a `weight`, and neither `scale` nor `shift`. Any other call uses
    another kernel, which `extended=True` asks about.
    """
    KERNEL.load(**variant(hidden_size, dtype, stages=rms_stages(extended)))


@probe
def can_use_fused_add_rmsnorm(hidden_size: int, dtype: torch.dtype, *, extended: bool = False) -> None:
    """Whether `fused_add_rmsnorm` and `gemma_fused_add_rmsnorm` run on the current GPU.

    By default it answers only for calls that have a `weight`, a residual of the input's dtype, and none of `gate`,
    `scale`, `shift` and `residual_out`. Any other call uses another kernel, which `extended=True` asks about.
    """
    KERNEL.load(**variant(hidden_size, dtype, add=True, stages=rms_stages(extended)))


can_use_gemma_rmsnorm = can_use_rms_norm = can_use_triton_one_pass_rms_norm = can_use_rmsnorm
can_use_gemma_fused_add_rmsnorm = can_use_fused_add_rmsnorm
