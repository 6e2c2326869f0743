"""The gated delta rule of linear attention, token by token."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.axes import Usual
from ...kernels.template import Variant
from .. import steps
from ..machinery import expect
from ..machinery.builtin_kernel import BuiltinKernel
from ..machinery.op import Arguments, Op


def is_valid(key_dim: int, value_dim: int, dtype: torch.dtype) -> bool:
    return key_dim in range(16, 257, 16) and value_dim in range(8, 257, 8) and key_dim * value_dim <= 128 * 256


KERNEL = BuiltinKernel(
    "delta_rule", valid=is_valid, key_dim=Usual((128,)), value_dim=Usual((128,)), dtype=expect.HALVES
)


@dataclass
class DeltaRule(Arguments):
    q: Tensor  # [batch, tokens, heads of K, key_dim]
    k: Tensor
    v: Tensor  # [batch, tokens, heads, value_dim]
    decay: Tensor  # [batch, tokens, heads], as a logarithm
    beta: Tensor
    state: Tensor | None  # [batch, heads, key_dim, value_dim]
    out: Tensor
    new_state: Tensor | None
    normalises: bool  # whether Q and K are scaled to length one
    gate: Tensor | None  # with `gain`, of a gated RMSNorm of the result
    gain: Tensor | None
    eps: float
    is_sigmoid: bool
    in_step: bool  # whether no kernel before it writes the state or the gain, so that it may read them early

    kernel, launcher = KERNEL, "DeltaRule"
    any_stride = ("q", "k", "v", "decay", "beta", "gate")
    may_be_same = (("new_state", "state"),)

    def check(self) -> None:
        k, v = self.k, self.v
        expect.dtype("v", v, *expect.HALVES)
        for name in ("k", "v"):
            expect.rank(name, getattr(self, name), (4,), "[batch, tokens, heads, values]")
        batch, tokens, heads, value_dim = v.shape
        if not (is_valid(**self.variant()) and 0 < k.shape[2] <= heads and heads % k.shape[2] == 0):
            raise ValueError(f"there is no kernel for keys of {list(k.shape)} and values of {list(v.shape)}")
        expect.integer("the batch", batch, 1, 65535)
        expect.integer("the number of tokens", tokens, 1, 2**30)
        if (self.gate is None) != (self.gain is None):
            raise ValueError("the norm needs both a gate and a gain")
        for names, dtype, shape in (
            (("q", "k"), v.dtype, [batch, tokens, *k.shape[2:]]),
            (("out", "gate"), v.dtype, v.shape),
            (("decay",), torch.float32, v.shape[:3]),
            (("beta",), v.dtype, v.shape[:3]),
            (("state", "new_state"), torch.float32, [batch, heads, k.shape[3], value_dim]),
            (("gain",), v.dtype, [value_dim]),
        ):
            for name in (each for each in names if getattr(self, each) is not None):
                expect.dtype(name, getattr(self, name), dtype)
                expect.shape(name, getattr(self, name), shape, "v", v)
        expect.contiguous(out=self.out, state=self.state, new_state=self.new_state)

    def variant(self) -> Variant:
        return {"key_dim": self.k.shape[3], "value_dim": self.v.shape[3], "dtype": self.v.dtype}

    def compute(self) -> None:
        v = self.v.float()
        q, k = (each.float().repeat_interleave(v.shape[2] // each.shape[2], 2) for each in (self.q, self.k))
        if self.normalises:
            q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if self.state is None else self.state
        results = []
        for at in range(v.shape[1]):
            state = state * self.decay[:, at, :, None, None].exp()
            change = (v[:, at, :, None] - k[:, at, :, None] @ state) * self.beta[:, at, :, None, None]
            state = state + k[:, at, :, :, None] * change
            results.append((q[:, at, :, None] @ state)[:, :, 0] * k.shape[3] ** -0.5)
        y = torch.stack(results, 1)
        if self.gate is not None:
            opening = (torch.sigmoid if self.is_sigmoid else functional.silu)(self.gate.float())
            y = steps.normalize(y, self.gain, self.eps) * opening
        self.out.copy_(y)
        if self.new_state is not None:
            self.new_state.copy_(state)


OP = Op(
    "_delta_rule(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor? state, Tensor(a6!) out, "
    "Tensor(a7!)? new_state, bool normalises, Tensor? gate=None, Tensor? gain=None, float eps=0.0, "
    "bool is_sigmoid=False, bool in_step=False)",
    DeltaRule,
)
