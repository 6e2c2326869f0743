"""The axes along which a kernel is specialised, and the macros that they become."""

import math
import re
from collections.abc import Iterable

import torch

AxisValue = bool | int | float | str | torch.dtype
Axis = Iterable[AxisValue] | type[int]  # `int` is an open axis, which takes any
Choices = tuple[AxisValue, ...] | type[int]

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)

_INTEGER_TYPES = {
    torch.bool: "bool",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.uint8: "unsigned char",
    torch.uint16: "unsigned short",
    torch.uint32: "unsigned int",
    torch.uint64: "unsigned long long",
}
# Storage types that need no header, for code that a C++ launcher shares.
STORAGE_TYPES = {
    torch.bfloat16: "jk::bf16",
    torch.float16: "jk::f16",
    torch.float32: "float",
    torch.float64: "double",
    torch.float8_e4m3fn: "jk::e4m3",
    **_INTEGER_TYPES,
}
# Types that ordinary CUDA code computes with. device/prelude.cuh declares them.
CUDA_TYPES = {
    **STORAGE_TYPES,
    **{dtype: str(dtype).removeprefix("torch.") + "_t" for dtype in _INTEGER_TYPES if dtype != torch.bool},
    torch.bfloat16: "__nv_bfloat16",
    torch.float16: "__half",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
}
_HEADERS = {"__nv_bfloat16": "BF16", "__half": "FP16", "__nv_fp8_e4m3": "FP8", "__nv_fp8_e5m2": "FP8"}

Types = dict[torch.dtype, str]


def spell(value: object) -> str:
    """An axis value as the command line and the cache write it."""
    return str(int(value)) if isinstance(value, bool) else str(value).removeprefix("torch.")


def checked_axis(name: str, values: Axis, types: Types) -> Choices:
    if not IDENTIFIER.fullmatch(name) or name in ("device", "arch"):
        raise ValueError(f"an axis name must be an identifier other than device and arch, got {name!r}")

    if values is int:
        return int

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
        if spell(other := first_equal.setdefault(value, value)) != spell(value):
            raise ValueError(
                f"axis {name} has {other!r} and {value!r}, which Python takes for equal and C++ does not; "
                "give them as strings"
            )
    return choices


def refuse_shared_macros(axes: Iterable[str], options: Iterable[tuple[str, str]]) -> None:
    """An axis whose macro is also set by something else would not select the variant."""
    owners = dict.fromkeys(("JIT_KERNEL_ARCH", "JIT_KERNEL_LAYOUTS"), "the loader")
    owners |= {value.partition("=")[0]: f"the flag {flag}{value}" for flag, value in options if flag in ("-D", "-U")}
    for axis in axes:
        if (macro := f"JIT_{axis.upper()}") in owners:
            raise ValueError(f"axis {axis} becomes the macro {macro}, which {owners[macro]} sets too; rename it")
        owners[macro] = f"axis {axis}"


def macro_flags(values: dict[str, AxisValue], types: Types) -> tuple[str, ...]:
    """`head_dim=128` becomes `-DJIT_HEAD_DIM=128`."""
    texts = {name: types[value] if isinstance(value, torch.dtype) else spell(value) for name, value in values.items()}
    headers = sorted(
        {_HEADERS[texts[name]] for name, value in values.items() if value in types and texts[name] in _HEADERS}
    )
    return (
        *(f"-DJIT_{name.upper()}={text}" for name, text in texts.items()),
        *(f"-DJIT_KERNEL_USES_{h}" for h in headers),
    )
