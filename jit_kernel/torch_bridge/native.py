"""Python's side of the host runtime, whose other side is include/jit_kernel/runtime/."""

import ctypes
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import ToolchainError
from . import torch_internals


def _unknown(*args: object) -> bool:
    return False


# Whether a call with these arguments surely needs none of the care below. Native once the runtime is loaded.
is_plain: Callable[..., bool] = _unknown
set_emulated_device: Callable[[int], object] = _unknown


def bind(functions_address: int) -> SimpleNamespace:
    """The runtime's functions, as built-in Python functions."""
    global is_plain, set_emulated_device
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if not exchange:
        raise ToolchainError(f"torch {torch.__version__} lacks DLPack's exchange API; install torch 2.10 or later")
    runtime = SimpleNamespace(**ctypes.PYFUNCTYPE(ctypes.py_object)(functions_address)())
    type_offset = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    internals = torch_internals.native_internals()
    runtime.configure({"type_offset": type_offset, "tensor_type": Tensor, "exchange": exchange, "internals": internals})
    is_plain, set_emulated_device = runtime.is_plain, runtime.set_emulated_device
    return runtime


_PYTHON_TYPES = frozenset({Tensor, bool, int, float, type(None)})


def as_python(value: Any) -> Any:
    """A NumPy scalar, an enum or the like as the bool, int or float that it stands for."""
    if type(value) in _PYTHON_TYPES or isinstance(value, Tensor):
        return value
    if type(value).__module__ == "numpy" and value.shape == ():
        return value.item()
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else value


def refuse_gradients(op: str, args: Iterable[object]) -> None:
    if torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        raise RuntimeError(
            f"{op}: an argument requires a gradient, which this op would lose; call it under "
            "torch.inference_mode() or torch.no_grad(), or detach the argument"
        )


def refuse_tangents(op: str, args: Iterable[object]) -> None:
    if torch_internals.has_tangent(args):
        raise RuntimeError(f"{op}: an argument has a forward-mode tangent, which this op would lose")


def byte_span(tensor: Tensor) -> int:
    """Counts the bytes from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def require_storage(name: str, tensor: Tensor, span: int) -> None:
    """`span` is its `byte_span`."""
    held = tensor.untyped_storage().nbytes()
    if span and tensor.storage_offset() * tensor.itemsize + span > held:
        raise ValueError(f"{name} lies outside its storage of {held} bytes, which was freed or resized, as FSDP does")


def with_own_values(name: str, tensor: Tensor, *, written: bool) -> Tensor:
    """A negative or conjugate view holds other values than its memory does, so a kernel must read a copy."""
    if not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    if written:
        raise ValueError(f"{name} is written, so it must not be a negative or conjugate view")
    return tensor.resolve_neg().resolve_conj()
