"""The copies in plain torch."""

from torch import Tensor

from .. import outputs
from ..checks import copy as checks
from ..checks.expect import validate


def _join(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    out[..., : left.shape[-1]].copy_(left)
    out[..., left.shape[-1] :].copy_(right)
    return out


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor, *, enable_pdl: bool | None = None) -> None:
    validate("concat_mla_k", checks.concat_mla_k, k, k_nope, k_rope, enable_pdl)
    _join(k, k_nope, k_rope)


def concat_mla_absorb_q(a: Tensor, b: Tensor, *, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    out = outputs.joined(a, b) if out is None else out
    validate("concat_mla_absorb_q", checks.concat_mla_absorb_q, a, b, out, enable_pdl)
    return _join(out, a, b)


def copy_to_gpu_no_ce(input: Tensor, output: Tensor, *, enable_pdl: bool | None = None) -> None:
    validate("copy_to_gpu_no_ce", checks.copy_to_gpu_no_ce, input, output, enable_pdl)
    output.copy_(input)
