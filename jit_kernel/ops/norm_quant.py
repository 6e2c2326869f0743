"""RMSNorm with a float8 result, alone or after a residual add."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from . import float8
from .machinery import expect, outputs
from .machinery.op import declare
from .norm_kernel import KERNEL, NormArguments, rms_stages, variant


class QuantNorm(NormArguments):
    quant, any_stride = True, ("scale_out",)

    def stages(self) -> str:
        exponents = self.scale_out is not None and self.scale_out.dtype == torch.int32
        options = self.group_size or self.weight_offset or exponents or self.norm_out is not None
        return rms_stages(bool(options) or self.weight is None or self.has_wider_residual())

    def check(self) -> None:
        super().check()
        assert self.out is not None
        float8.check_scales(self.out, self.scale, self.scale_out, self.group_size)
        if self.norm_out is not None:
            expect.like("norm_out", self.norm_out, "input", self.input)

    def compute(self) -> None:
        assert self.out is not None
        float8.quantize(y := self.normalized(), self.out, self.scale, self.scale_out, self.group_size)
        if self.norm_out is not None:
            self.norm_out.copy_(y)


_plain = declare(
    "rmsnorm_quant(Tensor input, Tensor? weight, Tensor? scale, float eps, Tensor(a4!) out, Tensor(a5!)? scale_out, "
    "bool? enable_pdl, int? group_size=None, float weight_offset=0.0, Tensor(a9!)? norm_out=None)",
    QuantNorm,
    copies_inputs=True,
)
_add = declare(
    "fused_add_rmsnorm_quant(Tensor input, Tensor(a1!) residual, Tensor? weight, Tensor? scale, float eps, "
    "Tensor(a5!) out, Tensor(a6!)? scale_out, bool? enable_pdl, int? group_size=None, float weight_offset=0.0, "
    "Tensor(a10!)? norm_out=None)",
    QuantNorm,
)


def rmsnorm_quant(
    input: Tensor, weight: Tensor | None = None, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
    group_size: int | None = None, scale_layout: str = "row", weight_offset: float = 0.0,
    norm_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Computes `quantize_fp8` of the unrounded `rmsnorm`, with the weight `weight_offset + weight`.

    `norm_out` also receives the norm in the input's dtype.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        weight: `[D]`, or None for ones.
        scale: One float32 value, or None to work out a scale for each row or group.
        eps: Added under the square root.
        out: Where to write the result; by default a new tensor.
        scale_out: Where to write the scales. Its dtype then decides their layout.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        group_size: 32, 64 or 128 values for each scale; by default a whole row.
        scale_layout: "row", "column", "column_packed" or "ue8m0".
        weight_offset: Added to the weight, as Gemma's 1 is.
        norm_out: Also receives the norm, in the input's dtype.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> codes, scales = jk.rmsnorm_quant(x, group_size=128)
    """
    out = outputs.like(input, expect.FLOAT8) if out is None else out
    scales, scale_out = float8.scales_for("rmsnorm_quant", out, scale, scale_out, group_size, scale_layout)
    _plain[is_dynamo_compiling()](
        input, weight, scale, eps, out, scale_out, enable_pdl, group_size, weight_offset, norm_out
    )
    return out, scales


def fused_add_rmsnorm_quant(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
    group_size: int | None = None, scale_layout: str = "row", weight_offset: float = 0.0,
    norm_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Store `input + residual` in `residual`, and return `rmsnorm_quant` of the unrounded sum. `input` is kept.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        residual: Like `input`, or float32.
        weight: `[D]`, or None for ones.
        scale: One float32 value, or None to work out a scale for each row or group.
        eps: Added under the square root.
        out: Where to write the result; by default a new tensor.
        scale_out: Where to write the scales. Its dtype then decides their layout.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        group_size: 32, 64 or 128 values for each scale; by default a whole row.
        scale_layout: "row", "column", "column_packed" or "ue8m0".
        weight_offset: Added to the weight, as Gemma's 1 is.
        norm_out: Also receives the norm, in the input's dtype.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> codes, scales = jk.fused_add_rmsnorm_quant(x, residual=torch.zeros_like(x))
    """
    out = outputs.like(input, expect.FLOAT8) if out is None else out
    scales, scale_out = float8.scales_for("fused_add_rmsnorm_quant", out, scale, scale_out, group_size, scale_layout)
    _add[is_dynamo_compiling()](
        input, residual, weight, scale, eps, out, scale_out, enable_pdl, group_size, weight_offset, norm_out
    )
    return out, scales


@probe
def can_use_rmsnorm_quant(hidden_size: int, dtype: torch.dtype, *, extended: bool = False) -> None:
    """Says whether `rmsnorm_quant` runs on the current GPU.

    `extended` is for calls with `weight=None`, `group_size`, "ue8m0" scales, `weight_offset` or `norm_out`.

    Args:
        hidden_size: The size of the last dimension.
        dtype: That of the inputs.
        extended: Answer for the calls that need the second variant.

    Example:
        >>> jk.can_use_rmsnorm_quant(4096, torch.bfloat16)
    """
    KERNEL.load(**variant(hidden_size, dtype, quant=True, stages=rms_stages(extended)))


@probe
def can_use_fused_add_rmsnorm_quant(hidden_size: int, dtype: torch.dtype, *, extended: bool = False) -> None:
    """Says whether `fused_add_rmsnorm_quant` runs on the current GPU.

    `extended` is for the same calls as in `can_use_rmsnorm_quant`, and for a wider residual.

    Args:
        hidden_size: The size of the last dimension.
        dtype: That of the inputs.
        extended: Answer for the calls that need the second variant.

    Example:
        >>> jk.can_use_fused_add_rmsnorm_quant(4096, torch.bfloat16)
    """
    KERNEL.load(**variant(hidden_size, dtype, add=True, quant=True, stages=rms_stages(extended)))
