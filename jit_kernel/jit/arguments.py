"""Checks a launch against a kernel's C++ signature, and words what is wrong. Usual calls never come here."""

import math
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arch import arch_number
from ..runtime import gpu, native, torch_internals
from .axes import spell
from .build.cubin import POINTER, VALUE, Parameter

Dims = int | Sequence[int]

_INT, _UINT, _BOOL = 0, 1, 6
_DTYPES = {
    **{(_INT, bits): getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(_UINT, bits): getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits): getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    (4, 16): torch.bfloat16,
    (_BOOL, 8): torch.bool,
    (10, 8): torch.float8_e4m3fn,
    (12, 8): torch.float8_e5m2,
}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


class Launch(NamedTuple):
    """A launch's shape, for `kernel[Launch(...)](...)`. Grid, block and cluster are an int or up to three.

    Set `pdl` only for a kernel that waits for the one before it, as `jk::wait_for_inputs()` does.
    """

    grid: Dims
    block: Dims
    shared_bytes: int = 0
    cluster: Dims = 1
    pdl: bool = False


def parameter_names(entry: str, sources: Iterable[str], count: int) -> list[str]:
    """The names of the entry point's parameters, which types do not carry, where its declaration shows them."""
    function = re.escape(entry.partition("<")[0].rpartition("::")[2].strip())
    for source in sources:
        for found in re.finditer(rf"__global__[^;{{]*?\b{function}\s*\(([^;{{]*)\)\s*\{{", _COMMENT.sub(" ", source)):
            text, nested = found[1], 1
            while nested:
                text, nested = re.subn(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]", " ", text)
            names = [re.search(r"[\s*&](\w+)\s*$", part.partition("=")[0].strip()) for part in text.split(",")]
            if len(names) == count:
                return [name[1] if name else f"argument {index + 1}" for index, name in enumerate(names)]
    return [f"argument {index + 1}" for index in range(count)]


def _integer(name: str, value: Any, low: int, high: int) -> int:
    if type(value := native.as_python(value)) is not int:
        raise TypeError(f"{name} must be an int, got {_describe(value)}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return value


def _describe(value: object) -> str:
    return f"a tensor of {spell(value.dtype)}" if isinstance(value, Tensor) else repr(value)[:80]


def _dims(name: str, value: Any, low: int, limits: tuple[int, int, int]) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return _integer(name, value, low, limits[0]), 1, 1
    if not 1 <= len(value) <= 3:
        raise ValueError(f"{name} must have one to three dimensions, got {value!r}")
    sizes = (*value, 1, 1)[:3]
    return tuple(
        _integer(f"{name}.{axis}", size, low, high) for axis, size, high in zip("xyz", sizes, limits, strict=True)
    )


def checked_shape(shape: object, arch: str) -> Launch:
    if not isinstance(shape, Launch):
        if not (isinstance(shape, tuple) and len(shape) == 2):
            raise TypeError(f"a launch is kernel[grid, block](...) or kernel[jk.Launch(...)](...), got [{shape!r}]")
        shape = Launch(*shape)
    grid = _dims("grid", shape.grid, 0, (2**31 - 1, 65535, 65535))
    block, cluster = _dims("block", shape.block, 1, (1024, 1024, 64)), _dims("cluster", shape.cluster, 1, (16, 16, 16))
    if math.prod(block) > 1024:
        raise ValueError(f"block must have at most 1024 threads, got {shape.block}")
    if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        raise ValueError(f"grid must be a multiple of cluster {shape.cluster}, got {shape.grid}")
    if math.prod(cluster) > 1 and arch_number(arch) < 90:
        raise ValueError(f"cluster needs sm_90 or later, got sm_{arch}")
    if (pdl := native.as_python(shape.pdl)) not in (False, True):
        raise TypeError(f"pdl must be True or False, got {pdl!r}")
    return Launch(grid, block, _integer("shared_bytes", shape.shared_bytes, 0, 2**31 - 1), cluster, bool(pdl))


def _value(name: str, parameter: Parameter, value: Any) -> bytes:
    dtype, value = _DTYPES.get((parameter.code, parameter.bits)), native.as_python(value)
    if dtype is None:
        if not isinstance(value, (bytes, bytearray, memoryview)):
            raise TypeError(f"{name} is a struct, so it must be {parameter.size} bytes, got {_describe(value)}")
        if len(value := bytes(value)) != parameter.size:
            raise ValueError(f"{name} must be {parameter.size} bytes, the size of its struct, got {len(value)}")
        return value
    if dtype == torch.bool:
        if type(value) is not bool:
            raise TypeError(f"{name} must be True or False, got {_describe(value)}")
        return bytes([value])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return _integer(name, value, limits.min, limits.max).to_bytes(parameter.size, "little", signed=dtype.is_signed)
    if type(value) not in (int, float):
        raise TypeError(f"{name} must be a number, got {_describe(value)}")
    overflows = torch.finfo(dtype).max * (1 + torch.finfo(dtype).eps / 4) < abs(value) != math.inf
    if overflows or (abs(value) == math.inf and dtype == torch.float8_e4m3fn):
        raise ValueError(f"{name} must fit {spell(dtype)}, got {value}")
    if parameter.size >= 4:
        return struct.pack("<f" if parameter.size == 4 else "<d", value)
    return bytes(torch.tensor([float(value)], dtype=dtype, device="cpu").view(torch.uint8).tolist())


def _pointer(name: str, parameter: Parameter, value: Any) -> Tensor | None:
    if value is None:
        return None
    dtype = _DTYPES.get((parameter.code, parameter.bits))
    if not isinstance(value, Tensor) or dtype not in (None, value.dtype):
        raise TypeError(f"{name} must be a tensor{f' of {spell(dtype)}' * bool(dtype)} or None, got {_describe(value)}")
    if not torch_internals.has_own_memory(value := torch_internals.awaited(value)):
        kind = f"{value.layout} {type(value).__name__} on {value.device}"
        raise TypeError(f"{name} must be a dense tensor with memory of its own, got a {kind}")
    native.require_storage(name, value, native.byte_span(value))
    if value.is_neg() or value.is_conj():  # a copy could have other strides than the kernel is told
        raise ValueError(f"{name} must not be a negative or conjugate view; call resolve_neg() or resolve_conj()")
    if value.data_ptr() % parameter.alignment:
        raise ValueError(
            f"{name} must be aligned to {parameter.alignment} bytes for its type, got {value.data_ptr():#x}"
        )
    return value


def checked_arguments(names: Sequence[str], parameters: Sequence[Parameter], args: Sequence[Any]) -> list[Any]:
    """Tensors, None, and each value's bytes."""
    if len(args) != len(parameters):
        missing = f"; {names[len(args)]} is missing" if len(args) < len(names) else ""
        raise TypeError(f"it takes {len(parameters)} arguments ({', '.join(names)}), got {len(args)}{missing}")
    return [
        (_value if parameter.kind == VALUE else _pointer)(name, parameter, value)
        for name, parameter, value in zip(names, parameters, args, strict=True)
    ]


def device_of(names: Sequence[str], args: Sequence[Any]) -> int | None:
    """The GPU that all the tensors are on, or None if there are none."""
    tensors = [(name, value) for name, value in zip(names, args, strict=True) if isinstance(value, Tensor)]
    for name, value in tensors:
        if gpu.index_of(value) is None:
            raise ValueError(f"{name} must be on an NVIDIA GPU, got {value.device}")
        if value.device != tensors[0][1].device:
            raise ValueError(f"{name} must be on {tensors[0][1].device} like {tensors[0][0]}, got {value.device}")
    return gpu.index_of(tensors[0][1]) if tensors else None


def written(parameters: Sequence[Parameter], args: Sequence[Any]) -> list[Tensor]:
    return [
        arg for parameter, arg in zip(parameters, args, strict=True) if parameter.kind == POINTER and arg is not None
    ]
