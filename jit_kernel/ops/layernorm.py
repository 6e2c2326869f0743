"""LayerNorm with the modulation and the gated residual of diffusion transformers."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.probes import probe
from . import steps
from .machinery import outputs
from .machinery.op import declare
from .norm_kernel import KERNEL, NormArguments, variant


class LayerNorm(NormArguments):
    def stages(self) -> str:
        return "layernorm"

    def normalized(self) -> Tensor:
        x = self.summed().contiguous()
        for _ in range(2):  # the second takes out the first's rounding error
            x = x - x.mean(-1, keepdim=True)
        y = steps.normalize(x, self.weight, self.eps)
        return y if self.bias is None else y + self.bias.float()


_plain = declare(
    "layernorm(Tensor input, Tensor? weight, Tensor? bias, float eps, Tensor? scale, Tensor? shift, Tensor(a6!) out, "
    "bool? enable_pdl)",
    LayerNorm,
    copies_inputs=True,
)
_add = declare(
    "fused_add_layernorm(Tensor(a0!) input, Tensor(a1!) residual, Tensor? weight, Tensor? bias, float eps, "
    "Tensor? gate, Tensor? scale, Tensor? shift, Tensor(a8!)? out, Tensor(a9!)? residual_out, bool? enable_pdl)",
    LayerNorm,
)


def layernorm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6,
    *, scale: Tensor | None = None, shift: Tensor | None = None, out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:  # fmt: skip
    """Computes `(input - mean) / sqrt(variance + eps) * weight + bias` over the last dimension, then `* (1 + scale) +
    shift`.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        weight: `[D]`, or None for ones.
        bias: `[D]`, or None for zeros.
        eps: Added under the square root.
        scale: The modulation's factor, which broadcasts over any dimension but the last.
        shift: The modulation's offset, likewise.
        out: Where to write the result; by default a new tensor.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> y = jk.layernorm(x)
    """
    out = outputs.like(input) if out is None else out
    _plain[is_dynamo_compiling()](input, weight, bias, eps, scale, shift, out, enable_pdl)
    return out


def fused_add_layernorm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6,
    *, gate: Tensor | None = None, scale: Tensor | None = None, shift: Tensor | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None, enable_pdl: bool | None = None,
) -> None:  # fmt: skip
    """Store `residual + gate * input` in `residual`, and the `layernorm` of the unrounded sum in `input`.

    `residual_out` and `out`, where given, are written instead.

    Args:
        input: `[..., D]`, with any strides in the leading dimensions.
        residual: Like `input`, or float32.
        weight: `[D]`, or None for ones.
        bias: `[D]`, or None for zeros.
        eps: Added under the square root.
        gate: Multiplies `input`, and broadcasts over any dimension but the last.
        scale: The modulation's factor, which broadcasts over any dimension but the last.
        shift: The modulation's offset, likewise.
        out: Where to write the norm, in place of `input`.
        residual_out: Where to write the sum, in place of `residual`.
        enable_pdl: Whether the kernel may start while the one before it ends; by default it may from sm_90 on.

    Example:
        >>> x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
        >>> jk.fused_add_layernorm(x, residual=torch.zeros_like(x))
    """
    _add[is_dynamo_compiling()](input, residual, weight, bias, eps, gate, scale, shift, out, residual_out, enable_pdl)


@probe
def can_use_layernorm(hidden_size: int, dtype: torch.dtype) -> None:
    """Says whether `layernorm` runs on the current GPU.

    Args:
        hidden_size: The size of the last dimension.
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_layernorm(4096, torch.bfloat16)
    """
    KERNEL.load(**variant(hidden_size, dtype, stages="layernorm"))


@probe
def can_use_fused_add_layernorm(hidden_size: int, dtype: torch.dtype) -> None:
    """Says whether `fused_add_layernorm` runs on the current GPU.

    Args:
        hidden_size: The size of the last dimension.
        dtype: That of the inputs.

    Example:
        >>> jk.can_use_fused_add_layernorm(4096, torch.bfloat16)
    """
    KERNEL.load(**variant(hidden_size, dtype, add=True, stages="layernorm"))
