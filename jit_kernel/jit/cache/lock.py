"""The per-entry build lock. It only saves work: safety comes from renames, so a broken lock is skipped."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from ... import settings
from ...errors import CacheError
from ...once import is_cancelled, no_fork
from .entry import FILE_MODE

log = logging.getLogger("jit_kernel")

_QUIET_WAIT_S = 5.0


def _sign(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, f"pid {os.getpid()} on {socket.gethostname()}".encode(), 0)


def _holder(path: Path) -> str:
    with contextlib.suppress(OSError):
        if signature := path.read_text(errors="replace")[:200]:
            return signature
    return "another process"


def _stop_if_cancelled() -> bool:
    if is_cancelled():
        raise KeyboardInterrupt
    return False


@contextlib.contextmanager
def build_lock(path: Path, title: str) -> Iterator[None]:
    with no_fork:
        import filelock  # installs audit hooks, which a process with a warm cache can do without

    limit = settings.lock_timeout()
    quiet = min(_QUIET_WAIT_S, limit / 2)
    try:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, FILE_MODE))
        # A soft lock would outlive a killed builder. The object is new each time, as an inherited one is unusable.
        lock = filelock.FileLock(path, poll_interval=0.02, fallback_to_soft=False, on_acquired=_sign)
        try:
            lock.acquire(timeout=quiet, cancel_check=_stop_if_cancelled)
        except filelock.Timeout:
            log.warning("waiting for %s, which is building %s (lock %s)", _holder(path), title, path)
            lock.acquire(timeout=limit - quiet, cancel_check=_stop_if_cancelled)
    except filelock.Timeout:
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
