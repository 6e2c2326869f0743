"""The per-entry build lock. It only saves work: safety comes from renames, so a broken lock is skipped."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import CacheError
from ..once import is_cancelled, no_fork
from .entry import FILE_MODE

log = logging.getLogger("jit_kernel")

_QUIET_WAIT_S = 5.0


def _signature() -> str:
    return f"pid {os.getpid()} on {socket.gethostname()}"


def _sign(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, _signature().encode(), 0)


def _holder(path: Path) -> str:
    with contextlib.suppress(OSError):
        if signature := path.read_text(errors="replace")[:200]:
            return signature
    return "another process"


def _stop_if_cancelled() -> bool:
    if is_cancelled():
        raise KeyboardInterrupt
    return False


def _new_lock(path: Path, poll_s: float) -> Any:
    with no_fork:
        import filelock  # installs audit hooks, which a process with a warm cache can do without

    os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, FILE_MODE))
    # A soft lock would outlive a killed builder. The object is new each time, as an inherited one is unusable.
    return filelock.FileLock(path, poll_interval=poll_s, fallback_to_soft=False, on_acquired=_sign)


@contextlib.contextmanager
def turn_lock(path: Path) -> Iterator[None]:
    """Takes a lock for work in the background, which waits quietly and for any time."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(_new_lock(path, 0.2).acquire(cancel_check=_stop_if_cancelled))
        yield


@contextlib.contextmanager
def build_lock(path: Path, title: str) -> Iterator[None]:
    limit = settings.lock_timeout()
    quiet = min(_QUIET_WAIT_S, limit / 2)
    try:
        lock = _new_lock(path, 0.02)
        try:
            lock.acquire(timeout=quiet, cancel_check=_stop_if_cancelled)
        except TimeoutError:
            # It is usual to wait for the background builds of a record, or for a thread that precompiles a header.
            level = logging.INFO if settings.prewarm_file() or _holder(path) == _signature() else logging.WARNING
            log.log(level, "waiting for %s, which is building %s (lock %s)", _holder(path), title, path)
            lock.acquire(timeout=limit - quiet, cancel_check=_stop_if_cancelled)
    except TimeoutError:
        raise CacheError(
            f"gave up after {limit:g} s (JIT_KERNEL_LOCK_TIMEOUT) on the lock {path}, "
            f"held by {_holder(path)} to build {title}",
            transient=True,
        ) from None
    except (OSError, NotImplementedError) as error:
        log.info("building %s without a lock: %s", title, error)
        yield
        return
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()
