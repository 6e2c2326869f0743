"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from ..decoder import INTEGERS, InstructionDecoder, dtype_of, handles
from ..faults import Unsupported
from ..floats import Array
from ..machine import Step, Threads
from ..operands import Register

_CARRY = Register(-1, 1)
_PAIRS = ("s16x2", "u16x2")


def _saturated(x: Array) -> Array:
    return np.clip(x, -(2**31), 2**31 - 1).astype(np.int32)


def _by_halves(function: Callable[[Array, Array], Array], name: str) -> Callable[[Array, Array], Array]:
    def both(a: Array, b: Array) -> Array:
        halves = (np.ascontiguousarray(each).view(dtype_of(name[:3])) for each in np.broadcast_arrays(a, b))
        return function(*halves).view(np.uint32)

    return both


def _high(a: Array, b: Array) -> Array:
    """The upper half of a product."""
    if (bits := 8 * a.itemsize) < 64:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> bits).astype(a.dtype)
    x, y, low = a.view(np.uint64), b.view(np.uint64), 0xFFFFFFFF
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (first >> 32) + ((x & low) * (y >> 32) + (first & low) >> 32)
    return high.view(a.dtype) - (b * (a < 0) + a * (b < 0))


def _with_carry(d: InstructionDecoder, name: str, first: Callable[[Threads], Array], subtracts: bool = False) -> Step:
    """Adds the last operand to `first`, or subtracts it."""
    takes, gives, unsigned = d.base.endswith("c"), d.flag("cc"), f"u{name[1:]}"
    last, write = d.read(len(d.operands) - 1, unsigned), d.write(0, unsigned)
    read_carry, write_carry = d.read(_CARRY, "pred"), d.write(_CARRY, "pred")

    def step(threads: Threads) -> None:
        a, b = first(threads).view(dtype_of(unsigned)), last(threads)
        # The flag is an adder's carry, so after a subtraction it is set where nothing was borrowed.
        carry = read_carry(threads) != subtracts if takes else False
        result = a - b - carry if subtracts else a + b + carry
        carries = (a < b) | (a == b) & carry if subtracts else (result < a) | (result == a) & carry
        write(threads, result)
        if gives:
            write_carry(threads, carries != subtracts)

    return step


def add(d: InstructionDecoder) -> Step:
    name, function = d.type(*INTEGERS, *_PAIRS), np.add if d.base.startswith("add") else np.subtract
    if d.base.endswith("c") or ".cc" in d.instruction.opcode:
        return _with_carry(d, name, d.read(1, name), function is np.subtract)
    if name == "s32" and d.flag("sat"):
        return d.map(lambda a, b: _saturated(function(a, b, dtype=np.int64)), name, name, name)
    return d.map(_by_halves(function, name) if name in _PAIRS else function, name, name, name)


handles("addc", "subc")(add)


def _low_24_bits(x: Array) -> Array:
    return (x << 8 >> 8).astype(np.int64)


@handles("madc", "mul24", "mad24")
def multiply(d: InstructionDecoder) -> Step:
    name, part = d.type(*INTEGERS), d.choice("lo", "hi", "wide")
    result = f"{name[0]}{2 * int(name[1:])}" if part == "wide" else name
    dtype = dtype_of(result)

    def product(a: Array, b: Array) -> Array:
        if d.base.endswith("24"):
            return (_low_24_bits(a) * _low_24_bits(b) >> 16 * (part == "hi")).astype(dtype)
        return _high(a, b) if part == "hi" else np.multiply(a, b, dtype=dtype)

    if d.base.startswith("mul"):
        return d.map(product, result, name, name)
    if d.base == "madc" or ".cc" in d.instruction.opcode:
        a, b = d.read(1, name), d.read(2, name)
        return _with_carry(d, name, lambda threads: product(a(threads), b(threads)))
    if result == "s32" and d.flag("sat"):
        return d.map(lambda a, b, c: _saturated(product(a, b).astype(np.int64) + c), result, name, name, result)
    return d.map(lambda a, b, c: product(a, b) + c, result, name, name, result)


@handles("rem")
def divide(d: InstructionDecoder) -> Step:
    """PTX leaves the result of a division by zero open. It is all ones here."""
    name = d.type(*INTEGERS)

    def function(a: Array, b: Array) -> Array:
        result = np.fmod(a, b) if d.base == "rem" else (a - np.fmod(a, b) if name[0] == "s" else a) // b
        return result if b.all() else np.where(b == 0, np.full(1, -1).astype(a.dtype), result)

    return d.map(function, name, name, name)


def negate(d: InstructionDecoder) -> Step:
    name = d.type(*INTEGERS)
    return d.map(np.abs if d.base == "abs" else np.negative, name, name)


def extreme(d: InstructionDecoder) -> Step:
    name, choose, is_relu = d.type(*INTEGERS, *_PAIRS), np.minimum if d.base == "min" else np.maximum, d.flag("relu")

    def function(a: Array, b: Array) -> Array:
        return np.maximum(choose(a, b), 0) if is_relu else choose(a, b)

    return d.map(_by_halves(function, name) if name in _PAIRS else function, name, name, name)


@handles("sad")
def sum_of_differences(d: InstructionDecoder) -> Step:
    name = d.type(*INTEGERS)
    return d.map(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, name, name, name, name)


@handles("dp4a", "dp2a")
def dot_product(d: InstructionDecoder) -> Step:
    if len(d.types) != 2:
        raise Unsupported
    (first, second), count = d.types, int(d.base[2])
    skipped = 2 * (d.choice("lo", "hi") == "hi")

    def part(x: Array, index: int, bits: int) -> Array:
        return (x << 32 - bits * (index + 1) >> 32 - bits).astype(np.int64)

    def function(a: Array, b: Array, c: Array) -> Array:
        products = (part(a, index, 32 // count) * part(b, index + skipped, 8) for index in range(count))
        return sum(products, c.astype(np.int64)).astype(np.uint32)

    return d.map(function, "u32", first, second, "u32")
