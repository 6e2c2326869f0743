"""The quick way from Python into a built-in launcher. include/jit_kernel/host/python.h is the other half."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from .ffi import tvm_ffi
from .tracing import dispatch_modes

_Binder = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.py_object] * 3, ctypes.c_long)


class Launchers:
    """The launchers that one op has used, found by GPU and by the arguments at the places `deciding`.

    Of a tensor, the dtype and the last size count. Both ways to use them keep the GIL:

    - `run(*args)` says whether it knew a launcher and that launcher took the arguments. It raises nothing.
    - `call(*args)` tries `run` if `args[lead]` is a plain Tensor, no dispatch mode is on and no gradient
      would be lost. Failing that, it calls `otherwise(*args)`.
    """

    def __init__(self, deciding: Iterable[int], lead: int, otherwise: Callable[..., None]) -> None:
        self.call = otherwise
        self.run: Callable[..., bool] = lambda *args: False
        self._key_of: Callable[..., int | None] | None = None
        self._addresses: dict[int, int] = {}
        self._kept: list[tvm_ffi.Function] = []
        mask = sum(1 << index for index in deciding)
        # In the order of `Item` in python.h.
        self._state = (
            mask, self._addresses, self._kept, lead, otherwise, dispatch_modes, is_grad_enabled, "requires_grad"
        )  # fmt: skip

    def add(self, module: tvm_ffi.Module, function: tvm_ffi.Function, args: Sequence[Any]) -> None:
        """Have `run` call `function` on arguments like `args`. Any built-in module can supply the native code."""
        if self._key_of is None:
            exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
            bind = _Binder(module.jit_kernel_binder())
            if not (bound := bind(self._state, Tensor, exchange, object.__basicsize__)):
                return
            self.call, self.run, self._key_of = bound
        key = self._key_of(*args)
        if key is not None and key not in self._addresses:
            self._kept.append(function)
            self._addresses[key] = function.__chandle__()
