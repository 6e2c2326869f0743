"""Makes a copy of a method in which rules have replaced some lines. All other lines stay its own."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from ..torch_bridge.walk import code_objects
from .rules import HELPER_PREFIX, Match, Rule, apply


class Rewritten(NamedTuple):
    function: Callable[..., Any]
    matches: list[Match]
    definition: ast.FunctionDef


class Unreadable(Exception):
    """A method whose source or decorators we cannot follow."""


def definition_of(function: Any) -> ast.FunctionDef:
    if not isinstance(function, FunctionType):
        raise Unreadable("it is no ordinary method")
    code = function.__code__
    try:
        lines, first = inspect.getsourcelines(code)
        # A method is parsed as a class body, since dedenting would fail on a docstring that starts a line.
        is_method = lines[0][0].isspace()
        definition: Any = ast.parse("\n" * (first - 2) + ("class _:\n" if is_method else "\n") + "".join(lines)).body[0]
        definition = definition.body[0] if is_method else definition
    except (OSError, SyntaxError):
        raise Unreadable("its source cannot be read") from None
    if not isinstance(definition, ast.FunctionDef):
        raise Unreadable("it is no ordinary method")
    return definition


@functools.lru_cache(4)
def _compiled_file(name: str, text: str) -> list[CodeType]:
    return list(code_objects(compile(text, name, "exec", dont_inherit=True)))


def _compiled(definition: ast.FunctionDef, like: FunctionType, helpers: Mapping[str, Any]) -> FunctionType:
    """With the globals of `like`, so that it sees what is changed there later."""
    old = like.__code__
    if old not in _compiled_file(old.co_filename, "".join(linecache.getlines(old.co_filename))):
        raise Unreadable("its source file is not the code that runs")
    cells = dict(zip(old.co_freevars, like.__closure__ or (), strict=True))
    cells |= {HELPER_PREFIX + name: CellType(helper) for name, helper in helpers.items()}
    owner = f"_.{like.__qualname__}".split(".")[-2].strip("<>")  # private names are mangled with it
    outer: Any = ast.parse(f"def outer({', '.join(cells)}):\n class {owner}: pass")
    outer.body[0].body[0].body = [definition]
    if owner in old.co_names:
        outer.body[0].body.insert(0, ast.copy_location(ast.Global([owner]), outer.body[0]))
    found = code_objects(compile(outer, old.co_filename, "exec", dont_inherit=True))
    code = next(each for each in found if each.co_name == old.co_name)
    return _function(like, code, [cells[name] for name in code.co_freevars])


def _function(like: FunctionType, code: CodeType, cells: Sequence[CellType]) -> FunctionType:
    function = FunctionType(code, like.__globals__, like.__name__, like.__defaults__, tuple(cells))
    function.__kwdefaults__ = like.__kwdefaults__
    return function


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value  # an empty cell has no contents


def rewrite(function: Any, rules: Sequence[Rule], helpers: Mapping[str, Any]) -> Rewritten | None:
    """None if no rule matches. Rules apply in their order, and may use the names in `helpers`."""
    if isinstance(function, FunctionType) and (inner := getattr(function, "__wrapped__", None)):
        # A decorator's function is copied too, with the new function in its closure.
        if not (found := rewrite(inner, rules, helpers)):
            return None
        closure = function.__closure__ or ()
        cells = [CellType(found.function) if _holds(cell, inner) else cell for cell in closure]
        if all(new is old for new, old in zip(cells, closure, strict=True)):
            raise Unreadable("it has a decorator that we cannot follow")
        return found._replace(function=_function(function, function.__code__, cells))
    matches = apply(rules, helpers, definition := definition_of(function))
    return Rewritten(_compiled(definition, function, helpers), matches, definition) if matches else None
