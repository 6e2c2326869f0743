"""The vocabulary of the checks. Each error names the argument, what was expected and what came."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .overlap import overlap, overlaps_itself, same_view

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
FLOAT8 = torch.float8_e4m3fn


def validate(op: str, check: Callable[..., None], *args: Any) -> None:
    """Run an op's check, with the op's name before any error."""
    try:
        check(*args)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{op}: {error}") from None
    no_gradient(op, args)


def no_gradient(op: str, args: Iterable[object]) -> None:
    if torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        raise RuntimeError(
            f"{op}: an argument requires a gradient, which this op would lose; call it under "
            "torch.inference_mode() or torch.no_grad(), or detach the argument"
        )


def either(choices: Iterable[object]) -> str:
    *others, last = (str(choice).removeprefix("torch.") for choice in dict.fromkeys(choices))
    return f"{', '.join(others)} or {last}" if others else last


def tensor(name: str, value: object, dtypes: Collection[torch.dtype] | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")
    if dtypes and value.dtype not in dtypes:
        raise TypeError(f"{name} must be {either(dtypes)}, got {either([value.dtype])}")


def rank(name: str, value: Tensor, ranks: Collection[int], layout: str) -> None:
    if value.dim() not in ranks:
        raise ValueError(f"{name} must have shape {layout}, got {list(value.shape)}")


def rows(name: str, value: Tensor, dtypes: Collection[torch.dtype] | None = None) -> None:
    tensor(name, value, dtypes)
    if value.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def shape(name: str, value: Tensor, expected: Sequence[int], other_name: str, other: Tensor) -> None:
    if list(value.shape) != list(expected):
        raise ValueError(
            f"{name} must have shape {list(expected)} to match {other_name} {list(other.shape)}, "
            f"got {list(value.shape)}"
        )


def has_dense_rows(value: Tensor) -> bool:
    return value.dim() == 0 or value.shape[-1] == 1 or value.stride(-1) == 1 or value.numel() == 0


def dense_rows(**tensors: Tensor | None) -> None:
    for name, value in tensors.items():
        if value is not None and not has_dense_rows(value):
            raise ValueError(
                f"{name} must have stride 1 in its last dimension, got strides {list(value.stride())}; "
                "make it contiguous first"
            )


def integer(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= int(value) <= high:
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


def flag(name: str, value: object) -> None:
    if not isinstance(value, (int, Integral)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def pdl(value: object) -> None:
    if value is not None:
        flag("enable_pdl", value)


def _has_addresses(value: Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(value) is not torch._subclasses.FakeTensor and not value.is_meta


def memory(
    written: dict[str, Tensor | None], read: dict[str, Tensor | None], may_be_same: tuple[str, str] | None = None
) -> None:
    """All on one device, and nothing written shares memory with anything else, except one (written, read) pair."""
    given = {name: value for name, value in {**read, **written}.items() if value is not None}
    first_name, first = next((name, value) for name, value in given.items() if name in written)
    for name, value in given.items():
        if value.device != first.device:
            raise ValueError(f"{name} must be on {first.device} like {first_name}, got {value.device}")
    for name, out in given.items():
        if name not in written or not _has_addresses(out):
            continue
        if overlaps_itself(out):
            raise ValueError(f"{name} is written, so it must not overlap itself, got strides {list(out.stride())}")
        for other_name, other in given.items():
            allowed = other_name == name or ((name, other_name) == may_be_same and _is_front_of(out, other))
            if not allowed and overlap(out, other):
                raise ValueError(f"{name} is written, so it must not overlap {other_name}; pass separate memory")


def _is_front_of(out: Tensor, whole: Tensor) -> bool:
    """Whether `out` is `whole`, or the first columns of it."""
    return same_view(out, whole[..., : out.shape[-1]] if out.dim() and whole.dim() else whole)
