"""A module is patched by giving it a subclass, so that it holds nothing of ours and other models stay as they are."""

import copy
import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling

from ..runtime.torch_internals import is_any_autocast_enabled

_STOCK: dict[type, type] = {}


def stock_class(owner: object) -> Any:
    return _STOCK.get(type(owner), type(owner))


def is_patched(owner: object) -> bool:
    return type(owner) in _STOCK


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
    function = getattr(method, "__func__", None)
    ours = any(function is vars(each).get("forward") for each, stock in _STOCK.items() if stock is stock_class(owner))
    return getattr(method, "__self__", None) is owner and (ours or function is stock_class(owner).forward)


def set_class(owner: Any, new: type) -> None:
    # accelerate's hooks hold the bound method, and leave it behind when they are removed.
    bound = [name for name in ("forward", "_old_forward") if _is_own_forward(owner, vars(owner).get(name))]
    owner.__class__ = new
    for name in bound:
        setattr(owner, name, MethodType(type(owner).forward, owner))


def _state(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name != "_compiled_call_impl"}  # as nn.Module does


def new_subclass(stock: Any, name: str, fast: Callable[..., Any]) -> type:
    """Its method `name` is `fast` in eager inference, and otherwise that of `stock`."""
    original = getattr(stock, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        current = getattr(stock, name)
        # torch.compile fuses the stock code itself, and autocast changes which dtypes that gives.
        if is_compiling() or torch.is_grad_enabled() or current is not original or type(self) is not subclass:
            return current(self, *args, **kwargs)
        return (current if is_any_autocast_enabled() else fast)(self, *args, **kwargs)

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(_state(self), memo))
        return twin

    def reduce(self: Any, protocol: int) -> Any:
        """A pickle is of the stock class, so it loads anywhere."""
        return (
            (stock.__new__, (stock,), _state(self)) if type(self) is subclass else stock.__reduce_ex__(self, protocol)
        )

    members = {name: method, "__deepcopy__": deepcopy, "__reduce_ex__": reduce}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    subclass: type = type(stock)(stock.__name__, (stock,), members | names)
    _STOCK[subclass] = stock
    return subclass
