"""Shows from a function's bytecode that it has no side effects, and lists all that it reads besides its arguments."""

import builtins
import dis
import functools
import logging
import math
import sys
from collections.abc import Mapping
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...torch_bridge.walk import code_objects
from .trial import VOCABULARY

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.Size)
_PURE_BUILTINS = (bool, float, getattr, hasattr, int, isinstance, len, list, range, super, tuple, type, zip, Tensor)
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
_LIBRARIES = ("torch", "transformers", "diffusers")


class Impure(Exception):
    """It may have a side effect, or read something that can change unseen."""


def _library_of(function: FunctionType) -> str | None:
    """By where its code lies, since `functools.wraps` copies `__module__`."""
    name = function.__globals__.get("__name__", "")
    is_there = getattr(sys.modules.get(name), "__file__", None) == function.__code__.co_filename
    return library if is_there and (library := name.partition(".")[0]) in _LIBRARIES else None


class Reads:
    """What some functions read. Whatever was found out about them holds for as long as `are_unchanged()`."""

    def __init__(self, owner: type = object) -> None:
        """`owner` is the class whose methods they are."""
        self.names: list[str] = []  # of attributes, which may be the instance's
        self.floats: list[float] = []
        self._classes = [kind for kind in owner.__mro__ if kind not in (nn.Module, object)]
        self._seen: set[object] = set()
        self._activations: dict[str, Any] = {}  # transformers' classes by name, once the code has looked there
        self._holders: list[object] = []
        self._attributes: list[str] = []
        self._scopes: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._values: tuple[list[Any], list[Any]] = [], []

    def are_unchanged(self) -> bool:
        try:
            return all(map(is_, map(getattr, self._holders, self._attributes), self._values[0])) and all(
                map(is_, map(dict.get, self._scopes, self._keys), self._values[1])  # type: ignore[arg-type]
            )
        except (AttributeError, ValueError):  # it was deleted
            return False

    def _attribute(self, holder: object, name: str) -> Any:
        value = getattr(holder, name)
        if getattr(holder, name) is not value:  # made anew each time, as a class method is
            raise Impure(name)
        if (id(holder), name) not in self._seen:
            self._seen.add((id(holder), name))
            self._holders.append(holder)
            self._attributes.append(name)
            self._values[0].append(value)
        return value

    def _global(self, scope: dict[str, Any], name: str) -> Any:
        if (id(scope), name) not in self._seen:
            self._seen.add((id(scope), name))
            self._scopes.append(scope)
            self._keys.append(name)
            self._values[1].append(scope.get(name))
        return scope.get(name) if name in scope else getattr(builtins, name)

    def add(self, value: Any, *, by_library: bool = False) -> None:
        """Raises `Impure` unless it is a constant, or a function that is pure and reads only such values."""
        if isinstance(value, tuple):
            for item in value:
                self.add(item, by_library=by_library)
        elif isinstance(value, functools.partial):
            self.add((value.func, *value.args, *value.keywords.values()), by_library=by_library)
        elif isinstance(value, FunctionType) and _library_of(value) != "torch":
            self.add_function(value)
        elif isinstance(value, (FunctionType, BuiltinFunctionType)) and value not in _PURE_BUILTINS:
            home = (value.__module__ or "torch").partition(".")[0]
            is_torchs = home == "torch" and isinstance(getattr(value, "__self__", None), (type(None), ModuleType, type))
            if not (home == math.__name__ or (is_torchs and (by_library or value.__name__ in VOCABULARY))):
                raise Impure(value.__name__)
        elif by_library and value is getattr(sys.modules.get("transformers.activations"), "ACT2FN", Impure):
            self._activations = sys.modules["transformers.activations"].ACT2FN
        elif type(value) is str and value in self._activations:
            entry = self._global(self._activations, value)
            self.add(self._attribute(entry[0] if isinstance(entry, tuple) else entry, "forward"))
        elif type(value) is float:
            self.floats.append(value)
        elif not (isinstance(value, _CONSTANTS) or any(value is each for each in (*_PURE_BUILTINS, *self._classes))):
            is_exception = isinstance(value, type) and issubclass(value, Exception)
            if not (is_exception or (by_library and (isinstance(value, logging.Logger) or value is torch.autocast))):
                raise Impure(type(value).__name__)

    def add_function(self, function: FunctionType, *, is_fresh: bool = False) -> None:
        """One that `is_fresh` is made anew for each call, so only what it reads is watched."""
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        for name in ("__code__", "__defaults__") if not is_fresh else ():
            self._attribute(function, name)
        self.add((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in code_objects(function.__code__):
            self.floats += [each for each in code.co_consts if type(each) is float]
            for name in code.co_consts:  # which `getattr` may be given
                if isinstance(name, str) and name.isidentifier():
                    self._add_name(name)
            self._add_code(code, function, cells)

    def _add_code(self, code: CodeType, function: FunctionType, cells: dict[str, Any]) -> None:
        by_library = _library_of(function) is not None
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        while steps:
            step = steps.pop(0)
            is_free = "DEREF" in step.opname and step.argval in cells
            if step.opname in _WRITES or (is_free and step.opname != "LOAD_DEREF"):
                raise Impure(f"it sets {step.argval}")
            if step.opname == "IMPORT_NAME" and not by_library:
                raise Impure(f"it imports {step.argval}")
            if step.opname == "LOAD_GLOBAL" or is_free:
                value = (
                    self._attribute(cells[step.argval], "cell_contents")
                    if is_free
                    else self._global(function.__globals__, step.argval)
                )
                while steps[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and not isinstance(value, _CONSTANTS):
                    if not isinstance(value, (ModuleType, type, FunctionType)):
                        break
                    value = self._attribute(value, steps.pop(0).argval)
                self.add(value, by_library=by_library)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                self._add_name(step.argval)

    def _add_name(self, name: str) -> None:
        if name in self.names:
            return
        self.names.append(name)
        is_modules_own = hasattr(nn.Module, name) and not hasattr(Tensor, name) and name != "forward"
        if name.startswith("__") or is_modules_own:
            raise Impure(name)
        for kind in self._classes:
            if name in vars(kind):
                member = self._attribute(kind, name)
                member = member.fget if isinstance(member, property) else member
                self.add_function(member) if isinstance(member, FunctionType) else self.add(member)
