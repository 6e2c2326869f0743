"""The scales of float8 outputs: their layouts, their rules, and their arithmetic in torch."""

import math
from typing import Any

import torch
from torch import Tensor

from . import steps
from .machinery import expect

GROUP_SIZES = (32, 64, 128)
_LAYOUTS = ("row", "column", "column_packed", "ue8m0")


def _columns(width: int, group_size: int | None, dtype: torch.dtype) -> int:
    groups = width // group_size if group_size else 1
    return (groups + 3) // 4 if dtype == torch.int32 else groups


def scales_for(op: str, out: Any, scale: Any, scale_out: Any, group_size: Any, layout: str) -> tuple[Any, Any]:
    """The scales to return, and `scale_out` with the leading dimensions of `out`, as the op takes it."""
    if layout not in _LAYOUTS:
        raise ValueError(f"{op}: scale_layout must be {expect.either(map(repr, _LAYOUTS))}, got {layout!r}")
    if scale is not None and layout != "row":
        raise ValueError(f"{op}: scale_layout is for computed scales, so it cannot be given with a static scale")
    if scale is not None or not (isinstance(out, Tensor) and out.dim()):
        return scale, scale_out
    if scale_out is None:
        dtype, shape = torch.int32 if layout == "ue8m0" else torch.float32, out.shape
        # The op's check refuses any other group size.
        columns = _columns(shape[-1], group_size if group_size in GROUP_SIZES else None, dtype)
        if layout == "row":
            scale_out = out.new_empty((*shape[:-1], columns), dtype=dtype)
            return scale_out, scale_out
        rows = shape[0] if len(shape) == 2 else math.prod(shape[:-1])
        stride = rows if layout == "column_packed" else (rows + 3) // 4 * 4
        scale_out = out.new_empty_strided((rows, columns), (1, stride), dtype=dtype)
        return scale_out, scale_out if len(shape) == 2 else scale_out.view(*shape[:-1], columns)
    flattened = out.dim() != 2 and isinstance(scale_out, Tensor) and scale_out.dim() == 2
    if flattened and scale_out.shape[0] == math.prod(out.shape[:-1]):
        return scale_out, scale_out.view(*out.shape[:-1], scale_out.shape[1])
    return scale_out, scale_out


def check_scales(out: Tensor, scale: Tensor | None, scale_out: Tensor | None, group_size: int | None) -> None:
    if scale is not None:
        expect.dtype("scale", scale, torch.float32)
        if scale.numel() != 1:
            raise ValueError(f"scale must hold one value, or be None for one per row, got shape {list(scale.shape)}")
        if scale_out is not None:
            raise ValueError("scale_out receives computed scales, so it cannot be given with a static scale")
        if group_size is not None:
            raise ValueError("group_size is for computed scales, so it cannot be given with a static scale")
        return
    if group_size is not None and group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be {expect.either([*GROUP_SIZES, None])}, got {group_size!r}")
    if group_size and out.shape[-1] % group_size:
        raise ValueError(f"group_size must divide the output's width {out.shape[-1]}, got {group_size}")
    expect.of_type("scale_out", scale_out, "Tensor")
    assert scale_out is not None
    expect.dtype("scale_out", scale_out, torch.float32, torch.int32)
    shape = [*out.shape[:-1], _columns(out.shape[-1], group_size, scale_out.dtype)]
    expect.shape("scale_out", scale_out, shape, "out", out)


def quantize(y: Tensor, out: Tensor, scale: Tensor | None, scale_out: Tensor | None, group_size: int | None) -> None:
    """From float32 values."""
    if scale is not None:
        out.copy_(steps.to_float8(y, scale.reshape(())))
        return
    assert scale_out is not None
    groups = y.unflatten(-1, (y.shape[-1] // group_size, group_size)) if group_size else y.unsqueeze(-2)
    peak = groups.abs().amax(-1) if groups.shape[-1] else groups.new_zeros(groups.shape[:-1])
    scales = torch.where(peak.isfinite(), (peak / steps.LARGEST_FLOAT8).clamp(min=1e-12), 1.0)
    if scale_out.dtype == torch.int32:
        exponents = (scales.contiguous().view(torch.int32) + 0x7FFFFF) >> 23
        scales = (exponents << 23).view(torch.float32)
        exponents = torch.nn.functional.pad(torch.where(peak.isfinite(), exponents, 255), (0, -peak.shape[-1] % 4))
        scale_out.copy_(
            exponents[..., ::4] | exponents[..., 1::4] << 8 | exponents[..., 2::4] << 16 | exponents[..., 3::4] << 24
        )
    scales = torch.where(peak.isfinite(), scales, torch.nan)
    if scale_out.dtype == torch.float32:
        scale_out.copy_(scales)
    out.copy_(steps.to_float8(groups, scales.unsqueeze(-1)).flatten(-2))
