"""QK norm and RoPE for `patch` alone. It reads a model's own cosines and sines, so no copy of them can go stale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.template import Variant
from . import heads, steps
from .machinery import expect
from .machinery.builtin_kernel import BOTH, BuiltinKernel
from .machinery.op import Arguments, Op
from .qk_norm_rope import MAX_WIDTH_ACROSS_HEADS

KERNEL = BuiltinKernel("model_rope", head_dim=heads.HEAD_DIMS, interleave=BOTH, across_heads=BOTH, dtype=expect.HALVES)


def variant(head_dim: int, is_neox: bool, dtype: torch.dtype, across_heads: bool = False) -> Variant:
    return {"head_dim": head_dim, "interleave": not is_neox, "across_heads": across_heads, "dtype": dtype}


def rotate(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool, by_value: bool) -> Tensor:
    """`x` is `[batch, tokens, heads, head_dim]`, and the angles `[batch or 1, tokens, columns]`."""
    if not by_value:
        return steps.rotate(x, cos, sin, is_neox)
    front, tail = x.float().tensor_split([cos.shape[-1]], -1)
    a, b = front.chunk(2, -1) if is_neox else (front[..., 0::2], front[..., 1::2])
    partners = torch.stack([-b, a], -2 if is_neox else -1).flatten(-2)
    return torch.cat([front * cos.float().unsqueeze(-2) + partners * sin.float().unsqueeze(-2), tail], -1)


@dataclass
class ModelRope(Arguments):
    q: Tensor
    k: Tensor | None
    cos: Tensor
    sin: Tensor
    q_out: Tensor
    k_out: Tensor | None
    is_neox: bool
    by_value: bool
    norm: bool
    across_heads: bool
    eps: float
    q_weight: Tensor | None
    k_weight: Tensor | None
    weight_offset: float

    kernel, launcher = KERNEL, "ModelRope"

    def _parts(self) -> list[tuple[str, Tensor, Tensor | None, Tensor | None]]:
        of_q = ("q", self.q, self.q_weight, self.q_out)
        return [of_q] if self.k is None else [of_q, ("k", self.k, self.k_weight, self.k_out)]

    def check(self) -> None:
        q, cos = self.q, self.cos
        expect.dtype("q", q, *expect.HALVES)
        expect.rank("q", q, (4,), "[batch, tokens, heads, head_dim]")
        batch, tokens, _, head_dim = q.shape
        heads.built_head_dim("head_dim", head_dim)
        expect.dtype("cos", cos, q.dtype, torch.float32)
        fits = cos.dim() == 3 and cos.shape[0] in (1, batch) and cos.shape[1] == tokens
        if not fits or not 0 < cos.shape[2] <= (head_dim if self.by_value else head_dim // 2):
            expect.refuse_shape("cos", cos, [f"{batch} or 1", tokens, "columns"], f" to match q {list(q.shape)}")
        if self.by_value and cos.shape[2] % 2:
            raise ValueError(f"cos must have an even number of columns, got {cos.shape[2]}")
        expect.like("sin", self.sin, "cos", cos)
        expect.number("eps", self.eps, at_least=0)
        if self.across_heads and not self.norm:
            raise ValueError("across_heads belongs to the norm, but norm is False")
        for name, part, weight, out in self._parts():
            expect.dtype(name, part, q.dtype)
            count = heads.count_heads(name, part, (batch, tokens), head_dim, "q")
            width = count * head_dim if self.across_heads else head_dim
            expect.integer(f"the normed width of {name}", width, 0, MAX_WIDTH_ACROSS_HEADS)
            if weight is not None:
                heads.head_weight(f"{name}_weight", weight, part, width)
            expect.of_type(f"{name}_out", out, "Tensor")
            assert out is not None
            expect.like(f"{name}_out", out, name, part)

    def variant(self) -> Variant:
        return variant(self.q.shape[3], self.is_neox, self.q.dtype, self.across_heads)

    def compute(self) -> None:
        for _, part, weight, out in self._parts():
            assert out is not None
            x = steps.as_heads(part, 2, self.q.shape[3])
            if self.norm:
                rows = x.flatten(-2) if self.across_heads else x
                x = steps.normalize(rows, weight, self.eps, self.weight_offset).view(x.shape)
            out.copy_(rotate(x, self.cos, self.sin, self.is_neox, self.by_value).view(out.shape))


# With `by_value` the angles have a column for each value that turns, and else one for each pair.
OP = Op(
    "_model_rope(Tensor q, Tensor? k, Tensor cos, Tensor sin, Tensor(a4!) q_out, Tensor(a5!)? k_out, bool is_neox, "
    "bool by_value, bool norm, bool across_heads, float eps, Tensor? q_weight, Tensor? k_weight, float weight_offset)",
    ModelRope,
)
