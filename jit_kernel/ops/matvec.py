"""One token through linear layers, for `patch` alone. In eager decode, torch's call takes longer than the product."""

from dataclasses import dataclass

from torch import Tensor

from ..jit.template import Variant
from .machinery import expect
from .machinery.builtin_kernel import BuiltinKernel
from .machinery.op import Arguments, Op

# Of a weight. A larger one keeps the GPU busy for longer than torch's call takes, which leaves little to gain.
MAX_VALUES = 1 << 26
GATED_OPS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")  # in the order of the kernel's `Function`

KERNEL = BuiltinKernel("matvec", dtype=expect.HALVES)


@dataclass
class Matvec(Arguments):
    input: Tensor
    out: Tensor
    weight: Tensor
    bias: Tensor | None
    weight2: Tensor | None
    bias2: Tensor | None
    weight3: Tensor | None
    bias3: Tensor | None
    gate: int | None

    kernel, launcher = KERNEL, "Matvec"

    def check(self) -> None:
        input, outputs = self.input, 0
        expect.dtype("input", input, *expect.HALVES)
        expect.rows("input", input)
        for suffix in ("", "2", "3"):
            if (weight := getattr(self, f"weight{suffix}")) is None:
                continue
            expect.dtype(f"weight{suffix}", weight, input.dtype)
            expect.shape(f"weight{suffix}", weight, [*weight.shape[:1], input.shape[-1]], "input", input)
            expect.integer(f"the size of weight{suffix}", weight.numel(), 1, MAX_VALUES)
            if (bias := getattr(self, f"bias{suffix}")) is not None:
                expect.dtype(f"bias{suffix}", bias, input.dtype)
                expect.shape(f"bias{suffix}", bias, weight.shape[:1], "its weight", weight)
            outputs += len(weight)
        if self.gate is not None:
            expect.integer("gate", self.gate, 0, len(GATED_OPS) - 1)
            if self.weight2 is None or self.weight2.shape != self.weight.shape or self.weight3 is not None:
                raise ValueError("a gate needs two weights of one shape")
            outputs //= 2
        ones = [1] * (input.dim() - 1)
        if input.numel() != input.shape[-1]:
            expect.refuse_shape("input", input, [*ones, input.shape[-1]], ", of one token")
        expect.dtype("out", self.out, input.dtype)
        expect.shape("out", self.out, [*ones, outputs], "the weights and input", input)

    def variant(self) -> Variant:
        return {"dtype": self.input.dtype}


# The layers' results one after another, or `GATED_OPS[gate]` of the first two. It runs only on a GPU.
OP = Op(
    "_matvec(Tensor input, Tensor(a1!) out, Tensor weight, Tensor? bias, Tensor? weight2, Tensor? bias2, "
    "Tensor? weight3, Tensor? bias3, int? gate)",
    Matvec,
)
