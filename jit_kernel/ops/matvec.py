"""One token through a linear layer, for `patch` alone. In eager decode, torch's call takes longer than the product."""

from dataclasses import dataclass

from torch import Tensor

from ..jit.template import Variant
from . import expect
from .builtin_kernel import BuiltinKernel
from .op import Arguments, Op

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
    up_weight: Tensor | None
    up_bias: Tensor | None
    function: int

    kernel, launcher = KERNEL, "Matvec"

    def check(self) -> None:
        input, weight = self.input, self.weight
        expect.dtype("input", input, *expect.HALVES)
        expect.rank("weight", weight, [2], "[outputs, inputs]")
        expect.integer("the size of weight", weight.numel(), 1, MAX_VALUES)
        expect.integer("function", self.function, 0, len(GATED_OPS) - 1)
        (rows, width), ones = weight.shape, [1] * (input.dim() - 1)
        shapes = {"input": [*ones, width], "out": [*ones, rows], "bias": [rows], "up_bias": [rows]}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                expect.dtype(name, value, input.dtype)
                expect.shape(name, value, shapes.get(name, [rows, width]), "weight", weight)

    def variant(self) -> Variant:
        return {"dtype": self.input.dtype}


OP = Op(
    "_matvec(Tensor input, Tensor(a1!) out, Tensor weight, Tensor? bias, Tensor? up_weight, Tensor? up_bias, "
    "int function)",
    Matvec,
)


def matvec(
    input: Tensor, out: Tensor, weight: Tensor, bias: Tensor | None,
    up_weight: Tensor | None = None, up_bias: Tensor | None = None, function: int = 0,
) -> None:  # fmt: skip
    """`linear(input, weight, bias)`, or `GATED_OPS[function]` of that and the second layer's. Only on a GPU."""
    OP.routes[False](input, out, weight, bias, up_weight, up_bias, function)
