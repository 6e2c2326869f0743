"""RMSNorm over the last dimension, alone or after a residual add, and as Gemma has it."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from .machinery import outputs
from .machinery.op import declare
from .norm_kernel import KERNEL, NormArguments, rms_stages, variant


class RmsNorm(NormArguments):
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
    """Computes `input / sqrt(mean(input²) + eps) * weight` over the last dimension, then `* (1 + scale) + shift`.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        weight: `[D]`, or None for ones.
        eps: Added under the square root.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        scale: The modulation's factor, which broadcasts over any dimension but the last.
        shift: The modulation's offset, likewise.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.rmsnorm(x)
    """
    out = outputs.like(input) if out is None else out
    _rmsnorm[is_dynamo_compiling()](input, weight, eps, out, enable_pdl, scale, shift)
    return out


def gemma_rmsnorm(
    input: Tensor, weight: Tensor | None = None, eps: float = 1e-6, out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:  # fmt: skip
    """Computes `rmsnorm` with `1 + weight`, added in float32.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        weight: `[D]`, or None for ones.
        eps: Added under the square root.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.gemma_rmsnorm(x)
    """
    out = outputs.like(input) if out is None else out
    _gemma[is_dynamo_compiling()](input, weight, eps, out, enable_pdl)
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Another name for `rmsnorm`.

    Args:
        x: `[..., D]`.
        weight: `[D]`, or None for ones.
        eps: Added under the square root.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.rms_norm(x, torch.ones_like(x[0]), 1e-6)
    """
    return rmsnorm(x, weight, eps)


def triton_one_pass_rms_norm(x: Tensor, w: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Another name for `rmsnorm`. No Triton is involved.

    Args:
        x: `[..., D]`.
        w: `[D]`.
        eps: Added under the square root.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.triton_one_pass_rms_norm(x, torch.ones_like(x[0]), 1e-6)
    """
    return rmsnorm(x, w, eps)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, enable_pdl: bool | None = None,
    *, gate: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None,
) -> None:  # fmt: skip
    """Store `residual + gate * input` in `residual`, and the `rmsnorm` of the unrounded sum in `input`.

    `residual_out` and `out`, where given, are written instead.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        residual: Like `input`, or float32.
        weight: `[D]`, or None for ones.
        eps: Added under the square root.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        gate: Multiplies `input`, and broadcasts over any dimension but the last.
        scale: The modulation's factor, which broadcasts over any dimension but the last.
        shift: The modulation's offset, likewise.
        out: Where to write the norm, in place of `input`.
        residual_out: Where to write the sum, in place of `residual`.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> jk.fused_add_rmsnorm(x, residual=torch.zeros_like(x))
    """
    _add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl, gate, scale, shift, out, residual_out)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, enable_pdl: bool | None = None,
    *, out: Tensor | None = None, residual_out: Tensor | None = None,
) -> None:  # fmt: skip
    """Computes `fused_add_rmsnorm` with `1 + weight`, added in float32.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        residual: Like `input`, or float32.
        weight: `[D]`, or None for ones.
        eps: Added under the square root.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        out: Where to write the norm, in place of `input`.
        residual_out: Where to write the sum, in place of `residual`.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> jk.gemma_fused_add_rmsnorm(x, residual=torch.zeros_like(x))
    """
    _gemma_add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl, out, residual_out)


@probe
def can_use_rmsnorm(hidden_size: int, dtype: torch.dtype, *, extended: bool = False) -> None:
    """Says whether `rmsnorm`, its other names and `gemma_rmsnorm` run on the current GPU.

    By default it answers only for calls that have a `weight`, and neither `scale` nor `shift`. Any other call uses
    another kernel, which `extended=True` asks about.

    Args:
        hidden_size: The size of the last dimension.
        dtype: That of the inputs.
        extended: Answer for the calls that need the second variant.

    Example:
        >>> jk.can_use_rmsnorm(4096, torch.bfloat16)
    """
    KERNEL.load(**variant(hidden_size, dtype, stages=rms_stages(extended)))


@probe
def can_use_fused_add_rmsnorm(hidden_size: int, dtype: torch.dtype, *, extended: bool = False) -> None:
    """Says whether `fused_add_rmsnorm` and `gemma_fused_add_rmsnorm` run on the current GPU.

    By default it answers only for calls that have a `weight`, a residual of the input's dtype, and none of `gate`,
    `scale`, `shift` and `residual_out`. Any other call uses another kernel, which `extended=True` asks about.

    Args:
        hidden_size: The size of the last dimension.
        dtype: That of the inputs.
        extended: Answer for the calls that need the second variant.

    Example:
        >>> jk.can_use_fused_add_rmsnorm(4096, torch.bfloat16)
    """
    KERNEL.load(**variant(hidden_size, dtype, add=True, stages=rms_stages(extended)))


can_use_gemma_rmsnorm = can_use_rms_norm = can_use_triton_one_pass_rms_norm = can_use_rmsnorm
can_use_gemma_fused_add_rmsnorm = can_use_fused_add_rmsnorm
