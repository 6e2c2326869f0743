"""Floating-point formats, and arithmetic that is rounded as a GPU rounds it.

A narrow result is first worked out as a double that is rounded to odd. Rounding that again gives what rounding the
exact result would.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]


class Format(NamedTuple):
    fraction_bits: int
    least_exponent: int  # of a normal number
    largest: float
    nan: int  # the one that a GPU makes
    storage: type


FORMATS = {
    "f32": Format(23, -126, float(np.finfo(np.float32).max), 0x7FFFFFFF, np.uint32),
    "tf32": Format(10, -126, (2 - 2**-10) * 2.0**127, 0x7FFFE000, np.uint32),
    "f16": Format(10, -14, 65504.0, 0x7FFF, np.uint16),
    "bf16": Format(7, -126, (2 - 2**-7) * 2.0**127, 0x7FFF, np.uint16),
    "e4m3": Format(3, -6, 448.0, 0x7F, np.uint8),
    "e5m2": Format(2, -14, 57344.0, 0x7F, np.uint8),
}
TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


def decode(bits: Array, name: str) -> Array:
    """To doubles."""
    if name == "f64":
        return bits.view(np.float64)
    if name in ("f32", "tf32", "bf16"):
        word = bits.astype(np.uint32) << 16 if name == "bf16" else bits & 0xFFFFE000 if name == "tf32" else bits
        return word.view(np.float32).astype(np.float64)
    if name == "e4m3":
        value = ((bits & 0x7F).astype(np.uint16) << 7).view(np.float16).astype(np.float64) * 256
        return np.where(bits & 0x7F == 0x7F, np.nan, np.where(bits & 0x80, -value, value))
    return (bits.astype(np.uint16) << 8 if name == "e5m2" else bits).view(np.float16).astype(np.float64)


def flushed(x: Array, name: str) -> Array:
    """With zeros for the subnormal numbers."""
    is_tiny = np.abs(x) < 2.0 ** (-1022 if name == "f64" else FORMATS[name].least_exponent)
    return np.where(is_tiny, x * 0, x)


def rounded(x: Array, name: str, mode: str) -> Array:
    form = FORMATS[name]
    shift = form.fraction_bits - np.maximum(np.frexp(x)[1] - 1, form.least_exponent)
    value = np.ldexp(TO_INTEGER[mode](np.ldexp(x, shift)), -shift)
    if (overflows := (np.abs(value) > form.largest) & np.isfinite(x)).any():
        stays_finite = x > 0 if mode == "rm" else x < 0 if mode == "rp" else mode == "rz"
        value = np.where(overflows, np.copysign(np.where(stays_finite, form.largest, np.inf), x), value)
    return value


def flushed_result(x: Array, name: str, mode: str) -> Array:
    """A result is flushed if it is still subnormal when rounded to the format's precision with any exponent."""
    if name == "f64":
        return flushed(x, name)
    least = 2.0 ** FORMATS[name].least_exponent
    if not ((np.abs(x) < least) & (x != 0)).any():
        return x
    return np.where(np.abs(rounded(2 * x, name, mode)) < 2 * least, x * 0, x)


def encode(x: Array, name: str, mode: str = "rn") -> Array:
    """From doubles."""
    if name == "f64":
        return x.view(np.uint64)
    if mode != "rn" or name not in ("f32", "f16"):
        x = rounded(x, name, mode)
    if name in ("f32", "tf32", "bf16"):
        bits = x.astype(np.float32).view(np.uint32)
        bits = (bits >> 16).astype(np.uint16) if name == "bf16" else bits
    elif name == "e4m3":
        bits = (x / 256).astype(np.float16).view(np.uint16)
        bits = (bits >> 7 & 0x7F | bits >> 8 & 0x80).astype(np.uint8)
    else:
        bits = x.astype(np.float16).view(np.uint16)
        bits = (bits >> 8).astype(np.uint8) if name == "e5m2" else bits
    if (is_nan := np.isnan(x)).any():
        bits[is_nan] = FORMATS[name].nan
    return bits


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and its exact error."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def odd_sum(a: Array, b: Array, mode: str = "rn") -> Array:
    total, error = _two_sum(a, b)
    is_moved = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    total = np.where(is_moved, np.nextafter(total, error * np.inf), total)
    return np.where(total == 0, -(-a - b), total) if mode == "rm" else total  # which gives a zero its sign


def fma32(a: Array, b: Array, c: Array) -> Array:
    """Of floats, to nearest. Only a double that is halfway between two floats, or is tiny, needs a second look."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    result = total.astype(np.float32)
    is_close = (total.view(np.uint64) & 0x1FFFFFFF == 0x10000000) | (np.abs(result) <= np.float32(2**-126))
    if (at := np.flatnonzero(is_close)).size:
        result[at] = odd_sum(np.broadcast_to(product, total.shape)[at], np.broadcast_to(c, total.shape)[at])
    return result


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _nearest(exact: Fraction) -> float:
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma64(a: Array, b: Array, c: Array) -> Array:
    """To nearest, by Boldo and Melquiond's method. Numbers near the ends of the range go through fractions."""
    a, b, c = np.broadcast_arrays(a, b, c)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, more = _two_sum(c, product)
    has_product = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(has_product, np.where(np.isfinite(c), total + odd_sum(more, error), c), product + c)
    is_extreme = (np.abs(np.frexp(a)[1]) > 400) | (np.abs(np.frexp(b)[1]) > 400) | (np.abs(np.frexp(c)[1]) > 900)
    for at in np.flatnonzero(is_extreme & has_product & np.isfinite(c)):
        result[at] = _nearest(Fraction(a[at]) * Fraction(b[at]) + Fraction(c[at]))
    return result


def directed64(nearest: Array, mode: str, excess: Callable[..., Fraction], *operands: Array) -> Array:
    """Moves doubles that were rounded to nearest. `excess(result, *operands)` has the sign of the exact error."""
    result, *inputs = (np.array(each) for each in np.broadcast_arrays(nearest, *operands))
    for at in np.flatnonzero(np.isfinite(np.stack(inputs)).all(axis=0) & ~np.isnan(result)):
        value = float(result[at])
        finite = Fraction(value) if math.isfinite(value) else Fraction(2**4000 if value > 0 else -(2**4000))
        try:
            error = excess(finite, *(Fraction(each[at]) for each in inputs))
        except ZeroDivisionError:
            continue
        goes_down = mode == "rm" or (mode == "rz" and value > 0)
        if (error > 0 if goes_down else error < 0) and not (mode == "rz" and value == 0):
            result[at] = math.nextafter(value, -math.inf if goes_down else math.inf)
    return result
