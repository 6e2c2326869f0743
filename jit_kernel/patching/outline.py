"""Which lines of a method a module gets to, and which of its submodules those lines call."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

_LOOKUPS = {"hasattr": hasattr, "getattr": getattr}


class Call(NamedTuple):
    name: str  # of the submodule
    node: ast.Call
    is_float32: bool  # whether its argument is cast to that


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _holds(test: ast.expr, known: dict[str, Any]) -> bool | None:
    """None if it depends on more than attributes of the objects in `known`."""
    if isinstance(test, ast.BoolOp):
        decisive, parts = isinstance(test.op, ast.Or), [_holds(each, known) for each in test.values]
        return decisive if decisive in parts else None if None in parts else not decisive
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return None if (inner := _holds(test.operand, known)) is None else not inner
    if any(isinstance(each, ast.Call) and ast.unparse(each.func) not in _LOOKUPS for each in ast.walk(test)):
        return None
    try:
        return bool(eval(compile(ast.Expression(test), "", "eval"), {"__builtins__": _LOOKUPS}, dict(known)))
    except Exception:
        return None


class Outline:
    """Of a method as it is written. A condition that depends on the call's arguments counts as met."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.definition, self._names = definition, [each.arg for each in definition.args.args]
        self._branches = []
        for node in (each for each in ast.walk(definition) if isinstance(each, (ast.If, ast.IfExp))):
            for taken_if, part in ((True, node.body), (False, node.orelse)):
                if nodes := part if isinstance(part, list) else [part]:
                    end = nodes[-1].end_lineno, nodes[-1].end_col_offset
                    self._branches.append((_start(nodes[0]), end, node.test, taken_if))

    def reaches(self, node: ast.AST, *first_arguments: Any) -> bool:
        known = dict(zip(self._names, first_arguments, strict=False))
        around = ((test, taken_if) for start, end, test, taken_if in self._branches if start <= _start(node) < end)
        return all(_holds(test, known) in (None, taken_if) for test, taken_if in around)

    def calls(self, definition: ast.FunctionDef) -> Iterator[Call]:
        """In this method, or in a rewritten form of it."""
        for node in ast.walk(definition):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                owner, first = ast.unparse(node.func.value), "".join(map(ast.unparse, node.args[:1]))
                if owner in self._names[:2]:
                    yield Call(node.func.attr, node, first.endswith((".float()", "torch.float32)")))
