"""RMSNorm times an activated gate, as after linear attention."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from .machinery import outputs
from .machinery.op import declare
from .norm_kernel import KERNEL, NormArguments, variant


class GatedNorm(NormArguments):
    may_be_same = (("out", "input"), ("out", "gate"))

    def stages(self) -> str:
        return "gated"

    def normalized(self) -> Tensor:
        assert self.gate is not None
        gate = self.gate.float()
        return super().normalized() * (gate.sigmoid() if self.sigmoid else gate * gate.sigmoid())


_run = declare(
    "gated_rmsnorm(Tensor input, Tensor gate, Tensor? weight, float eps, bool sigmoid, Tensor(a5!) out, "
    "bool? enable_pdl)",
    GatedNorm,
    copies_inputs=True,
)


def gated_rmsnorm(
    input: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6,
    *, activation: str = "silu", out: Tensor | None = None, enable_pdl: bool | None = None,
) -> Tensor:  # fmt: skip
    """Computes `rmsnorm(input, weight) * activation(gate)`, where `activation` is "silu" or "sigmoid".

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        gate: Like `input`.
        weight: `[D]`, or None for ones.
        eps: Added under the square root.
        activation: "silu" or "sigmoid".
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.gated_rmsnorm(x, gate=torch.randn_like(x))
    """
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f"gated_rmsnorm: activation must be 'silu' or 'sigmoid', got {activation!r}")
    out = outputs.like(input) if out is None else out
    _run[is_dynamo_compiling()](input, gate, weight, eps, activation == "sigmoid", out, enable_pdl)
    return out


@probe
def can_use_gated_rmsnorm(hidden_size: int, dtype: torch.dtype) -> None:
    """Says whether `gated_rmsnorm` runs on the current GPU.

    Args:
        hidden_size: The size of the last dimension.
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_gated_rmsnorm(4096, torch.bfloat16)
    """
    KERNEL.load(**variant(hidden_size, dtype, stages="gated"))
