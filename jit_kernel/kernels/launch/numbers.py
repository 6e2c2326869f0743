"""Turns Python's numbers into a parameter's bytes, exactly or not at all."""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from ...torch_bridge import native
from ..axes import spell


def describe(value: object) -> str:
    return f"a tensor of {spell(value.dtype)}" if isinstance(value, Tensor) else repr(value)[:80]


def integer(name: str, value: Any, low: int, high: int) -> int:
    value = native.as_python(value)
    if type(value) is not int:
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return value


def boolean(name: str, value: Any) -> bool:
    value = native.as_python(value)
    if type(value) is not bool:
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return value


def packed(name: str, dtype: torch.dtype, value: Any) -> bytes:
    if dtype == torch.bool:
        return bytes([boolean(name, value)])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return integer(name, value, limits.min, limits.max).to_bytes(dtype.itemsize, "little", signed=dtype.is_signed)
    value = native.as_python(value)
    if type(value) not in (int, float):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    is_too_large = abs(value) > torch.finfo(dtype).max * (1 + torch.finfo(dtype).eps / 4)
    is_held_as_infinity = abs(value) == math.inf and dtype != torch.float8_e4m3fn
    if is_too_large and not is_held_as_infinity:
        raise ValueError(f"{name} must fit {spell(dtype)}, got {value}")
    if dtype.itemsize >= 4:
        return struct.pack("<f" if dtype.itemsize == 4 else "<d", value)
    return bytes(torch.tensor([float(value)], dtype=dtype, device="cpu").view(torch.uint8).tolist())
