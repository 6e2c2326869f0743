"""Float8 quantisation by tensor, row or group, alone or after a gated SiLU."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from ..kernels.template import Variant
from . import float8
from .machinery import expect, outputs
from .machinery.builtin_kernel import BOTH, BuiltinKernel
from .machinery.op import Arguments, declare
from .norm_kernel import MAX_WIDTH


def _macros(gated: bool, dtype: torch.dtype) -> Variant:
    return {"op": "silu_and_mul_quant" if gated else "quantize_fp8"}


KERNEL = BuiltinKernel("quantize", macros=_macros, gated=BOTH, dtype=expect.FLOATS)


@dataclass
class Quantize(Arguments):
    input: Tensor
    scale: Tensor | None
    out: Tensor
    scale_out: Tensor | None
    group_size: int | None
    enable_pdl: bool | None

    kernel, launcher, any_stride = KERNEL, "Quantize", ("scale_out",)
    gated = False

    def check(self) -> None:
        expect.dtype("input", self.input, *expect.FLOATS)
        expect.rows("input", self.input)
        *rows, width = self.input.shape
        if width > MAX_WIDTH:
            raise ValueError(f"input must be at most {MAX_WIDTH} wide, got {[*rows, width]}")
        if self.gated:
            expect.gates_then_values("input", self.input)
        expect.dtype("out", self.out, expect.FLOAT8)
        expect.shape("out", self.out, [*rows, width // 2 if self.gated else width], "input", self.input)
        float8.check_scales(self.out, self.scale, self.scale_out, self.group_size)

    def variant(self) -> Variant:
        return {"gated": self.gated, "dtype": self.input.dtype}

    def compute(self) -> None:
        y, width = self.input.float(), self.out.shape[-1]
        if self.gated:
            y = y[..., :width] * torch.sigmoid(y[..., :width]) * y[..., width:]
        float8.quantize(y, self.out, self.scale, self.scale_out, self.group_size)


class GatedQuantize(Quantize):
    gated = True


_SCHEMA = "(Tensor input, Tensor? scale, Tensor(a2!) out, Tensor(a3!)? scale_out, int? group_size, bool? enable_pdl)"
_plain = declare(f"quantize_fp8{_SCHEMA}", Quantize, copies_inputs=True)
_gated = declare(f"silu_and_mul_quant{_SCHEMA}", GatedQuantize, copies_inputs=True)


def quantize_fp8(
    input: Tensor, scale: Tensor | None = None, *, out: Tensor | None = None, scale_out: Tensor | None = None,
    group_size: int | None = None, scale_layout: str = "row", enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Computes `input / scale` as saturated float8_e4m3fn. Returns that and the scale.

    `scale` is one float32 value. If None, each row, or each `group_size` values of it, gets `max(|values|) / 448`.
    `scale_layout` is "row", "column", "column_packed" or "ue8m0", and matters only where no `scale_out` is given.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        scale: One float32 value, or None to work out a scale for each row or group.
        out: Where to write the result; by default a new tensor.
        scale_out: Where to write the scales. Its dtype then decides their layout.
        group_size: 32, 64 or 128 values for each scale; by default a whole row.
        scale_layout: "row", "column", "column_packed" or "ue8m0".
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> codes, scales = jk.quantize_fp8(x, group_size=128)
    """
    out = outputs.like(input, expect.FLOAT8) if out is None else out
    scales, scale_out = float8.scales_for("quantize_fp8", out, scale, scale_out, group_size, scale_layout)
    _plain[is_dynamo_compiling()](input, scale, out, scale_out, group_size, enable_pdl)
    return out, scales


def silu_and_mul_quant(
    input: Tensor, scale: Tensor | None = None, *, out: Tensor | None = None, scale_out: Tensor | None = None,
    group_size: int | None = None, scale_layout: str = "row", enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Computes `quantize_fp8` of the unrounded `silu_and_mul(input)`.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        scale: One float32 value, or None to work out a scale for each row or group.
        out: Where to write the result; by default a new tensor.
        scale_out: Where to write the scales. Its dtype then decides their layout.
        group_size: 32, 64 or 128 values for each scale; by default a whole row.
        scale_layout: "row", "column", "column_packed" or "ue8m0".
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> codes, scales = jk.silu_and_mul_quant(x, group_size=128)
    """
    out = outputs.halved(input, expect.FLOAT8) if out is None else out
    scales, scale_out = float8.scales_for("silu_and_mul_quant", out, scale, scale_out, group_size, scale_layout)
    _gated[is_dynamo_compiling()](input, scale, out, scale_out, group_size, enable_pdl)
    return out, scales


@probe
def can_use_quantize_fp8(dtype: torch.dtype) -> None:
    """Says whether `quantize_fp8` runs on the current GPU, with any kind of scale.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_quantize_fp8(torch.bfloat16)
    """
    KERNEL.load(gated=False, dtype=dtype)


@probe
def can_use_silu_and_mul_quant(dtype: torch.dtype) -> None:
    """Says whether `silu_and_mul_quant` runs on the current GPU, with any kind of scale.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_silu_and_mul_quant(torch.bfloat16)
    """
    KERNEL.load(gated=True, dtype=dtype)
