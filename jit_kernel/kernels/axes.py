"""The axes along which a kernel is specialised, and the macros that they become."""

import math
import re
from collections.abc import Iterable

import torch

from ..specs.dtypes import DTYPES, header_macros
from ..specs.flags import MACRO_OPTIONS, Option, Options

AxisValue = bool | int | float | str | torch.dtype
Axis = Iterable[AxisValue] | type[int]  # `int` is an open axis, which takes any
Choices = tuple[AxisValue, ...] | type[int]

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Usual(tuple[int, ...]):
    """An axis of a built-in kernel that takes any int. Unless others are named, a prewarm builds these."""


def spell(value: object) -> str:
    """Writes an axis value as the command line and the cache write it."""
    return str(int(value)) if isinstance(value, bool) else str(value).removeprefix("torch.")


def _cpp_types(as_storage: bool) -> dict[torch.dtype, str]:
    """Code that a C++ launcher shares gets storage types, which need no header. Other code gets CUDA's types."""
    spelled = {each.name: each.storage if as_storage else each.cuda for each in DTYPES.values() if not each.is_complex}
    return {getattr(torch, name): spelling for name, spelling in spelled.items() if spelling}


def checked_axis(name: str, values: Axis, *, as_storage: bool) -> Choices:
    if not IDENTIFIER.fullmatch(name) or name in ("device", "arch"):
        raise ValueError(f"an axis name must be an identifier other than device and arch, got {name!r}")

    if values is int or isinstance(values, Usual):
        return values

    types = _cpp_types(as_storage)

    def is_valid(value: object) -> bool:
        if isinstance(value, float):
            return math.isfinite(value)
        return isinstance(value, (int, str)) or (isinstance(value, torch.dtype) and value in types)

    choices = () if isinstance(values, (str, type)) else tuple(values)
    if not choices or not all(map(is_valid, choices)):
        dtypes = ", ".join(map(spell, types))
        raise ValueError(
            f"axis {name} must list ints, finite floats, bools, strings or dtypes ({dtypes}), or be `int`; "
            f"got {values!r}"
        )
    first_equal: dict[AxisValue, AxisValue] = {}
    for value in choices:
        other = first_equal.setdefault(value, value)
        if spell(other) != spell(value):
            raise ValueError(
                f"axis {name} has {other!r} and {value!r}, which Python takes for equal and C++ does not; "
                "give them as strings"
            )
    return choices


def refuse_shared_macros(axes: Iterable[str], options: Options) -> None:
    """An axis whose macro is also set by something else would not select the variant."""
    owners = dict.fromkeys(("JIT_KERNEL_ARCH", "JIT_KERNEL_LAYOUTS"), "the loader")
    owners |= {value.partition("=")[0]: f"the flag {flag}{value}" for flag, value in options if flag in MACRO_OPTIONS}
    for axis in axes:
        macro = f"JIT_{axis.upper()}"
        if macro in owners:
            raise ValueError(f"axis {axis} becomes the macro {macro}, which {owners[macro]} sets too; rename it")
        owners[macro] = f"axis {axis}"


def macro_options(values: dict[str, AxisValue], *, as_storage: bool) -> Options:
    """`head_dim=128` becomes `-DJIT_HEAD_DIM=128`."""
    macros, dtypes = [], []
    for name, value in values.items():
        text = spell(value)
        if isinstance(value, torch.dtype):
            dtypes.append(text)
            text = DTYPES[text].storage if as_storage else DTYPES[text].cuda
        macros.append(f"JIT_{name.upper()}={text}")
    return tuple(Option("-D", macro) for macro in macros + ([] if as_storage else header_macros(dtypes)))
