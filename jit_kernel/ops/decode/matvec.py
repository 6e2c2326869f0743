"""Up to 16 tokens through up to four linear layers, with an RMSNorm before and a gate or a residual after."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.template import Variant
from ..machinery import expect
from ..machinery.builtin_kernel import BuiltinKernel
from ..machinery.op import Arguments, Op

MAX_TOKENS, MAX_LAYERS = 16, 4
GATED_OPS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")  # in the order of the kernel's `Function`

KERNEL = BuiltinKernel("matvec", dtype=expect.HALVES)


@dataclass
class Product(Arguments):
    input: Tensor  # [tokens, width], or with experts also [tokens, slots, width]
    out: Tensor
    weight: Tensor  # with experts, [experts, rows, width]
    bias: Tensor | None
    out2: Tensor | None
    weight2: Tensor | None
    bias2: Tensor | None
    out3: Tensor | None
    weight3: Tensor | None
    bias3: Tensor | None
    gate: int | None  # `GATED_OPS[gate]` of the first two layers goes to `out`
    gain: Tensor | None
    eps: float
    adds_one: bool
    residual: Tensor | None
    experts: Tensor | None  # [tokens, slots]; a token's experts all differ
    in_step: bool  # whether no kernel before it writes the weights, so that it may read them early
    out4: Tensor | None
    weight4: Tensor | None
    bias4: Tensor | None
    up: Tensor | None  # what the first layer gates, in the place of a second layer

    kernel, launcher = KERNEL, "Product"

    def check(self) -> None:
        input, experts = self.input, self.experts
        expect.dtype("input", input, *expect.HALVES)
        expect.rank("input", input, (2, 3), "[tokens, width], with at most one more dimension")
        *leading, width = input.shape
        if not 0 < width < 2**29 or width % 8:
            raise ValueError(f"input's width must be a multiple of 8, got {list(input.shape)}")
        if experts is not None:
            expect.dtype("experts", experts, torch.int64)
            expect.rank("experts", experts, (2,), "[tokens, slots]")
            expect.shape("input", input, [*experts.shape[: len(leading)], width], "experts", experts)
            leading = list(experts.shape)
        elif input.dim() == 3 and leading[0] != 1:
            expect.refuse_shape("input", input, [1, "tokens", width], "")
        expect.integer("the number of tokens", leading[0 if experts is not None else -1], 1, MAX_TOKENS)
        layers = [
            (self.weight, self.bias, self.out),
            (self.weight2, self.bias2, self.out2),
            (self.weight3, self.bias3, self.out3),
            (self.weight4, self.bias4, self.out4),
        ]
        for number, (weight, bias, out) in enumerate(layers, 1):
            if weight is None:
                if out is not None:
                    raise ValueError(f"layer {number} has an output but no weight")
                continue
            expect.dtype("a weight", weight, input.dtype)
            expect.rank("a weight", weight, (2 if experts is None else 3,), "[rows, width], or one for each expert")
            expect.shape("a weight", weight, [*weight.shape[:-1], width], "input", input)
            expect.integer("a weight's rows", rows := weight.shape[-2], 1, 2**29)
            if bias is not None:
                expect.dtype("a bias", bias, input.dtype)
                expect.shape("a bias", bias, [rows], "its weight", weight)
            if out is not None:
                may_be_wide = self.gate is None and self.residual is None
                expect.dtype("an output", out, input.dtype, *[torch.float32] * may_be_wide)
                expect.shape("an output", out, [*leading, rows], "its weight", weight)
        self._check_options()

    def _check_options(self) -> None:
        if self.gate is not None:
            expect.integer("gate", self.gate, 0, len(GATED_OPS) - 1)
        if self.up is not None:
            if self.gate is None or self.weight2 is not None or self.residual is not None:
                raise ValueError("up needs a gate, and goes with no second weight and no residual")
            expect.like("up", self.up, "out", self.out)
        elif self.gate is not None:
            other = self.weight2
            if other is None or (other.shape, other.stride()) != (self.weight.shape, self.weight.stride()):
                raise ValueError("a gate needs two weights of one shape and layout")
        is_alone = self.gate is not None or self.residual is not None or self.experts is not None
        if is_alone and (self.out2 is not None or self.out3 is not None or self.out4 is not None):
            raise ValueError("with a gate, a residual or experts there is one output")
        if self.gain is not None:
            expect.dtype("gain", self.gain, self.input.dtype)
            expect.shape("gain", self.gain, self.input.shape[-1:], "input", self.input)
        if self.residual is not None:
            expect.like("residual", self.residual, "out", self.out)
        by_slot = self.input if self.input.dim() == 3 and self.experts is not None else None
        expect.contiguous(
            out=self.out,
            out2=self.out2,
            out3=self.out3,
            out4=self.out4,
            residual=self.residual,
            up=self.up,
            experts=self.experts,
            input=by_slot,
        )

    def variant(self) -> Variant:
        return {"dtype": self.input.dtype}


OP = Op(
    "_matvec(Tensor input, Tensor(a1!) out, Tensor weight, Tensor? bias=None, Tensor(a4!)? out2=None, "
    "Tensor? weight2=None, Tensor? bias2=None, Tensor(a7!)? out3=None, Tensor? weight3=None, Tensor? bias3=None, "
    "int? gate=None, Tensor? gain=None, float eps=0.0, bool adds_one=False, Tensor? residual=None, "
    "Tensor? experts=None, bool in_step=False, Tensor(a17!)? out4=None, Tensor? weight4=None, Tensor? bias4=None, "
    "Tensor? up=None)",
    Product,
)
