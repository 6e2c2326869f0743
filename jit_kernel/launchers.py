"""The quick way from Python into a built-in launcher. include/jit_kernel/host/python.h is the other half."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from .ffi import tvm_ffi

_Binder = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.py_object] * 3, ctypes.c_long)


class Launchers:
    """The launchers that one op has used, found by GPU and by the arguments at the places `deciding`.

    Of a tensor, the dtype and the last size count. `run(*args)` says whether it knew a launcher and that
    launcher took the arguments. It raises nothing, and keeps the GIL.
    """

    def __init__(self, deciding: Iterable[int]) -> None:
        self.run: Callable[..., bool] = lambda *args: False
        self._key_of: Callable[..., int | None] | None = None
        self._mask = sum(1 << index for index in deciding)
        self._addresses: dict[int, int] = {}
        self._kept: list[tvm_ffi.Function] = []

    def add(self, module: tvm_ffi.Module, function: tvm_ffi.Function, args: Sequence[Any]) -> None:
        """Have `run` call `function` on arguments like `args`. Any built-in module can supply the native code."""
        if self._key_of is None:
            exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
            bind = _Binder(module.jit_kernel_binder())
            if not (bound := bind((self._mask, self._addresses, self._kept), Tensor, exchange, object.__basicsize__)):
                return
            self.run, self._key_of = bound
        key = self._key_of(*args)
        if key is not None and key not in self._addresses:
            self._kept.append(function)
            self._addresses[key] = function.__chandle__()
