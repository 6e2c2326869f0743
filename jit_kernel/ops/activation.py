"""Activations. The gated ones take `[..., 2d]` to `[..., d]`: `act(input[..., :d]) * input[..., d:]`.

Given `up`, of the input's shape, they are `act(input) * up` instead.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from ..kernels.template import Variant
from .machinery import expect, outputs
from .machinery.builtin_kernel import BuiltinKernel
from .machinery.op import Arguments, Routes, declare

# Each activation, divided by x.
FUNCTIONS = {
    "silu": torch.sigmoid,
    "gelu": lambda x: torch.erfc(x * -math.sqrt(0.5)) / 2,
    "gelu_tanh": lambda x: torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "gelu_quick": lambda x: torch.sigmoid(1.702 * x),
}


def _macros(function: str, dtype: torch.dtype) -> Variant:
    gated = function != "gelu_quick"
    return {"gated": gated, "op": function + "_and_mul" * gated}


KERNEL = BuiltinKernel("activation", macros=_macros, function=FUNCTIONS, dtype=expect.FLOATS)


@dataclass
class Activation(Arguments):
    input: Tensor
    out: Tensor
    enable_pdl: bool | None
    up: Tensor | None = None

    kernel, launcher, may_be_same = KERNEL, "Activation", (("out", "input"), ("out", "up"))
    function: ClassVar[str]
    gated: ClassVar[bool]

    def check(self) -> None:
        expect.dtype("input", self.input, *expect.FLOATS)
        expect.rows("input", self.input)
        *rows, width = self.input.shape
        if self.up is not None:
            expect.like("up", self.up, "input", self.input)
        elif self.gated:
            expect.gates_then_values("input", self.input)
            width //= 2
        expect.dtype("out", self.out, self.input.dtype)
        expect.shape("out", self.out, [*rows, width], "input", self.input)

    def variant(self) -> Variant:
        return {"function": self.function, "dtype": self.input.dtype}

    def compute(self) -> None:
        width = self.out.shape[-1]
        x = self.input[..., :width].float()
        y = x * FUNCTIONS[self.function](x)
        up = self.input[..., width:] if self.up is None else self.up
        self.out.copy_(y * up.float() if self.gated else y)


def _declare(function: str) -> Routes:
    macros = _macros(function, torch.float32)
    arguments = type(function, (Activation,), {"__module__": __name__, "function": function, "gated": macros["gated"]})
    schema = "Tensor input, Tensor(a1!) out, bool? enable_pdl" + ", Tensor? up=None" * macros["gated"]
    return declare(f"{macros['op']}({schema})", arguments, copies_inputs=True)


_silu, _gelu, _gelu_tanh, _gelu_quick = map(_declare, FUNCTIONS)


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None, up: Tensor | None = None
) -> Tensor:
    """Computes `silu(input[..., :d]) * input[..., d:]`, or `silu(input) * up`.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        up: The second factor, if it is not the second half of `input`.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.silu_and_mul(x)
    """
    if out is None:
        out = outputs.halved(input) if up is None else outputs.like(input)
    _silu[is_dynamo_compiling()](input, out, enable_pdl, up)
    return out


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None, up: Tensor | None = None
) -> Tensor:
    """Computes `gelu(input[..., :d]) * input[..., d:]`, or `gelu(input) * up`, with the erf form of GELU.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        up: The second factor, if it is not the second half of `input`.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.gelu_and_mul(x)
    """
    if out is None:
        out = outputs.halved(input) if up is None else outputs.like(input)
    _gelu[is_dynamo_compiling()](input, out, enable_pdl, up)
    return out


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None, up: Tensor | None = None
) -> Tensor:
    """Computes `gelu(input[..., :d]) * input[..., d:]`, or `gelu(input) * up`, with the tanh form of GELU.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.
        up: The second factor, if it is not the second half of `input`.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.gelu_tanh_and_mul(x)
    """
    if out is None:
        out = outputs.halved(input) if up is None else outputs.like(input)
    _gelu_tanh[is_dynamo_compiling()](input, out, enable_pdl, up)
    return out


def gelu_quick(input: Tensor, out: Tensor | None = None, *, enable_pdl: bool | None = None) -> Tensor:
    """Computes `input * sigmoid(1.702 * input)`.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.gelu_quick(x)
    """
    out = outputs.like(input) if out is None else out
    _gelu_quick[is_dynamo_compiling()](input, out, enable_pdl)
    return out


@probe
def can_use_silu_and_mul(dtype: torch.dtype) -> None:
    """Says whether `silu_and_mul` runs on the current GPU.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_silu_and_mul(torch.bfloat16)
    """
    KERNEL.load(function="silu", dtype=dtype)


@probe
def can_use_gelu_and_mul(dtype: torch.dtype) -> None:
    """Says whether `gelu_and_mul` runs on the current GPU.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_gelu_and_mul(torch.bfloat16)
    """
    KERNEL.load(function="gelu", dtype=dtype)


@probe
def can_use_gelu_tanh_and_mul(dtype: torch.dtype) -> None:
    """Says whether `gelu_tanh_and_mul` runs on the current GPU.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_gelu_tanh_and_mul(torch.bfloat16)
    """
    KERNEL.load(function="gelu_tanh", dtype=dtype)


@probe
def can_use_gelu_quick(dtype: torch.dtype) -> None:
    """Says whether `gelu_quick` runs on the current GPU.

    Args:
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_gelu_quick(torch.bfloat16)
    """
    KERNEL.load(function="gelu_quick", dtype=dtype)
