"""`kernel[shape](*args, **variant)`, whose calls stay native once one like them has passed in Python."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...loader import host_runtime
from ...torch_bridge import torch_internals

log = logging.getLogger("jit_kernel")

SYNC_WITHOUT_COOPERATION = 62  # as in include/jit_kernel/runtime/user_kernel.h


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
    name: str

    def __init__(self) -> None:
        self._launch: Callable[..., None] = self._launch_in_python
        self._known: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._warned: set[tuple[int, type]] = set()
        self._excused = 0

    def __getitem__(self, shape: Any) -> Callable[..., None]:
        if is_dynamo_compiling():  # a graph break; `register_custom_op` avoids it
            return torch.compiler.disable(functools.partial(self._launch_in_python, shape))
        return MethodType(self._launch, () if shape is None else shape)  # quicker than a partial

    def _launch_in_python(self, shape: Any, /, *args: Any) -> Any:
        raise NotImplementedError

    def _excuse(self, index: int, fault: Exception) -> None:
        """Warn once for each parameter."""
        if (index, type(fault)) not in self._warned:
            self._warned.add((index, type(fault)))
            log.warning("%s: %s", self.name, fault)

    def _remember(self, handle: int, variant: Mapping[str, Any], types: tuple[Any, ...] | None = None) -> None:
        """Native code compares keywords in their order, and values only with those of their own type."""
        known = (handle, tuple(variant), tuple(variant.values()), types)
        key = (*known, *map(type, variant.values()))
        warned = (index for index, kind in list(self._warned) if kind is ValueError)
        excused = sum(1 << index for index in warned if index < SYNC_WITHOUT_COOPERATION)
        excused |= ((SYNC_WITHOUT_COOPERATION, RuntimeError) in self._warned) << SYNC_WITHOUT_COOPERATION
        if key not in self._known or excused != self._excused:
            self._known, self._excused = {key: known} | self._known, excused
            state = (self._launch_in_python, excused, tuple(self._known.values()))
            self._launch = host_runtime.load().bind_user_variants(state)
