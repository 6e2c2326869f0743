"""Activations. The gated ones take `[..., 2d]` to `[..., d]`: `act(input[..., :d]) * input[..., d:]`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import outputs
from ..checks import activation as checks
from ..checks.expect import FLOATS
from ..probes import probe
from .declare import builtin_kernel
from .dispatch import Op, Routes, dispatcher

KERNEL = builtin_kernel("activation", function=("silu", "gelu", "gelu_tanh", "gelu_quick"), dtype=FLOATS)


def _declare(name: str, check: Callable[..., None]) -> Routes:
    return dispatcher(
        Op(
            name,
            KERNEL,
            check,
            writes=("out",),
            variant=lambda input: {"function": name.removesuffix("_and_mul"), "dtype": input.dtype},
            export="activation",
        )
    )


_silu = _declare("silu_and_mul", checks.gated)
_gelu = _declare("gelu_and_mul", checks.gated)
_gelu_tanh = _declare("gelu_tanh_and_mul", checks.gated)
_gelu_quick = _declare("gelu_quick", checks.plain)


def silu_and_mul(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    """`silu(input[..., :d]) * input[..., d:]`."""
    out = outputs.halved(input) if out is None else out
    _silu[is_dynamo_compiling()](input, out, enable_pdl)
    return out


def gelu_and_mul(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    """`gelu(input[..., :d]) * input[..., d:]`, with the erf form of GELU."""
    out = outputs.halved(input) if out is None else out
    _gelu[is_dynamo_compiling()](input, out, enable_pdl)
    return out


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    """`gelu(input[..., :d]) * input[..., d:]`, with the tanh form of GELU."""
    out = outputs.halved(input) if out is None else out
    _gelu_tanh[is_dynamo_compiling()](input, out, enable_pdl)
    return out


def gelu_quick(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    """`input * sigmoid(1.702 * input)`."""
    out = outputs.like(input) if out is None else out
    _gelu_quick[is_dynamo_compiling()](input, out, enable_pdl)
    return out


@probe
def can_use_silu_and_mul(dtype: torch.dtype) -> None:
    """Whether `silu_and_mul` runs on the current GPU."""
    KERNEL.load(function="silu", dtype=dtype)


@probe
def can_use_gelu_and_mul(dtype: torch.dtype) -> None:
    """Whether `gelu_and_mul` runs on the current GPU."""
    KERNEL.load(function="gelu", dtype=dtype)


@probe
def can_use_gelu_tanh_and_mul(dtype: torch.dtype) -> None:
    """Whether `gelu_tanh_and_mul` runs on the current GPU."""
    KERNEL.load(function="gelu_tanh", dtype=dtype)


@probe
def can_use_gelu_quick(dtype: torch.dtype) -> None:
    """Whether `gelu_quick` runs on the current GPU."""
    KERNEL.load(function="gelu_quick", dtype=dtype)
