"""Probes: functions that say whether a kernel is there, and never raise."""

import functools
import inspect
import logging
import math
import operator
import time
from collections.abc import Callable
from typing import Any, ParamSpec

from torch.compiler import is_dynamo_compiling

from ..errors import is_transient
from ..torch_bridge import gpu
from ..torch_bridge.torch_internals import constant_when_traced

P = ParamSpec("P")

log = logging.getLogger("jit_kernel")

RETRY_AFTER_S = 30.0


def probe(load: Callable[P, object]) -> Callable[P, bool]:
    """Turn a function that loads kernels, or raises why it cannot, into a `can_use_*` probe.

    The answer is remembered per device, and is a constant to `torch.compile`. False comes with one
    logged warning; after a passing failure, such as a full disk, it is tried again 30 s later.

    Args:
        load: Its arguments become the probe's.

    Example:
        >>> @jk.probe
        ... def can_use_scale(dtype):
        ...     SCALE.load(dtype=dtype)
    """
    name = load.__name__
    answers: dict[object, tuple[str | None, float]] = {}

    def reason(*args: Any, **kwargs: Any) -> str | None:
        known, until, key = None, 0.0, None
        try:
            key = (
                gpu.device_index() if gpu.available() or gpu.is_emulating() else None,
                repr(args),
                repr(sorted(kwargs.items())),
            )
            known, until = answers.get(key, (None, 0.0))
            if time.monotonic() >= until:
                load(*args, **kwargs)
                known, answers[key] = None, (None, math.inf)
        except Exception as error:
            if str(error) != known:
                shown = [*map(repr, args), *(f"{keyword}={value!r}" for keyword, value in kwargs.items())]
                log.warning("%s(%s) is False: %s", name, ", ".join(shown), error)
            known = str(error)
            answers[key] = (known, time.monotonic() + RETRY_AFTER_S if is_transient(error) else math.inf)
        return known

    @constant_when_traced
    def answer(*args: Any, **kwargs: Any) -> bool:
        return reason(*args, **kwargs) is None

    @functools.wraps(load)
    def can_use(*args: P.args, **kwargs: P.kwargs) -> bool:
        if is_dynamo_compiling():
            return answer(*map(_concrete, args), **{keyword: _concrete(value) for keyword, value in kwargs.items()})
        return answer(*args, **kwargs)

    can_use.__annotations__ = {**load.__annotations__, "return": bool}
    can_use.__signature__ = inspect.signature(load).replace(return_annotation=bool)  # type: ignore[attr-defined]
    can_use._reason = reason  # type: ignore[attr-defined]
    return can_use


def _concrete(value: Any) -> Any:
    """Pin a size that Dynamo holds as a symbol."""
    return operator.index(value) if type(value) is int else value


def why_not(can_use: Callable[P, bool], /, *args: P.args, **kwargs: P.kwargs) -> str | None:
    """Says why a probe is False, or gives None if it is True.

    Args:
        can_use: The probe.
        args, kwargs: Its arguments.

    Example:
        >>> print(jk.why_not(jk.can_use_rmsnorm, 4096, torch.float64))
    """
    if not hasattr(can_use, "_reason"):
        raise TypeError(f"why_not needs a can_use_* probe as its first argument, got {can_use!r}")
    return can_use._reason(*args, **kwargs)
