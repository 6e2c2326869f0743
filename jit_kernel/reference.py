"""The reference implementation of each op, in plain torch, with the same arguments and checks.

It is what runs off NVIDIA GPUs, and a fallback on them.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

from .ops import activation as _activation
from .ops import copy as _copy
from .ops import fused_qk_norm_rope as _fused_qk_norm_rope
from .ops import gated_norm as _gated_norm
from .ops import layernorm as _layernorm
from .ops import mla as _mla
from .ops import norm as _norm
from .ops import norm_quant as _norm_quant
from .ops import qk_norm_rope as _qk_norm_rope
from .ops import quantize as _quantize
from .ops import rotary as _rotary
from .ops.machinery.op import OPS

_F = TypeVar("_F", bound=Callable[..., Any])


@functools.cache
def _scope(module: str) -> dict[str, Any]:
    """A copy of an op module's functions, in which each op's routes lead to its reference implementation.

    So the code that fills in defaults and allocates outputs stands once, and the fast path pays nothing for sharing it.
    """
    routes = {id(op.routes): dict.fromkeys((False, True), op.run_reference) for op in OPS.values()}
    scope = {name: routes.get(id(value), value) for name, value in vars(sys.modules[module]).items()}
    del scope["__name__"]  # or Dynamo would take these globals for the real module's
    for name, public in list(scope.items()):
        if isinstance(public, FunctionType) and public.__module__ == module:
            twin = scope[name] = FunctionType(
                public.__code__.replace(), scope, name, public.__defaults__, public.__closure__
            )
            twin.__doc__, twin.__annotations__, twin.__kwdefaults__ = (
                public.__doc__,
                public.__annotations__,
                public.__kwdefaults__,
            )
            twin.__module__ = __name__
    return scope


def _in_torch(public: _F) -> _F:
    return cast(_F, _scope(public.__module__)[public.__name__])


apply_rotary_emb = _in_torch(_rotary.apply_rotary_emb)
apply_rotary_embedding = _in_torch(_rotary.apply_rotary_embedding)
concat_mla_absorb_q = _in_torch(_copy.concat_mla_absorb_q)
concat_mla_k = _in_torch(_copy.concat_mla_k)
copy_to_gpu_no_ce = _in_torch(_copy.copy_to_gpu_no_ce)
fused_add_layernorm = _in_torch(_layernorm.fused_add_layernorm)
fused_add_rmsnorm = _in_torch(_norm.fused_add_rmsnorm)
fused_add_rmsnorm_quant = _in_torch(_norm_quant.fused_add_rmsnorm_quant)
fused_qk_norm_rope = _in_torch(_fused_qk_norm_rope.fused_qk_norm_rope)
fused_qk_norm_rope_out = _in_torch(_fused_qk_norm_rope.fused_qk_norm_rope_out)
gated_rmsnorm = _in_torch(_gated_norm.gated_rmsnorm)
gelu_and_mul = _in_torch(_activation.gelu_and_mul)
gelu_quick = _in_torch(_activation.gelu_quick)
gelu_tanh_and_mul = _in_torch(_activation.gelu_tanh_and_mul)
gemma_fused_add_rmsnorm = _in_torch(_norm.gemma_fused_add_rmsnorm)
gemma_rmsnorm = _in_torch(_norm.gemma_rmsnorm)
layernorm = _in_torch(_layernorm.layernorm)
mla_norm_rope_store = _in_torch(_mla.mla_norm_rope_store)
qk_norm_rope = _in_torch(_qk_norm_rope.qk_norm_rope)
quantize_fp8 = _in_torch(_quantize.quantize_fp8)
rms_norm = _in_torch(_norm.rms_norm)
rmsnorm = _in_torch(_norm.rmsnorm)
rmsnorm_quant = _in_torch(_norm_quant.rmsnorm_quant)
rotary_embedding = _in_torch(_rotary.rotary_embedding)
silu_and_mul = _in_torch(_activation.silu_and_mul)
silu_and_mul_quant = _in_torch(_quantize.silu_and_mul_quant)
triton_one_pass_rms_norm = _in_torch(_norm.triton_one_pass_rms_norm)

__all__ = [
    "apply_rotary_emb",
    "apply_rotary_embedding",
    "concat_mla_absorb_q",
    "concat_mla_k",
    "copy_to_gpu_no_ce",
    "fused_add_layernorm",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_qk_norm_rope",
    "fused_qk_norm_rope_out",
    "gated_rmsnorm",
    "gelu_and_mul",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "mla_norm_rope_store",
    "qk_norm_rope",
    "quantize_fp8",
    "rms_norm",
    "rmsnorm",
    "rmsnorm_quant",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_quant",
    "triton_one_pass_rms_norm",
]
