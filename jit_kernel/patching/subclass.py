"""A module is patched by giving it a subclass, so that it holds nothing of ours and other models stay as they are."""

import copy
import copyreg
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.compiler import is_compiling

from ..kernels.axes import spell
from ..torch_bridge.torch_internals import autocast_dtype, has_function_mode, is_any_autocast_enabled, state_to_copy
from . import explain
from .steps.launch import NEEDS_GRADIENTS

_STOCK, _METHOD = "_jit_kernel_stock", "_jit_kernel_method"


def _stock_of(kind: type) -> Any:
    """None unless it is one of our subclasses. A further subclass of that is not."""
    return kind.__dict__.get(_STOCK)


def stock_class(owner: object) -> Any:
    return type(owner).__dict__.get(_STOCK) or type(owner)


def is_patched(owner: object) -> bool:
    return _stock_of(type(owner)) is not None


def method_name(owner: object) -> str:
    """An attention processor of diffusers is a plain callable."""
    return "forward" if isinstance(owner, torch.nn.Module) else "__call__"


def obstacle(owner: object) -> str | None:
    """Why it cannot be given a subclass."""
    stock, replaced = stock_class(owner), vars(owner).get("forward")
    if getattr(sys.modules.get(stock.__module__), stock.__qualname__, None) is not stock:
        return "its class was made at run time, as by FSDP or a parametrization"
    if replaced is not None and not _is_own_forward(owner, vars(owner).get("_old_forward", replaced)):
        return "another library has replaced its forward"
    return None


def _is_own_forward(owner: Any, method: Any) -> bool:
    if getattr(method, "__self__", None) is not owner:
        return False
    stock, function = stock_class(owner), getattr(method, "__func__", None)
    ours = (vars(kind)[_METHOD][1] for kind in type.__subclasses__(stock) if _stock_of(kind))
    return function is stock.forward or function in ours


def set_class(owner: Any, new: Any) -> None:
    # accelerate's hooks hold the bound method, and leave it behind when they are removed.
    bound = [name for name in ("forward", "_old_forward") if _is_own_forward(owner, vars(owner).get(name))]
    owner.__class__ = new
    for name in bound:
        setattr(owner, name, MethodType(new.forward, owner))


def _why_stock(values: Iterable[Any]) -> str | None:
    """For a call with these arguments, whose first tensor is the hidden state. Each step checks its operands too."""
    if has_function_mode():
        return "a TorchFunctionMode must see its steps"
    if (x := next((each for each in values if isinstance(each, torch.Tensor)), None)) is None:
        return None
    if torch.is_grad_enabled() and x.requires_grad:
        return NEEDS_GRADIENTS
    if (dtype := autocast_dtype(x)) not in (None, x.dtype):
        return f"autocast to {spell(dtype)} mixes that with {spell(x.dtype)}"
    return None


def _set_on_stock(kind: Any, attribute: str, value: Any) -> None:
    if not (stock := _stock_of(kind)):
        return type.__setattr__(kind, attribute, value)
    name, ours, original = vars(kind)[_METHOD]
    if attribute == name and value is ours:  # put back, as by a mock
        type.__setattr__(kind, name, ours)
        value = original
    elif attribute == name and name in vars(kind):  # the new one may call ours, which then stands for the original
        type.__delattr__(kind, name)
    setattr(stock, attribute, value)


def _reduce_class(kind: type) -> Any:
    """A pickle of one of our subclasses loads as the stock class."""
    stock = _stock_of(kind)
    return (operator.getitem, ([stock], 0)) if stock else kind.__qualname__


@functools.cache
def _stand_in(metaclass: type) -> type:
    """Makes the metaclass by which `type(module)` acts as the stock class: it equals it, and passes on what is set."""
    members = {
        "__setattr__": _set_on_stock,
        "__delattr__": lambda kind, attribute: type.__delattr__(_stock_of(kind) or kind, attribute),
        "__eq__": lambda kind, other: kind is other or (other is not None and _stock_of(kind) is other),
        "__hash__": lambda kind: object.__hash__(_stock_of(kind) or kind),
    }
    stand_in = type(metaclass.__name__, (metaclass,), members)
    copyreg.pickle(stand_in, _reduce_class)
    return stand_in


def new_subclass(stock: Any, name: str, fast: Callable[..., Any]) -> type:
    """Its method `name` is `fast` in eager inference, and otherwise that of `stock`."""
    original = getattr(stock, name)

    def choose(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        if (current := getattr(stock, name)) is not original:
            return current if name in vars(subclass) else original
        if is_compiling() or type(self) is not subclass:  # torch.compile fuses the stock code itself
            return original
        is_usual = not (torch.is_grad_enabled() or is_any_autocast_enabled() or has_function_mode())
        if is_usual or not (why := _why_stock((*args, *kwargs.values()))):
            return fast
        explain.fell_back(explain.warn_once(why))
        return original

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return choose(self, args, kwargs)(self, *args, **kwargs)

    # TorchScript reads the stock source, and looks its names up in this function's globals.
    scope = getattr(inspect.unwrap(original), "__globals__", globals())
    method = functools.wraps(original)(FunctionType(call.__code__, scope, closure=call.__closure__))
    subclass = derive(stock, name, {name: method})
    return subclass


def derive(stock: Any, name: str, methods: dict[str, Any]) -> type:
    """A subclass that passes for `stock`. `name` is the one of `methods` that others may replace on the class."""

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(state_to_copy(self), memo))
        return twin

    def reduce(self: Any, protocol: int) -> Any:
        """A pickle is of the stock class, so it loads anywhere."""
        return (
            (stock.__new__, (stock,), state_to_copy(self))
            if type(self) is subclass
            else stock.__reduce_ex__(self, protocol)
        )

    members = {**methods, "__deepcopy__": deepcopy, "__reduce_ex__": reduce}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    metaclass: Any = type(stock)
    subclass: type = _stand_in(metaclass)(stock.__name__, (stock,), members | names)
    # Only now, since a base class's __init_subclass__ may have wrapped the method.
    type.__setattr__(subclass, _METHOD, (name, vars(subclass)[name], getattr(stock, name)))
    type.__setattr__(subclass, _STOCK, stock)
    return subclass
