"""The activations in plain torch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import outputs
from ..checks import activation as checks
from ..checks.expect import validate


def _gated(
    op: str, gate: Callable[[Tensor], Tensor], input: Tensor, out: Tensor | None, enable_pdl: bool | None
) -> Tensor:
    """`gate(x)` is the activation divided by x."""
    out = outputs.halved(input) if out is None else out
    validate(op, checks.gated, input, out, enable_pdl)
    x, up = input[..., : out.shape[-1]].float(), input[..., out.shape[-1] :].float()
    return out.copy_(x * gate(x) * up)


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(x * -math.sqrt(0.5)) / 2


def _tanh_cdf(x: Tensor) -> Tensor:
    return torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def silu_and_mul(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    return _gated("silu_and_mul", torch.sigmoid, input, out, enable_pdl)


def gelu_and_mul(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    return _gated("gelu_and_mul", _normal_cdf, input, out, enable_pdl)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    return _gated("gelu_tanh_and_mul", _tanh_cdf, input, out, enable_pdl)


def gelu_quick(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    out = outputs.like(input) if out is None else out
    validate("gelu_quick", checks.plain, input, out, enable_pdl)
    x = input.float()
    return out.copy_(x * torch.sigmoid(1.702 * x))
