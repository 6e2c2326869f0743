"""Finds the tensors inside other objects, and the code inside other code."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

Children = Callable[[Any], Iterable[Any]]

_LEAVES = frozenset({type(None), bool, int, float, str, bytes})


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Gives it, and the code of all functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def items_of(value: Any) -> Iterable[Any]:
    """Gives what a container holds."""
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return value
    return value.values() if isinstance(value, Mapping) else ()


def items_and_attributes_of(value: Any) -> Iterable[Any]:
    """Gives what a container holds, and the attributes of an instance of any class."""
    if isinstance(value, (type, ModuleType, FunctionType)):
        return ()
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    attributes = [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
    return [*items_of(value), *attributes]


def tensors_in(root: object, children: Children = items_of) -> list[Tensor]:
    """Lists each tensor once, in order. `children` gives the objects to look at next, for anything but a tensor."""
    found: list[Tensor] = []
    seen: dict[int, object] = {}
    waiting: list[Any] = [root]
    while waiting:
        value = waiting.pop()
        if type(value) in _LEAVES or id(value) in seen:
            continue
        seen[id(value)] = value  # which keeps its id from being used again
        if issubclass(type(value), Tensor):
            found.append(value)
        else:
            waiting += reversed(list(children(value)))
    return found
