"""Memoisation and locking that hold under threads and `fork`."""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Held around short steps that a forked child must not inherit half done: an import, an open pipe.
no_fork = threading.RLock()

_running: dict[Hashable, threading.RLock] = {}
_KEYWORDS = object()
_thread = threading.local()


def _start_child() -> None:
    _running.clear()  # their owners are threads that the child does not have
    no_fork.release()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_start_child)


def cancel_with(*events: threading.Event) -> None:
    """Have this thread's builds and lock waits stop once one is set. Ctrl-C reaches only the main thread."""
    _thread.events = events


def cancelling_events() -> tuple[threading.Event, ...]:
    return getattr(_thread, "events", ())


def is_cancelled() -> bool:
    return any(event.is_set() for event in cancelling_events())


def cache_once(fn: Callable[P, R]) -> Callable[P, R]:
    """Run `fn` once per argument list, however many threads ask.

    Exceptions are not remembered, a hit takes no lock, and different arguments run side by side.

    Args:
        fn: Its arguments must be hashable.

    Example:
        >>> @jk.cache_once
        ... def module_for(width):
        ...     return jk.load_jit("scale", width, cuda_files=["scale.cuh"], cuda_wrappers=[("run", f"scale<{width}>")])
    """
    results: dict[Hashable, R] = {}

    @functools.wraps(fn)
    def cached(*args: P.args, **kwargs: P.kwargs) -> R:
        key = (*args, _KEYWORDS, *sorted(kwargs.items())) if kwargs else args
        try:
            return results[key]
        except KeyError:
            pass
        with _running.setdefault((cached, key), threading.RLock()):
            if key not in results:
                results[key] = fn(*args, **kwargs)
        _running.pop((cached, key), None)
        return results[key]

    return cached
