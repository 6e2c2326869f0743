"""Logic, shifts, bit fields and permutations."""

import numpy as np

from ..decoder import INTEGERS, InstructionDecoder, dtype_of, handles
from ..faults import Unsupported
from ..floats import Array
from ..machine import Step
from ..operands import Constant
from ..threads import popcount

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

# For each mode of prmt, the selectors that its four choices stand for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@handles(*LOGIC)
def logic(d: InstructionDecoder) -> Step:
    name = d.type("pred", *INTEGERS)
    return d.map(LOGIC[d.base], name, name, name)


@handles("not", "cnot")
def invert(d: InstructionDecoder) -> Step:
    name = d.type("pred", *INTEGERS)
    return d.map(np.invert if d.base == "not" else lambda a: (a == 0).astype(a.dtype), name, name)


@handles("lop3")
def by_table(d: InstructionDecoder) -> Step:
    if not isinstance(table := d.operand(4), Constant):
        raise Unsupported
    rows = [row for row in range(8) if int(table.value) >> row & 1]

    def function(a: Array, b: Array, c: Array, _: Array) -> Array:
        result = (a | b | c) & 0
        for row in rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return d.map(function, *[d.type("b32")] * 5)


@handles("shl", "shr")
def shift(d: InstructionDecoder) -> Step:
    """Like PTX, NumPy shifts all bits out when the count is too large."""
    name, function = d.type(*INTEGERS), np.left_shift if d.base == "shl" else np.right_shift
    return d.map(lambda a, count: function(a, np.minimum(count, 64).astype(a.dtype)), name, name, "u32")


def _joined(low: Array, high: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


@handles("shf")
def funnel_shift(d: InstructionDecoder) -> Step:
    goes_left, clamps = d.choice("l", "r") == "l", d.choice("clamp", "wrap") == "clamp"

    def function(low: Array, high: Array, count: Array) -> Array:
        both, count = _joined(low, high), np.minimum(count, 32) if clamps else count & 31
        return (both << count >> 32 if goes_left else both >> count).astype(np.uint32)

    return d.map(function, *[d.type("b32")] * 4)


def _length(x: Array) -> Array:
    """The place of the highest set bit, plus one."""
    x = x.astype(np.uint64)
    high, low = (np.frexp(half.astype(np.float64))[1] for half in (x >> 32, x & 0xFFFFFFFF))
    return np.where(high > 0, high + 32, low).astype(np.uint32)


@handles("popc", "clz")
def count(d: InstructionDecoder) -> Step:
    name = d.type("b32", "b64")
    if d.base == "popc":
        return d.map(lambda a: popcount(a).astype(np.uint32), "u32", name)
    return d.map(lambda a: 8 * a.itemsize - _length(a), "u32", name)


@handles("bfind")
def find_highest(d: InstructionDecoder) -> Step:
    name, gives_shift = d.type("u32", "u64", "s32", "s64"), d.flag("shiftamt")

    def function(a: Array) -> Array:
        length = _length(np.where(a < 0, ~a, a))
        return np.where(length == 0, np.uint32(0xFFFFFFFF), 8 * a.itemsize - length if gives_shift else length - 1)

    return d.map(function, "u32", name)


@handles("fns")
def find_nth(d: InstructionDecoder) -> Step:
    def one(mask: int, base: int, offset: int) -> int:
        places = (
            range(base, 32)
            if offset > 0
            else range(min(base, 31), -1, -1)
            if offset
            else range(base, min(base + 1, 32))
        )
        found = [place for place in places if mask >> place & 1][max(abs(offset) - 1, 0) :]
        return found[0] if found else 0xFFFFFFFF

    each = np.frompyfunc(one, 3, 1)
    return d.map(lambda *values: each(*values).astype(np.uint32), d.type("b32"), "b32", "u32", "s32")


@handles("brev")
def reverse(d: InstructionDecoder) -> Step:
    name = d.type("b32", "b64")

    def function(a: Array) -> Array:
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)

    return d.map(lambda a: function(np.ascontiguousarray(a)), name, name)


def _ones(count: Array, name: str) -> Array:
    dtype = dtype_of(f"u{name[1:]}")
    return ~(~np.zeros(1, dtype) << np.minimum(count, 64).astype(dtype))


def _field(name: str, start: Array, length: Array) -> tuple[Array, Array]:
    """Only the 32-bit forms look at no more than the lowest bytes of these."""
    if name[1:] == "32":
        return start & 0xFF, length & 0xFF
    return np.minimum(start, 255), np.minimum(length, 255)


@handles("bfe")
def extract(d: InstructionDecoder) -> Step:
    name = d.type("u32", "u64", "s32", "s64")

    def function(a: Array, start: Array, length: Array) -> Array:
        start, length = _field(name, start, length)
        moved, mask = a >> np.minimum(start, 64).astype(a.dtype), _ones(length, name).view(a.dtype)
        if name[0] == "u":
            return moved & mask
        is_negative = (length > 0) & (moved >> np.minimum(length - 1, 64).astype(a.dtype) & 1 == 1)
        return np.where(is_negative, moved | ~mask, moved & mask)

    return d.map(function, name, name, "u32", "u32")


@handles("bfi")
def insert(d: InstructionDecoder) -> Step:
    name = d.type("b32", "b64")

    def function(field: Array, into: Array, start: Array, length: Array) -> Array:
        start, length = _field(name, start, length)
        mask = _ones(length, name) << start.astype(into.dtype)
        return into & ~mask | field << start.astype(into.dtype) & mask

    return d.map(function, name, name, name, "u32", "u32")


@handles("bmsk", "szext")
def masks(d: InstructionDecoder) -> Step:
    name, wraps = d.type("b32", "u32", "s32"), d.choice("clamp", "wrap") == "wrap"

    def limited(count: Array) -> Array:
        return count & 31 if wraps else np.minimum(count, 32)

    if d.base == "bmsk":
        return d.map(lambda start, length: _ones(limited(length), name) << limited(start), name, "u32", "u32")

    def extend(a: Array, length: Array) -> Array:
        dropped = (32 - limited(length)).astype(a.dtype)
        return a << dropped >> dropped

    return d.map(extend, name, name, "u32")


@handles("prmt")
def permute(d: InstructionDecoder) -> Step:
    mode = d.choice(*_PERMUTATIONS)

    def function(low: Array, high: Array, selectors: Array) -> Array:
        both = _joined(low, high)
        selectors = np.array(_PERMUTATIONS[mode], np.uint32)[selectors & 3] if mode else selectors
        result: Array = np.zeros(1, np.uint64)
        for index in range(4):
            selector = selectors >> 4 * index
            byte = both >> 8 * (selector & 7) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * index
        return result.astype(np.uint32)

    return d.map(function, *[d.type("b32")] * 4)
