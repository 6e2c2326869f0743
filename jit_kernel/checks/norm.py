"""Arguments of the norms."""

import torch
from torch import Tensor

from . import expect

MAX_WIDTH = 1 << 27


def _common(input: Tensor, weight: Tensor, eps: float, enable_pdl: bool | None) -> None:
    expect.rows("input", input, expect.FLOATS)
    if input.shape[-1] > MAX_WIDTH:
        raise ValueError(f"input must be at most {MAX_WIDTH} wide, got {list(input.shape)}")
    expect.tensor("weight", weight, (input.dtype, torch.float32))
    expect.shape("weight", weight, input.shape[-1:], "input", input)
    expect.number("eps", eps, at_least=0)
    expect.pdl(enable_pdl)


def _written_like(name: str, value: Tensor, input: Tensor, dtype: torch.dtype) -> None:
    expect.tensor(name, value, (dtype,))
    expect.shape(name, value, input.shape, "input", input)
    expect.dense_rows(**{name: value})


def _quantized(input: Tensor, scale: Tensor | None, out: Tensor, scale_out: Tensor | None) -> None:
    _written_like("out", out, input, expect.FLOAT8)
    if scale is not None:
        expect.tensor("scale", scale, (torch.float32,))
        if scale.numel() != 1:
            raise ValueError(f"scale must hold one value, or be None for one per row, got shape {list(scale.shape)}")
        if scale_out is not None:
            raise ValueError("scale_out receives computed scales, so it cannot be given with a static scale")
    else:
        expect.tensor("scale_out", scale_out, (torch.float32,))
        assert scale_out is not None
        expect.shape("scale_out", scale_out, [*input.shape[:-1], 1], "input", input)


def rmsnorm(input: Tensor, weight: Tensor, eps: float, out: Tensor, enable_pdl: bool | None) -> None:
    _common(input, weight, eps, enable_pdl)
    _written_like("out", out, input, input.dtype)
    expect.memory({"out": out}, {"input": input, "weight": weight}, may_be_same=("out", "input"))


def fused_add_rmsnorm(input: Tensor, residual: Tensor, weight: Tensor, eps: float, enable_pdl: bool | None) -> None:
    _common(input, weight, eps, enable_pdl)
    _written_like("residual", residual, input, input.dtype)
    expect.dense_rows(input=input, weight=weight)
    expect.memory({"input": input, "residual": residual}, {"weight": weight})


def rmsnorm_quant(
    input: Tensor, weight: Tensor, scale: Tensor | None, eps: float, out: Tensor, scale_out: Tensor | None,
    enable_pdl: bool | None,
) -> None:  # fmt: skip
    _common(input, weight, eps, enable_pdl)
    _quantized(input, scale, out, scale_out)
    expect.memory({"out": out, "scale_out": scale_out}, {"input": input, "weight": weight, "scale": scale})


def fused_add_rmsnorm_quant(
    input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor | None, eps: float, out: Tensor,
    scale_out: Tensor | None, enable_pdl: bool | None,
) -> None:  # fmt: skip
    _common(input, weight, eps, enable_pdl)
    _written_like("residual", residual, input, input.dtype)
    _quantized(input, scale, out, scale_out)
    expect.dense_rows(input=input, weight=weight)
    written = {"out": out, "residual": residual, "scale_out": scale_out}
    expect.memory(written, {"input": input, "weight": weight, "scale": scale})
