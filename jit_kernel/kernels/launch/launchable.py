"""`kernel[shape](*args, **variant)`, whose calls stay native once one like them has passed in Python."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...loader import host_runtime
from ...torch_bridge import torch_internals


@contextlib.contextmanager
def errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def refuse_tracing(name: str) -> None:
    if torch_internals.is_traced():
        raise RuntimeError(
            f"{name}: a tracer, a dispatch mode or a torch.func transform is on, and would not see this launch; "
            "launch it from a function under @jk.register_custom_op"
        )


class Launchable:
    def __init__(self, name: str) -> None:
        self.name = name
        self._launch: Callable[..., None] = self._launch_in_python
        self._known: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __getitem__(self, shape: Any) -> Callable[..., None]:
        if is_dynamo_compiling():  # a graph break; `register_custom_op` avoids it
            return torch.compiler.disable(functools.partial(self._launch_in_python, shape))
        return MethodType(self._launch, () if shape is None else shape)  # quicker than a partial

    def _launch_in_python(self, shape: Any, /, *args: Any) -> Any:
        raise NotImplementedError

    def _remember(self, handle: int, variant: Mapping[str, Any], types: tuple[Any, ...] | None = None) -> None:
        """Native code compares keywords in their order, and values only with those of their own type."""
        known = (handle, tuple(variant), tuple(variant.values()), types)
        key = (*known, *map(type, variant.values()))
        if key not in self._known:
            self._known = {key: known} | self._known
            self._launch = host_runtime.load().bind_user_variants((self._launch_in_python, tuple(self._known.values())))
