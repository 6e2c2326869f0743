"""PTX's operands, and the names that they can use."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

NAME = r"[A-Za-z_$%][\w$]*"

_FLOAT = re.compile(r"(-?)0(?:[fF]([\da-fA-F]{8})|[dD]([\da-fA-F]{16}))")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Invert: operator.invert, ast.LShift: lambda a, b: a << min(b, 64), ast.RShift: operator.rshift,
}  # fmt: skip


class Register(NamedTuple):
    slot: int
    bits: int  # 1 for a predicate


class Constant(NamedTuple):
    value: int | float
    float_bits: int = 0  # 32 or 64 if `value` is the bits of a floating-point number


class Variable(NamedTuple):
    name: str
    space: str
    size: int  # 0 for dynamic shared memory
    alignment: int
    element_size: int = 1
    initialiser: str = ""
    number: int = 0  # tells apart a function's own variables of one name


class Symbol(NamedTuple):
    """A label, a function, a special register, or a variable of the module."""

    name: str


class Address(NamedTuple):
    base: "Operand"
    offset: int


class Vector(NamedTuple):
    items: tuple["Operand", ...]  # in braces or parentheses, or on both sides of a bar


class Negated(NamedTuple):
    predicate: "Operand"


class UnreadableOperand(NamedTuple):
    text: str


Operand = Register | Constant | Variable | Symbol | Address | Vector | Negated | UnreadableOperand
SINK = Symbol("_")


def _value(node: ast.expr) -> int | float:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return node.value  # type: ignore[return-value]
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_value(node.operand))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError


def constant(text: str) -> Constant | None:
    """A literal, or an expression of literals."""
    if text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 30:
        return Constant(int(text))
    if found := _FLOAT.fullmatch(text):
        bits = 32 if found[2] else 64
        return Constant(int(found[2] or found[3], 16) ^ bool(found[1]) << bits - 1, bits)
    text = re.sub(r"(?<![\w.])0([0-7]+)\b", r"0o\1", re.sub(r"(?<=[\da-fA-F])U\b", "", text.replace("WARP_SZ", "32")))
    try:
        return Constant(_value(ast.parse(text.strip(), mode="eval").body)) if len(text) < 200 else None
    except (SyntaxError, ValueError, KeyError, TypeError):
        return None


def split(text: str) -> list[str]:
    """At the commas outside brackets."""
    parts, start, depth = [], 0, 0
    for mark in re.finditer(r"[,(){}\[\]]", text):
        depth += (mark[0] in "({[") - (mark[0] in ")}]")
        if mark[0] == "," and not depth:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def parse(text: str, lookup: Callable[[str], Operand]) -> Operand:
    if text != "WARP_SZ" and re.fullmatch(rf"{NAME}(\.[xyz])?", text):
        return lookup(text)
    if number := constant(text):
        return number
    if re.fullmatch(r"\{[^{}()]*\}|\([^{}()]*\)", text):
        return Vector(tuple(parse(item, lookup) for item in split(text[1:-1])))
    if re.fullmatch(rf"{NAME}\s*\|\s*{NAME}", text):
        return Vector(tuple(lookup(item.strip()) for item in text.split("|")))
    if found := re.fullmatch(rf"!\s*({NAME})", text):
        return Negated(lookup(found[1]))
    inside = text[1:-1].strip() if text[:1] == "[" and text[-1] == "]" else text
    found = re.fullmatch(rf"({NAME})\s*((?:[+-].*)?)", inside, re.DOTALL)
    offset = constant(found[2] or "0") if found else constant(inside)
    if offset and isinstance(offset.value, int):
        return Address(lookup(found[1]) if found else Constant(0), offset.value)
    return UnreadableOperand(text)
