"""Finds all that a call can write without telling us: whatever its arguments, its closure and its globals reach."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_bridge.walk import code_objects, items_and_attributes_of, tensors_in

# Their functions keep no tensor of the caller's in a global, and following those would walk the whole process.
_LIBRARIES = frozenset({"torch", "triton", "numpy", "jit_kernel", "pytest", "_pytest", *sys.stdlib_module_names})


class Reached(NamedTuple):
    tensors: list[Tensor]
    generators: list[torch.Generator]


def _is_from_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _named_values(scope: dict[str, Any], names: set[str], seen: set[int]) -> Iterator[Any]:
    """A function can reach a module's attribute only by naming it too."""
    for value in (scope[name] for name in names if name in scope):
        if not isinstance(value, ModuleType):
            yield value
        elif not _is_from_library(value.__name__) and id(value) not in seen:
            seen.add(id(value))
            yield from _named_values(vars(value), names, seen)


def _held_by_function(function: FunctionType) -> Iterator[Any]:
    yield function.__defaults__, function.__kwdefaults__, vars(function)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            yield cell.cell_contents
    if not _is_from_library(function.__globals__.get("__name__")):
        names = {name for code in code_objects(function.__code__) for name in code.co_names}
        yield from _named_values(function.__globals__, names, set())


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        return _held_by_function(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, (staticmethod, classmethod, property)):
        return [getattr(value, "__func__", None), getattr(value, "fget", None)]
    if isinstance(value, type):
        return () if _is_from_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    if isinstance(value, dict) and "__builtins__" in value:  # all of a module's globals
        return ()
    if hasattr(type(value), "__dlpack__"):
        with contextlib.suppress(Exception):  # an array of NumPy's or CuPy's, unless torch cannot view it
            return [torch.from_dlpack(value)]
    return [*items_and_attributes_of(value), type(value)]


def reached_by(calls: object) -> Reached:
    generators = []

    def children(value: Any) -> Iterable[Any]:
        if isinstance(value, torch.Generator):
            generators.append(value)
        try:
            return list(_held_by(value))
        except Exception:  # a proxy that cannot be looked into, or a dict that another thread is changing
            return ()

    return Reached(tensors_in(calls, children), generators)
