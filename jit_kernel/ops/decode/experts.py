"""The choice of a token's experts, and the weighted sum of their results."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.template import Variant
from ..machinery import expect
from ..machinery.builtin_kernel import BuiltinKernel
from ..machinery.op import Arguments, Op

MAX_EXPERTS, MAX_SLOTS = 512, 32

KERNEL = BuiltinKernel("experts", dtype=expect.HALVES)


@dataclass
class Route(Arguments):
    """The largest values of a softmax, and their places. With `renormalises` they are scaled to sum to one."""

    logits: Tensor
    shares: Tensor
    chosen: Tensor
    renormalises: bool

    kernel, launcher = KERNEL, "Route"

    def check(self) -> None:
        expect.dtype("logits", self.logits, *expect.HALVES)
        expect.rank("logits", self.logits, (2,), "[tokens, experts]")
        expect.integer("the number of experts", self.logits.shape[1], 1, MAX_EXPERTS)
        expect.dtype("chosen", self.chosen, torch.int64)
        expect.shape("chosen", self.chosen, [len(self.logits), *self.chosen.shape[-1:]], "logits", self.logits)
        expect.integer("the number of slots", self.chosen.shape[1], 1, min(MAX_SLOTS, self.logits.shape[1]))
        expect.like("shares", self.shares, "chosen", self.chosen, self.logits.dtype, torch.float32)
        expect.contiguous(logits=self.logits, shares=self.shares, chosen=self.chosen)

    def variant(self) -> Variant:
        return {"dtype": self.logits.dtype}


@dataclass
class Combine(Arguments):
    """`residual + (parts * shares[..., None]).sum(1)`."""

    parts: Tensor
    shares: Tensor
    out: Tensor
    residual: Tensor | None

    kernel, launcher = KERNEL, "Combine"

    def check(self) -> None:
        parts = self.parts
        expect.dtype("parts", parts, *expect.HALVES)
        expect.rank("parts", parts, (3,), "[tokens, slots, width]")
        expect.integer("the number of tokens", len(parts), 1, 65535)
        expect.dtype("shares", self.shares, parts.dtype, torch.float32)
        expect.shape("shares", self.shares, parts.shape[:2], "parts", parts)
        expect.dtype("out", self.out, parts.dtype)
        expect.shape("out", self.out, parts.shape[::2], "parts", parts)
        if self.residual is not None:
            expect.like("residual", self.residual, "out", self.out)
        expect.contiguous(parts=parts, shares=self.shares, out=self.out, residual=self.residual)

    def variant(self) -> Variant:
        return {"dtype": self.parts.dtype}


ROUTE = Op("_route(Tensor logits, Tensor(a1!) shares, Tensor(a2!) chosen, bool renormalises)", Route)
COMBINE = Op("_combine(Tensor parts, Tensor shares, Tensor(a2!) out, Tensor? residual=None)", Combine)
