"""Imports tvm-ffi without starting CUDA, after which a forked child could not use the GPU."""

import contextlib
import sys

from . import settings

# Its import asks `torch.cuda.is_available()` before it adds these two to a torch that lacks them.
_torch = sys.modules.get("torch")  # None in the wheel's build
_NOTHING_TO_ADD = _torch is None or (
    hasattr(_torch.Tensor, "__dlpack_c_exchange_api__") and hasattr(_torch.cuda.Stream, "__cuda_stream__")
)

with settings.overridden(TVM_FFI_DISABLE_TORCH_C_DLPACK="1") if _NOTHING_TO_ADD else contextlib.nullcontext():
    import tvm_ffi

__all__ = ["tvm_ffi"]
