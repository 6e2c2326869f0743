"""What all norms over the last dimension share: the kernel's variants, the rules and the reference implementation."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels.template import Variant
from . import steps
from .machinery import expect
from .machinery.builtin_kernel import BOTH, BuiltinKernel
from .machinery.op import Arguments, NamePairs

MAX_WIDTH = 1 << 27

# The bytes of a row that a block holds in its registers. A larger row is read again after each reduction.
_HELD_BYTES = {"small": 8192, "medium": 32768}
_OPS = {"basic": "rmsnorm", "extended": "rmsnorm", "layernorm": "layernorm", "gated": "gated_rmsnorm"}


def _registers(row_size: str, add: bool, quant: bool, stages: str, chunks: int) -> int:
    """The cap for aligned rows. A lower one has more threads in flight, but has addresses worked out twice."""
    if stages == "basic":  # at 64 an SM holds two of the largest blocks
        return 32 * chunks if add else 20 * chunks if row_size == "small" else 64
    if row_size == "small":
        return {1: 40, 2: 64, 4: 80}[chunks]
    return 128 if row_size == "large" else 96 if (add and not quant) or stages == "gated" else 80


def _macros(row_size: str, add: bool, quant: bool, stages: str, dtype: torch.dtype) -> Variant:
    # Chunks of 16 bytes, per thread at a time. Four spread a thread's fixed costs where it moves the fewest bytes.
    is_light = not add and (quant or (row_size == "small" and stages in ("extended", "layernorm")))
    is_head = stages == "gated" and row_size == "small"  # whose activation would make a thread slow in decode
    chunks = 4 if row_size == "medium" or is_light else 1 if is_head else 2
    return {
        "chunks": chunks,
        "max_threads": _HELD_BYTES[row_size] // (16 * chunks) if row_size in _HELD_BYTES else 512,
        "registers": _registers(row_size, add, quant, stages, chunks),
        "decodes": _OPS[stages] == "rmsnorm",  # so it has entry points for that
        "op": "fused_add_" * add + _OPS[stages] + "_quant" * quant,
    }


def _valid(add: bool, quant: bool, stages: str, **_: object) -> bool:
    return not {"layernorm": quant, "gated": add or quant}.get(stages)


KERNEL = BuiltinKernel(
    "rmsnorm",
    macros=_macros,
    valid=_valid,
    row_size=(*_HELD_BYTES, "large"),
    add=BOTH,
    quant=BOTH,
    stages=_OPS,
    dtype=expect.FLOATS,
)


def variant(
    hidden_size: int, dtype: torch.dtype, *, add: bool = False, quant: bool = False, stages: str = "basic"
) -> Variant:
    expect.integer("hidden_size", hidden_size, 0, MAX_WIDTH)
    row_bytes = hidden_size * (4 if dtype == torch.float32 else 2)
    row_size = next((name for name, held in _HELD_BYTES.items() if row_bytes <= held), "large")
    return {"row_size": row_size, "add": add, "quant": quant, "stages": stages, "dtype": dtype}


def rms_stages(extended: bool) -> str:
    return "extended" if extended else "basic"


@dataclass
class NormArguments(Arguments):
    input: Tensor
    weight: Tensor | None
    eps: float
    enable_pdl: bool | None
    out: Tensor | None = None
    residual: Tensor | None = None
    scale: Tensor | None = None  # of the float8 output where there is one, and else of the modulation
    scale_out: Tensor | None = None
    weight_offset: float = 0.0
    bias: Tensor | None = None
    gate: Tensor | None = None  # of the input where there is a residual, and else of the result
    shift: Tensor | None = None
    residual_out: Tensor | None = None
    norm_out: Tensor | None = None
    group_size: int | None = None
    sigmoid: bool = False

    kernel, launcher = KERNEL, "Norm"
    may_be_same: ClassVar[NamePairs] = (("out", "input"), ("residual_out", "residual"), ("norm_out", "input"))
    stand_ins = (("input", "out"), ("residual", "residual_out"))
    quant: ClassVar[bool] = False

    def stages(self) -> str:
        raise NotImplementedError

    def has_wider_residual(self) -> bool:
        return self.residual is not None and self.residual.dtype != self.input.dtype

    def check(self) -> None:
        input = self.input
        expect.dtype("input", input, *expect.FLOATS)
        expect.rows("input", input)
        if input.shape[-1] > MAX_WIDTH:
            raise ValueError(f"input must be at most {MAX_WIDTH} wide, got {list(input.shape)}")
        for name, vector in (("weight", self.weight), ("bias", self.bias)):
            if vector is not None:
                expect.dtype(name, vector, input.dtype, torch.float32)
                expect.shape(name, vector, input.shape[-1:], "input", input)
        expect.number("eps", self.eps, at_least=0)
        modulation = None if self.quant else self.scale
        for name, operand in (("gate", self.gate), ("scale", modulation), ("shift", self.shift)):
            if operand is not None:
                expect.dtype(name, operand, input.dtype, torch.float32)
                expect.broadcasts(name, operand, "input", input)
        if self.residual is not None:
            expect.like("residual", self.residual, "input", input, input.dtype, torch.float32)
            if self.residual_out is not None:
                expect.like("residual_out", self.residual_out, "residual", self.residual)
        if self.out is not None:
            expect.like("out", self.out, "input", input, expect.FLOAT8 if self.quant else input.dtype)

    def variant(self) -> Variant:
        width, add = self.input.shape[-1], self.residual is not None
        return variant(width, self.input.dtype, add=add, quant=self.quant, stages=self.stages())

    def summed(self) -> Tensor:
        """What is normalised, in float32. A sum with the residual is also stored."""
        x = self.input.float()
        if self.residual is not None:
            x = (x if self.gate is None else x * self.gate.float()) + self.residual.float()
            (self.residual if self.residual_out is None else self.residual_out).copy_(x)
        return x

    def normalized(self) -> Tensor:
        return steps.normalize(self.summed(), self.weight, self.eps, self.weight_offset)

    def compute(self) -> None:
        y = self.normalized()
        y = y if self.scale is None else y * (1 + self.scale.float())
        y = y if self.shift is None else y + self.shift.float()
        (self.input if self.out is None else self.out).copy_(y)
