"""Looks through the wrappers with which transformers lets other packages stand in for a torch function."""

import functools
import inspect
from types import CellType, FunctionType
from typing import Any

from torch import nn

from .launch import Unfused, require_unwatched


@functools.cache
def _closure_of_forward(forward: Any) -> tuple[Any, Any] | None:
    if not (inspect.isfunction(forward) and forward.__globals__["__name__"].partition(".")[0] == "kernels"):
        return None
    found = inspect.getclosurevars(forward)
    switch = next((each for each in found.globals.values() if type(each).__name__.endswith("ContextVar")), None)
    return found.nonlocals.get("func"), switch


def without_module(function: Any) -> Any:
    """With the package `kernels`, a function is a module that calls it unless a kernel is switched on."""
    if not isinstance(function, nn.Module):
        return function
    require_unwatched(function)
    wrapper = _closure_of_forward(type(function).forward)
    chosen = ((wrapper and wrapper[1] and wrapper[1].get()) or {}).get(id(function))
    is_own = chosen is None or (isinstance(chosen, tuple) and chosen[-1] is type(function).forward)
    if not (wrapper and is_own):
        raise Unfused("another library's kernel stands in for a function")
    return wrapper[0]


def fallback_of(function: Any) -> tuple[FunctionType, CellType] | None:
    """For a wrapper that prefers a package such as fla, returns the torch function and the cell with what runs."""
    if isinstance(function, nn.Module):
        function = (_closure_of_forward(type(function).forward) or [None])[0]
    if (
        type(function) is not FunctionType
        or function.__globals__["__name__"] != "transformers.integrations.hub_kernels"
    ):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    is_known = {"implementation", "torch_function"} <= cells.keys()
    return (cells["torch_function"].cell_contents, cells["implementation"]) if is_known else None
