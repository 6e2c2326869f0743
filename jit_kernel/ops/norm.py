"""RMSNorm over the last dimension, with its residual, Gemma and float8 forms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..jit.probes import probe
from ..jit.template import Variant
from . import expect, float8, outputs, steps
from .builtin_kernel import BOTH, BuiltinKernel
from .op import Arguments, declare

MAX_WIDTH = 1 << 27

# The bytes of a row that a block holds in its registers. A larger row is read twice.
_HELD_BYTES = {"small": 8192, "medium": 32768}


def _macros(row_size: str, add: bool, quant: bool, dtype: torch.dtype) -> Variant:
    chunks = 4 if row_size == "medium" or (quant and not add) else 2  # of 16 bytes, per thread at a time
    threads = _HELD_BYTES[row_size] // (16 * chunks) if row_size in _HELD_BYTES else 512
    return {"chunks": chunks, "max_threads": threads, "op": "fused_add_" * add + "rmsnorm" + "_quant" * quant}


KERNEL = BuiltinKernel(
    "rmsnorm", macros=_macros, row_size=(*_HELD_BYTES, "large"), add=BOTH, quant=BOTH, dtype=expect.FLOATS
)


def variant(hidden_size: int, dtype: torch.dtype, *, add: bool = False, quant: bool = False) -> Variant:
    expect.integer("hidden_size", hidden_size, 0, MAX_WIDTH)
    row_bytes = hidden_size * (4 if dtype == torch.float32 else 2)
    row_size = next((name for name, held in _HELD_BYTES.items() if row_bytes <= held), "large")
    return {"row_size": row_size, "add": add, "quant": quant, "dtype": dtype}


@dataclass
class Norm(Arguments):
    input: Tensor
    weight: Tensor
    eps: float
    enable_pdl: bool | None
    out: Tensor | None = None  # None to write the input
    residual: Tensor | None = None
    scale: Tensor | None = None
    scale_out: Tensor | None = None
    weight_offset: float = 0.0

    kernel, launcher, may_be_same = KERNEL, "Norm", (("out", "input"),)
    quant = False

    def check(self) -> None:
        input = self.input
        expect.dtype("input", input, *expect.FLOATS)
        expect.rows("input", input)
        if input.shape[-1] > MAX_WIDTH:
            raise ValueError(f"input must be at most {MAX_WIDTH} wide, got {list(input.shape)}")
        expect.dtype("weight", self.weight, input.dtype, torch.float32)
        expect.shape("weight", self.weight, input.shape[-1:], "input", input)
        expect.number("eps", self.eps, at_least=0)
        if self.residual is not None:
            expect.like("residual", self.residual, "input", input)
        if self.out is not None:
            expect.like("out", self.out, "input", input, expect.FLOAT8 if self.quant else input.dtype)

    def variant(self) -> Variant:
        return variant(self.input.shape[-1], self.input.dtype, add=self.residual is not None, quant=self.quant)

    def _normalized(self) -> Tensor:
        x = self.input.float()
        if self.residual is not None:
            x = x + self.residual.float()
            self.residual.copy_(x)
        return steps.normalize(x, self.weight, self.eps, self.weight_offset)

    def compute(self) -> None:
        (self.input if self.out is None else self.out).copy_(self._normalized())


class QuantNorm(Norm):
    quant = True

    def check(self) -> None:
        super().check()
        assert self.out is not None
        float8.check_scales(self.out, self.scale, self.scale_out, None, torch.float32)

    def compute(self) -> None:
        assert self.out is not None
        float8.quantize(self._normalized(), self.out, self.scale, self.scale_out, None)


_PLAIN = "(Tensor input, Tensor weight, float eps, Tensor(a3!) out, bool? enable_pdl)"
_ADD = "(Tensor(a0!) input, Tensor(a1!) residual, Tensor weight, float eps, bool? enable_pdl)"
_rmsnorm = declare(f"rmsnorm{_PLAIN}", Norm, copies_inputs=True, aliases=["rms_norm", "triton_one_pass_rms_norm"])
_gemma = declare(f"gemma_rmsnorm{_PLAIN}", Norm, copies_inputs=True, weight_offset=1.0)
_add = declare(f"fused_add_rmsnorm{_ADD}", Norm)
_gemma_add = declare(f"gemma_fused_add_rmsnorm{_ADD}", Norm, weight_offset=1.0)
_quant = declare(
    "rmsnorm_quant(Tensor input, Tensor weight, Tensor? scale, float eps, Tensor(a4!) out, Tensor(a5!)? scale_out, "
    "bool? enable_pdl)",
    QuantNorm,
    copies_inputs=True,
)
_add_quant = declare(
    "fused_add_rmsnorm_quant(Tensor input, Tensor(a1!) residual, Tensor weight, Tensor? scale, float eps, "
    "Tensor(a5!) out, Tensor(a6!)? scale_out, bool? enable_pdl)",
    QuantNorm,
)


def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`input / sqrt(mean(input²) + eps) * weight` over the last dimension."""
    out = outputs.like(input) if out is None else out
    _rmsnorm[is_dynamo_compiling()](input, weight, eps, out, enable_pdl)
    return out


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`rmsnorm` with `1 + weight`, added in float32."""
    out = outputs.like(input) if out is None else out
    _gemma[is_dynamo_compiling()](input, weight, eps, out, enable_pdl)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Another name for `rmsnorm`."""
    return rmsnorm(x, weight, eps)


def triton_one_pass_rms_norm(x: Tensor, w: Tensor, eps: float = 1e-6) -> Tensor:
    """Another name for `rmsnorm`. No Triton is involved."""
    return rmsnorm(x, w, eps)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Store `input + residual` in `residual`, and the `rmsnorm` of the unrounded sum in `input`."""
    _add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`fused_add_rmsnorm` with `1 + weight`, added in float32."""
    _gemma_add[is_dynamo_compiling()](input, residual, weight, eps, enable_pdl)


def rmsnorm_quant(
    input: Tensor, weight: Tensor, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`rmsnorm(input) / scale` as saturated float8_e4m3fn. Returns that and the scale.

    `scale` is one float32 value. If None, each row gets `max(|row|) / 448`, returned with shape `[..., 1]`.
    """
    result, row_scales = outputs.quantized(input, scale, out, scale_out)
    _quant[is_dynamo_compiling()](input, weight, scale, eps, result, row_scales, enable_pdl)
    return result, row_scales if scale is None else scale


def fused_add_rmsnorm_quant(
    input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor | None = None, eps: float = 1e-6,
    *, out: Tensor | None = None, scale_out: Tensor | None = None, enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Store `input + residual` in `residual`, and return `rmsnorm_quant` of the unrounded sum. `input` is kept."""
    result, row_scales = outputs.quantized(input, scale, out, scale_out)
    _add_quant[is_dynamo_compiling()](input, residual, weight, scale, eps, result, row_scales, enable_pdl)
    return result, row_scales if scale is None else scale


@probe
def can_use_rmsnorm(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `rmsnorm`, its other names and `gemma_rmsnorm` run on the current GPU."""
    KERNEL.load(**variant(hidden_size, dtype))


@probe
def can_use_fused_add_rmsnorm(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `fused_add_rmsnorm` and its Gemma form run on the current GPU."""
    KERNEL.load(**variant(hidden_size, dtype, add=True))


@probe
def can_use_rmsnorm_quant(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `rmsnorm_quant` runs on the current GPU, with either kind of scale."""
    KERNEL.load(**variant(hidden_size, dtype, quant=True))


@probe
def can_use_fused_add_rmsnorm_quant(hidden_size: int, dtype: torch.dtype) -> None:
    """Whether `fused_add_rmsnorm_quant` runs on the current GPU, with either kind of scale."""
    KERNEL.load(**variant(hidden_size, dtype, add=True, quant=True))


can_use_gemma_rmsnorm = can_use_rms_norm = can_use_triton_one_pass_rms_norm = can_use_rmsnorm
can_use_gemma_fused_add_rmsnorm = can_use_fused_add_rmsnorm
