"""The product of a token with its experts' matrices, where those are stored transposed. `matvec` takes the others."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.template import Variant
from ..machinery import expect
from ..machinery.builtin_kernel import BuiltinKernel
from ..machinery.op import Arguments, Op

KERNEL = BuiltinKernel("experts", dtype=expect.HALVES)


@dataclass
class TransposedProduct(Arguments):
    """`out[token, slot] = input[token, slot] @ weight[experts[token, slot]]`."""

    input: Tensor
    out: Tensor
    weight: Tensor
    experts: Tensor

    kernel, launcher = KERNEL, "TransposedProduct"

    def check(self) -> None:
        weight, experts = self.weight, self.experts
        expect.dtype("weight", weight, *expect.HALVES)
        expect.rank("weight", weight, (3,), "[experts, rows, columns]")
        if not 0 < weight.shape[2] < 2**21 or weight.shape[2] % 8:
            raise ValueError(f"weight's columns must be a multiple of 8, got {list(weight.shape)}")
        expect.dtype("experts", experts, torch.int64)
        expect.rank("experts", experts, (2,), "[tokens, slots]")
        expect.integer("the number of slots of all tokens", experts.numel(), 1, 65535)
        for name, width in (("input", weight.shape[1]), ("out", weight.shape[2])):
            expect.dtype(name, getattr(self, name), weight.dtype)
            expect.shape(name, getattr(self, name), [*experts.shape, width], "experts", experts)
        expect.contiguous(experts=experts)

    def variant(self) -> Variant:
        return {"dtype": self.weight.dtype}


OP = Op("_transposed_matvec(Tensor input, Tensor(a1!) out, Tensor weight, Tensor experts)", TransposedProduct)
