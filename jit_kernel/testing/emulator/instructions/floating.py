"""Floating-point arithmetic, and comparisons of every type. Approximate instructions are as exact as others here."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import floats
from ..decoder import HALVES, INTEGERS, InstructionDecoder, bits_of, dtype_of, handles
from ..faults import Unsupported
from ..floats import Array
from ..machine import Step, Threads
from . import integer
from .bits import LOGIC

FLOATS = ("f32", "f64", *HALVES)

_FOR_INTEGERS = {
    "add": integer.add, "sub": integer.add, "mul": integer.multiply, "mad": integer.multiply, "div": integer.divide,
    "abs": integer.negate, "neg": integer.negate, "min": integer.extreme, "max": integer.extreme,
}  # fmt: skip
# Each is right to nearest for floats and doubles.
_NEAREST: dict[str, Callable[..., Array]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt, "rcp": np.reciprocal,
}  # fmt: skip
_APPROXIMATE: dict[str, Callable[[Array], Array]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x), "sin": np.sin, "cos": np.cos, "lg2": np.log2, "ex2": np.exp2, "tanh": np.tanh,
}  # fmt: skip
# By how much a result is above the exact one, or something with that sign.
_EXCESS: dict[str, Callable[..., Any]] = {
    "add": lambda r, a, b: r - a - b,
    "sub": lambda r, a, b: r - a + b,
    "mul": lambda r, a, b: r - a * b,
    "fma": lambda r, a, b, c: r - a * b - c,
    "div": lambda r, a, b: r - a / b,
    "rcp": lambda r, a: r - 1 / a,
    "sqrt": lambda r, a: r * r - a,
}
_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": operator.eq, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
    "lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge,
    "ne": lambda a, b: (a < b) | (a > b), "neu": operator.ne, "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b), "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b), "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b), "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}  # fmt: skip
_NAN32 = np.array([0x7FFFFFFF], np.uint32).view(np.float32)


def halves(x: Array) -> tuple[Array, Array]:
    return x.astype(np.uint16), (x >> 16).astype(np.uint16)


def _on_each_half(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    def both(*words: Array) -> Array:
        low, high = (function(*parts) for parts in zip(*map(halves, words), strict=True))
        return high.astype(np.uint32) << 16 | low

    return both if name.endswith("x2") else function


def limited(x: Array, how: str) -> Array:
    """By .sat, which also makes a NaN zero, or by .relu."""
    if how == "sat":
        return np.where(x > 0, np.minimum(x, 1), 0)
    return np.where(x <= 0, 0, x) if how else x


def in_doubles(
    function: Callable[..., Array], name: str, mode: str, flushes: bool, limit: str = ""
) -> Callable[..., Array]:
    """From the bits of this type to its bits, through a function of doubles."""
    element = name.removesuffix("x2")

    def on_bits(*operands: Array) -> Array:
        values = [floats.decode(each, element) for each in operands]
        result = function(*(floats.flushed(each, element) for each in values) if flushes else values)
        if flushes:
            result = floats.flushed_result(result, element, mode)
        return floats.encode(limited(result, limit), element, mode)

    return _on_each_half(on_bits, name)


def _as_a_gpu_gives(x: Array) -> Array:
    is_nan = x != x
    return np.where(is_nan, _NAN32, x) if is_nan.any() else x


def _narrow(base: str, mode: str) -> Callable[..., Array]:
    """Rounded to odd, or so near exact that no rounding can tell."""
    if base in ("add", "sub"):
        return lambda a, b: floats.odd_sum(a, b if base == "add" else -b, mode)
    return (lambda a, b, c: floats.odd_sum(a * b, c, mode)) if base == "fma" else _NEAREST[base]


def _double(base: str, mode: str) -> Callable[..., Array]:
    nearest = floats.fma64 if base == "fma" else _NEAREST[base]

    def directed(*operands: Array) -> Array:
        result = nearest(*operands)
        if mode == "rm" and base in ("add", "sub", "fma"):  # which gives a zero its sign
            mirrored = (each if base == "fma" and at == 1 else -each for at, each in enumerate(operands))
            result = np.where(result == 0, -nearest(*mirrored), result)
        return floats.directed64(result, mode, _EXCESS[base], *operands)

    return nearest if mode == "rn" else directed


def _upper_word(x: Array) -> Array:
    return (x.view(np.uint64) >> 32 << 32).view(np.float64)


@handles("add", "sub", "mul", "mad", "fma", "div", "rcp", "sqrt", *_APPROXIMATE)
def arithmetic(d: InstructionDecoder) -> Step:
    if d.type() not in FLOATS and d.base in _FOR_INTEGERS:
        return _FOR_INTEGERS[d.base](d)
    name, base, count = d.type(*FLOATS), d.base.replace("mad", "fma"), len(d.operands)
    mode, flushes, limit = d.choice("rn", "rz", "rm", "rp") or "rn", d.flag("ftz"), d.choice("sat", "relu")
    approximation = d.choice("approx", "full")
    if name == "f32" and mode == "rn" and not (flushes or limit or approximation):
        quick = floats.fma32 if base == "fma" else _NEAREST[base]
        return d.map(lambda *values: _as_a_gpu_gives(quick(*values)), *[name] * count)
    exact = _APPROXIMATE.get(base) or (_double if name == "f64" else _narrow)(base, mode)

    def function(*values: Array) -> Array:
        if name == "f64" and flushes:  # these look at the upper words only
            return _upper_word(exact(_upper_word(values[0])))
        if base == "div" and approximation == "approx":  # which multiplies by a reciprocal that may be flushed
            return np.where(np.abs(values[1]) > 2.0**126, values[0] * (0 / values[1]), exact(*values))
        return exact(*values)

    return d.map(in_doubles(function, name, mode, flushes, limit), *[bits_of(name)] * count)


@handles("abs", "neg")
def sign(d: InstructionDecoder) -> Step:
    if d.type() not in FLOATS:
        return _FOR_INTEGERS[d.base](d)
    function = in_doubles(np.abs if d.base == "abs" else np.negative, name := d.type(), "rn", d.flag("ftz"))
    return d.map(function, bits_of(name), bits_of(name))


@handles("copysign")
def copy_sign(d: InstructionDecoder) -> Step:
    name = d.type("f32", "f64")
    return d.map(lambda sign, value: np.copysign(value, sign), name, name, name)


@handles("min", "max")
def extreme(d: InstructionDecoder) -> Step:
    if d.type() not in FLOATS:
        return _FOR_INTEGERS[d.base](d)
    name, is_min, spreads_nan = d.type(), d.base == "min", d.flag("NaN")
    by_magnitude = d.flag("xorsign") and d.flag("abs")
    choose = (np.minimum if is_min else np.maximum) if spreads_nan else (np.fmin if is_min else np.fmax)

    def function(a: Array, b: Array) -> Array:
        if by_magnitude:
            return np.where(np.signbit(a) ^ np.signbit(b), -1, 1) * choose(np.abs(a), np.abs(b))
        return np.where(a == b, np.where(np.signbit(a) == is_min, a, b), choose(_quiet(a), _quiet(b)))

    return d.map(in_doubles(function, name, "rn", d.flag("ftz")), *[bits_of(name)] * 3)


def _quiet(x: Array) -> Array:
    """NumPy's fmin and fmax may give NaN for a signalling one."""
    return x * 1.0


@handles("testp")
def classify(d: InstructionDecoder) -> Step:
    tiny = np.finfo(dtype_of(name := d.type("f32", "f64"))).tiny
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= tiny) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < tiny) & (x != 0),
    }
    if not (test := d.choice(*tests)):
        raise Unsupported
    return d.map(tests[test], "pred", name)


@handles("setp", "set")
def compare(d: InstructionDecoder) -> Step:
    name, test, logic, flushes = d.types[-1], d.choice(*_COMPARISONS), d.choice(*LOGIC), d.flag("ftz")
    if not test or name not in (*INTEGERS, *FLOATS):
        raise Unsupported
    element, is_pair = name.removesuffix("x2"), name.endswith("x2")
    is_native = name in INTEGERS or not (flushes or name in HALVES)
    holds = operator.ne if test == "ne" and name in INTEGERS else _COMPARISONS[test]
    if d.base == "setp" and is_native and not logic and len(d.items(0)) == 1:
        return d.map(holds, "pred", name, name)
    first, second = (d.read(at, name if is_native else bits_of(name)) for at in (1, 2))
    other = d.read(3, "pred") if logic else None

    def value(x: Array) -> Array:
        x = x if is_native else floats.decode(x, element)
        return floats.flushed(x, element) if flushes and name not in INTEGERS else x

    def results(threads: Threads) -> list[Array]:
        """Of both halves of a pair, or else the result and its opposite."""
        a, b = first(threads), second(threads)
        found = [
            holds(value(x), value(y)) for x, y in (zip(halves(a), halves(b), strict=True) if is_pair else [(a, b)])
        ]
        found = found if is_pair else [found[0], ~found[0]]
        return [LOGIC[logic](each, other(threads)) for each in found] if other else found

    if d.base == "setp":
        writers = [d.write(each, "pred") for each in d.items(0)]

        def set_predicates(threads: Threads) -> None:
            for write, result in zip(writers, results(threads), strict=False):
                write(threads, result)

        return set_predicates
    kind = d.types[0].removesuffix("x2")
    true = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(kind, 0xFFFF if is_pair else 0xFFFFFFFF)
    write, dtype = d.write(0, bits_of(d.types[0])), dtype_of(bits_of(d.types[0]))

    def set_number(threads: Threads) -> None:
        low, high = results(threads)
        write(threads, (low * true + high * (true << 16) * is_pair).astype(dtype))

    return set_number
