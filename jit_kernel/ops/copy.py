"""Bit-exact copies of any dtype."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import outputs
from ..checks import copy as checks
from ..probes import probe
from .declare import builtin_kernel
from .dispatch import Op, dispatcher

CONCAT = builtin_kernel("concat")
UPLOAD = builtin_kernel("upload")

_concat_k = dispatcher(Op("concat_mla_k", CONCAT, checks.concat_mla_k, ("k",)))
_concat_q = dispatcher(Op("concat_mla_absorb_q", CONCAT, checks.concat_mla_absorb_q, ("out",)))
_upload = dispatcher(Op("copy_to_gpu_no_ce", UPLOAD, checks.copy_to_gpu_no_ce, ("output",)))


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor, *, enable_pdl: bool | None = None) -> None:
    """Fill `k` `[T, H, n + r]` from `k_nope` `[T, H, n]` and `k_rope` `[T, 1, r]`, repeated over the heads."""
    _concat_k[is_dynamo_compiling()](k, k_nope, k_rope, enable_pdl)


def concat_mla_absorb_q(a: Tensor, b: Tensor, *, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """Join `a` and `b` on the last dimension."""
    out = outputs.joined(a, b) if out is None else out
    _concat_q[is_dynamo_compiling()](a, b, out, enable_pdl)
    return out


def copy_to_gpu_no_ce(input: Tensor, output: Tensor, *, enable_pdl: bool | None = None) -> None:
    """Copy a contiguous CPU tensor of up to 64 KiB inside kernel arguments, bypassing the copy engine.

    `input` may be changed or freed on return. A CUDA graph replays the values it had at capture.
    """
    _upload[is_dynamo_compiling()](input, output, enable_pdl)


@probe
def can_use_concat_mla_k() -> None:
    """Whether `concat_mla_k` and `concat_mla_absorb_q` run on the current GPU."""
    CONCAT.load()


@probe
def can_use_copy_to_gpu_no_ce() -> None:
    """Whether `copy_to_gpu_no_ce` runs on the current GPU."""
    UPLOAD.load()


can_use_concat_mla_absorb_q = can_use_concat_mla_k
