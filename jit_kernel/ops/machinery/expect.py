"""The vocabulary of the checks. Each error names the argument, what was expected and what came."""

import math
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...torch_bridge import native, torch_internals
from .overlap import overlap, overlaps_itself, same_view

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
FLOAT8 = torch.float8_e4m3fn


def either(choices: Iterable[object]) -> str:
    *others, last = (str(choice).removeprefix("torch.") for choice in dict.fromkeys(choices))
    return f"{', '.join(others)} or {last}" if others else last


def of_type(name: str, value: Any, schema_type: str) -> None:
    if schema_type == "Tensor":
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    elif schema_type == "bool":
        if not isinstance(value, int) or value not in (0, 1):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    elif schema_type == "float":
        number(name, value)
    else:
        integer(name, value, -(2**63), 2**63 - 1)


def dtype(name: str, value: Tensor, *dtypes: torch.dtype) -> None:
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {either(dtypes)}, got {either([value.dtype])}")


def rank(name: str, value: Tensor, ranks: Collection[int], layout: str) -> None:
    if value.dim() not in ranks:
        raise ValueError(f"{name} must have shape {layout}, got {list(value.shape)}")


def refuse_shape(name: str, value: Tensor, sizes: Iterable[int | str], why: str) -> NoReturn:
    raise ValueError(f"{name} must have shape [{', '.join(map(str, sizes))}]{why}, got {list(value.shape)}")


def rows(name: str, value: Tensor) -> None:
    if value.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def gates_then_values(name: str, value: Tensor) -> None:
    if value.shape[-1] % 2:
        raise ValueError(f"{name} must have an even last dimension, gates then values, got {list(value.shape)}")


def shape(name: str, value: Tensor, expected: Sequence[int], other_name: str, other: Tensor) -> None:
    if list(value.shape) != list(expected):
        refuse_shape(name, value, expected, f" to match {other_name} {list(other.shape)}")


def like(name: str, value: Tensor, other_name: str, other: Tensor, *dtypes: torch.dtype) -> None:
    """The shape of `other`, and one of `dtypes` or else its dtype."""
    dtype(name, value, *(dtypes or (other.dtype,)))
    shape(name, value, other.shape, other_name, other)


def broadcasts(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """To the shape of `other`, by any dimension but the last."""
    sizes = zip(reversed(value.shape), reversed(other.shape), strict=False)
    fits = 0 < value.dim() <= other.dim() and value.shape[-1] == other.shape[-1]
    if not (fits and all(size == wanted or size == 1 for size, wanted in sizes)):
        refuse_shape(name, value, ["...", other.shape[-1]], f" and broadcast to {other_name} {list(other.shape)}")


def has_dense_rows(value: Tensor) -> bool:
    return value.dim() == 0 or value.stride(-1) == 1 or value.shape[-1] == 1 or value.numel() == 0


def dense_rows(name: str, value: Tensor) -> None:
    if not has_dense_rows(value):
        raise ValueError(
            f"{name} must have stride 1 in its last dimension, got strides {list(value.stride())}; "
            "make it contiguous first"
        )


def contiguous(**tensors: Tensor | None) -> None:
    for name, value in tensors.items():
        if value is not None and not value.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {list(value.stride())}")


def integer(name: str, value: Any, low: int, high: int) -> None:
    value = value if type(value) is int else native.as_python(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")


def number(name: str, value: Any, *, at_least: float | None = None, above: float | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (-(2**63) <= value < 2**63 if isinstance(value, int) else -math.inf < float(value) < math.inf):
        raise ValueError(f"{name} must be a finite float or a 64-bit int, got {value}")
    if at_least is not None and value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}")
    if above is not None and value <= above:
        raise ValueError(f"{name} must be above {above}, got {value}")


def memory(written: dict[str, Tensor], read: dict[str, Tensor], may_be_same: Collection[tuple[str, str]]) -> None:
    """All on one device, and nothing written shares memory with anything else, except those (written, read) pairs."""
    given = {**read, **written}
    first_name, first = next(iter(written.items()))
    device = first.device
    for name, value in given.items():
        if value.device != device:
            raise ValueError(f"{name} must be on {device} like {first_name}, got {value.device}")
    if torch.compiler.is_dynamo_compiling():
        return
    ranges = {}
    for name, value in given.items():
        if torch_internals.has_own_memory(value):
            native.require_storage(name, value, span := native.byte_span(value))
            ranges[name] = (start := value.data_ptr(), start + span)
    for name in filter(ranges.__contains__, written):
        out, (start, end) = given[name], ranges[name]
        if overlaps_itself(out):
            raise ValueError(f"{name} is written, so it must not overlap itself, got strides {list(out.stride())}")
        for other_name, (other_start, other_end) in ranges.items():
            if other_name != name and start < other_end and other_start < end:
                allowed = (name, other_name) in may_be_same and _is_front_of(out, given[other_name])
                if not allowed and overlap(out, given[other_name]):
                    raise ValueError(f"{name} is written, so it must not overlap {other_name}; pass separate memory")


def _is_front_of(out: Tensor, whole: Tensor) -> bool:
    """Whether `out` is `whole`, or the first columns of it."""
    return same_view(out, whole[..., : out.shape[-1]] if out.dim() and whole.dim() else whole)
