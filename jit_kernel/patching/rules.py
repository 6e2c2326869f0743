"""Rules that replace some lines of a function's syntax tree.

A rule is two pieces of Python. In them a capital letter, perhaps with a digit, stands for a variable, and a word in
capitals for an expression. `ROLES` says what some words must look like. All else must match as written.
A variable that both pieces assign must end with the same value. One that only the old piece assigns must not be
needed later, which is checked. One that only the new piece names is a new variable.
"""

import ast
import copy
import functools
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

ROLES = {
    "NORM": r"\w+\.\w*(norm|ln_)\w*",
    "ACT": r"\w+\.(\w*act\w*|gate_fn)",
    "ROPE": r"\w*(rotary|rope)\w*",  # and a global, since a method or a closure has state that a trial cannot see
    "LINEAR": r"\w+\.\w*(proj|dense)\w*",
    "GATE": r".*gate.*",
    "DEF": r"def .*",  # a whole statement
}
_VARIABLE, _WORD = re.compile(r"[A-Z]\d?"), re.compile(r"([A-Z]{2,})\d?")
HELPER_PREFIX = "_jit_kernel_"


class Rule(NamedTuple):
    fusion: Any
    old: str
    new: str


class Match(NamedTuple):
    fusion: Any
    words: dict[str, str]  # the source text that each placeholder stands for
    node: Any  # the first that was replaced


def _names(nodes: Sequence[ast.AST], context: type) -> list[ast.Name]:
    return [
        each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is context
    ]


def _locals(function: ast.FunctionDef) -> set[str]:
    nodes = list(ast.walk(function))
    arguments = {each.arg for each in nodes if isinstance(each, ast.arg)}
    functions = {each.name for each in nodes if isinstance(each, ast.FunctionDef)}
    return arguments | functions | {each.id for each in _names([function], ast.Store)}


def _read_after(nodes: list[Any], function: ast.FunctionDef) -> set[str]:
    """The variables that the function may need after these nodes have run."""
    inside = {each for node in nodes for each in ast.walk(node)}
    others = [each for statement in function.body for each in ast.walk(statement) if each not in inside]
    jumps_back = any(isinstance(each, (ast.For, ast.While, ast.FunctionDef, ast.Lambda)) for each in others)
    uses = [each for each in others if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store)]
    uses += _names([each.target for each in others if isinstance(each, ast.AugAssign)], ast.Store)
    return {each.id for each in uses if jumps_back or each.lineno >= nodes[-1].end_lineno}


class _Matcher:
    def __init__(self) -> None:
        self.bound: dict[str, Any] = {}
        self._assigned: set[str] = set()  # so far, by the statements that matched

    def match(self, pattern: Any, node: Any) -> bool:
        if isinstance(pattern, list):
            return isinstance(node, list) and len(pattern) == len(node) and all(map(self.match, pattern, node))
        if not isinstance(pattern, ast.AST):
            return type(pattern) is type(node) and pattern == node
        if name := _placeholder(pattern):
            return self._bind(name, node)
        same = type(pattern) is type(node) and all(
            self.match(getattr(pattern, field), getattr(node, field)) for field in pattern._fields
        )
        if same and isinstance(node, ast.stmt):
            self._assigned |= {each.id for each in _names([node], ast.Store)}
        return same

    def _bind(self, name: str, node: Any) -> bool:
        if not isinstance(node, ast.AST) or isinstance(node, ast.Starred):
            return False
        text = ast.unparse(node)
        if name in self.bound:
            return ast.unparse(self.bound[name]) == text
        if word := _WORD.fullmatch(name):
            # The new code may evaluate it elsewhere, so it must not depend on the old code's steps.
            independent = word[1] == "DEF" or not self._assigned & {each.id for each in _names([node], ast.Load)}
            fits = independent and bool(re.fullmatch(ROLES.get(word[1], ".*"), text, re.DOTALL))
        else:
            taken = (other for key, other in self.bound.items() if _VARIABLE.fullmatch(key))
            fits = isinstance(node, ast.Name) and all(other.id != node.id for other in taken)
        self.bound[name] = node
        return fits


def _placeholder(node: ast.AST) -> str | None:
    inner = node.value if isinstance(node, ast.Expr) else node
    is_one = isinstance(inner, ast.Name) and (_VARIABLE.fullmatch(inner.id) or _WORD.fullmatch(inner.id))
    return inner.id if is_one and isinstance(inner, ast.Name) else None


class _Filler(ast.NodeTransformer):
    def __init__(self, bound: dict[str, Any], helpers: Mapping[str, Any], place: ast.AST) -> None:
        self._bound, self._helpers, self._place = bound, helpers, place

    def visit(self, node: ast.AST) -> Any:
        if name := _placeholder(node):
            if not _VARIABLE.fullmatch(name):
                return self._bound[name]
            node.id = self._bound[name].id if name in self._bound else HELPER_PREFIX + name  # type: ignore[attr-defined]
        elif isinstance(node, ast.Name) and node.id in self._helpers:
            node.id = HELPER_PREFIX + node.id
        return ast.copy_location(self.generic_visit(node), self._place)  # so tracebacks show the line it stands for


@functools.cache
def _parsed(code: str) -> list[ast.stmt]:
    return ast.parse(textwrap.dedent(code)).body


class _Rewriter(ast.NodeTransformer):
    """Applies one rule throughout a function."""

    def __init__(self, rule: Rule, helpers: Mapping[str, Any], function: ast.FunctionDef) -> None:
        self._rule, self._helpers, self._function = rule, helpers, function
        self._old, self._new = _parsed(rule.old), _parsed(rule.new)
        self.matches: list[Match] = []

    def _replacement(self, pattern: list[Any], nodes: list[Any], new: list[Any]) -> list[Any] | None:
        if not (matcher := _Matcher()).match(pattern, nodes):
            return None
        filled = [_Filler(matcher.bound, self._helpers, nodes[0]).visit(each) for each in copy.deepcopy(new)]
        dropped = {each.id for each in _names(nodes, ast.Store)} - {each.id for each in _names(filled, ast.Store)}
        if dropped & _read_after(nodes, self._function):
            return None
        words = {name: ast.unparse(node) for name, node in matcher.bound.items()}
        if words.get("ROPE") in _locals(self._function):
            return None
        self.matches.append(Match(self._rule.fusion, words, nodes[0]))
        return filled

    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        old, new = self._old, self._new
        if isinstance(old[0], ast.Expr) and isinstance(new[0], ast.Expr):
            return (self._replacement([old[0].value], [node], [new[0].value]) or [node])[0]
        for field in ("body", "orelse") if isinstance(node, ast.stmt) else ():
            block, start = getattr(node, field, []), 0
            while start < len(block):
                if filled := self._replacement(old, block[start : start + len(old)], new):
                    block[start : start + len(old)] = filled
                start += len(filled or [None])
        return node


def apply(rules: Sequence[Rule], helpers: Mapping[str, Any], function: ast.FunctionDef) -> list[Match]:
    """Change `function` by each rule in turn. The new lines name a helper with `HELPER_PREFIX` before it."""
    matches = []
    for rule in rules:
        (rewriter := _Rewriter(rule, helpers, function)).visit(function)
        matches += rewriter.matches
    return matches
