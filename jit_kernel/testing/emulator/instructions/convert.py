"""cvt."""

from collections.abc import Callable

import numpy as np

from .. import floats
from ..decoder import INTEGERS, InstructionDecoder, bits_of, dtype_of, handles
from ..faults import Unsupported
from ..floats import Array
from ..machine import Step
from .floating import limited

_ELEMENTS = ("f64", *floats.FORMATS)


def _between_integers(to: str, saturates: bool) -> Callable[[Array], Array]:
    dtype = dtype_of(to)

    def function(x: Array) -> Array:
        ours, theirs = np.iinfo(dtype), np.iinfo(x.dtype)
        return (np.clip(x, max(ours.min, theirs.min), min(ours.max, theirs.max)) if saturates else x).astype(dtype)

    return function


def _to_integer(x: Array, to: str, is_wide: bool) -> Array:
    """`x` is whole already. A NaN becomes zero, or the lowest signed value if either type has 64 bits."""
    dtype = dtype_of(to)
    limits = np.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max + 1), x, 0).astype(dtype)
    result = np.where(x >= limits.max + 1, np.array([limits.max], dtype), np.where(x <= limits.min, limits.min, inside))
    for_nan = np.array([1 << limits.bits - 1 if is_wide else 0], dtype_of(bits_of(to))).view(dtype)
    return np.where(np.isnan(x), for_nan, result).astype(dtype)


def _from_integer(x: Array, to: str, mode: str) -> Array:
    """As a double that rounds rightly to that type."""
    if x.itemsize < 8 or (to, mode) == ("f64", "rn"):
        return x.astype(np.float64)
    high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
    return (
        floats.directed64(high + low, mode, lambda r, a, b: r - a - b, high, low)
        if to == "f64"
        else floats.odd_sum(high, low)
    )


@handles("cvt")
def convert(d: InstructionDecoder) -> Step:
    if len(d.types) != 2:
        raise Unsupported
    to, source = d.types
    if to in INTEGERS and source in INTEGERS:
        return d.map(_between_integers(to, d.flag("sat")), to, source)
    new, old = to.removesuffix("x2"), source.removesuffix("x2")
    if not {new, old} <= {*_ELEMENTS, *INTEGERS}:
        raise Unsupported
    whole, mode = d.choice("rni", "rzi", "rmi", "rpi")[:2], d.choice(*floats.TO_INTEGER) or "rn"
    flushes, limit, stays_finite = d.flag("ftz"), d.choice("sat", "relu"), d.flag("satfinite")

    def one(bits: Array) -> Array:
        x = _from_integer(bits, new, mode) if old in INTEGERS else floats.decode(bits, old)
        x = floats.flushed(x, old) if flushes and old == "f32" else x
        x = floats.TO_INTEGER[whole](x) if whole else x
        if new in INTEGERS:
            return _to_integer(x, new, old == "f64" or new[1:] == "64")
        x = floats.flushed_result(x, new, mode) if flushes and new == "f32" else x
        x = np.clip(x, -floats.FORMATS[new].largest, floats.FORMATS[new].largest) if stays_finite else x
        encoded = floats.encode(limited(x, limit), new, mode)
        return np.where(np.isnan(x), bits & 0xFFFFE000, encoded) if mode == "rna" else encoded  # it only cuts a NaN

    result, given = (name if name in INTEGERS else bits_of(name) for name in d.types)
    if to == new:
        return d.map(lambda bits: one(bits.copy() if new == old else bits), result, given)
    dtype = dtype_of(result)

    def pair(high: Array, low: Array) -> Array:
        return one(high).astype(dtype) << 4 * dtype.itemsize | one(low)

    if source == old:
        return d.map(pair, result, given, given)
    half = f"u{dtype_of(given).itemsize // 2}"
    return d.map(lambda bits: pair((bits >> 4 * bits.itemsize).astype(half), bits.astype(half)), result, given)
