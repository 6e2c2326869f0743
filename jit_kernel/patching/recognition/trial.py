"""Runs code on test data, in a way that makes agreement there mean agreement on every input.

The code may use only smooth arithmetic and steps along the last dimension. It cannot see the other sizes or the device.
So it has no threshold and no special position that the test data could miss.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STEPS = """
    add sub mul div neg pow square sqrt rsqrt reciprocal exp erf tanh sigmoid silu gelu addcmul
    mean sum var std norm linalg_vector_norm layer_norm rms_norm
    to type type_as float half bfloat16 double contiguous clone detach dtype dim ndim is_floating_point
    cat concat stack chunk unbind unsqueeze view reshape flatten unflatten repeat_interleave expand_as view_as
    empty_like view_as_complex view_as_real shape size device promote_types
    __getitem__ __setitem__ __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __neg__
    __truediv__ __rtruediv__ __rdiv__ __pow__ __rpow__ add_ sub_ mul_ div_ pow_ rsqrt_
"""
VOCABULARY = frozenset(_STEPS.split())
# Autocast on a GPU runs some steps in float32. These are all that it may, so a result that keeps its dtype when each of
# them is widened keeps it when any are.
_WIDENING_STEPS = """
    pow __pow__ __rpow__ square sqrt rsqrt reciprocal __rtruediv__ __rdiv__ exp erf
    mean sum var std norm linalg_vector_norm layer_norm rms_norm
"""
_WIDENED = frozenset(_WIDENING_STEPS.split())
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Unprovable(Exception):
    """The code takes a step whose effect test data cannot show."""


def _refuse(*args: object) -> NoReturn:
    raise Unprovable("it depends on a size or on the device")


def _sealed(base: type) -> type:
    """Its values can only be handed back to torch."""
    uses = "eq ne lt le gt ge bool hash str repr format contains add radd sub rsub mul rmul truediv rtruediv floordiv"
    more = "rfloordiv mod rmod pow rpow and rshift float int neg"
    return type(f"Sealed{base.__name__}", (base,), {f"__{use}__": _refuse for use in f"{uses} {more}".split()})


def _only_for_autocast(method: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any) -> Any:
        return method(*args) if sys._getframe(1).f_globals["__name__"].startswith("torch.amp.") else _refuse()

    return guarded


_SealedSize = _sealed(int)
# Code names its device's type in order to switch autocast off.
_COMPARISONS = {name: _only_for_autocast(getattr(str, name)) for name in ("__eq__", "__ne__", "__hash__")}
_SealedDevice = type("SealedDevice", (_sealed(str),), {**_COMPARISONS, "type": property(lambda self: self)})


def _is_along_last_dimension(tensor: Tensor, index: Any) -> bool:
    *leading, last = index if isinstance(index, tuple) else (index,)
    are_whole = [
        each is None or each is ... or (isinstance(each, slice) and each == slice(None)) for each in (*leading, last)
    ]
    if all(are_whole):
        return True
    is_last = any(each is ... for each in leading) or sum(each is not None for each in leading) == tensor.dim() - 1
    return all(are_whole[:-1]) and is_last and isinstance(last, (slice, int))


class _Restricted(TorchFunctionMode):
    def __init__(self, widest: int) -> None:
        super().__init__()
        self._widest, self._widens = widest, torch.is_autocast_enabled("cuda")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if name not in VOCABULARY or (name.endswith("etitem__") and not _is_along_last_dimension(*args[:2])):
            raise Unprovable(f"it uses {name}")
        if name == "device":
            return _SealedDevice("cpu")
        if name in ("shape", "size"):
            sizes = (*map(_SealedSize, args[0].shape[:-1]), *args[0].shape[-1:])
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            return sizes if dim is None else sizes[dim]
        result = function(*args, **(kwargs or {}))
        if self._widens and name in _WIDENED:
            result = result.float()
        if isinstance(result, Tensor) and result.dim() and result.shape[-1] > self._widest:
            raise Unprovable("it folds other dimensions into the last")
        return result


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under autocast, it runs as if that were to the dtype of its first tensor."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    half = torch.float16 if tensors[0].dtype == torch.float16 else torch.bfloat16
    autocast = torch.autocast("cpu", half, enabled=torch.is_autocast_enabled("cpu"))
    # Twice, since half a table of angles may be repeated before it is cut.
    with autocast, _Restricted(2 * max(each.shape[-1] for each in tensors)):
        return function(*args, **kwargs)


def random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def agree(got: Any, wanted: Any) -> bool:
    """Row by row, within the rounding of a few steps."""
    if isinstance(wanted, tuple):
        return isinstance(got, tuple) and len(got) == len(wanted) and all(map(agree, got, wanted))
    if not (isinstance(got, Tensor) and (got.shape, got.dtype) == (wanted.shape, wanted.dtype)):
        return False
    error, size = (got.float() - wanted.float()).norm(dim=-1), wanted.float().norm(dim=-1)
    return bool((error <= TOLERANCES[wanted.dtype] * size).all())
