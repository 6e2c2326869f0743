"""JIT_KERNEL_PREWARM: builds what a record lists while the program starts.

Of the processes that share a cache on one machine, one at a time works through the record, with as many jobs as the
container allows. So ranks together stay within its limits, and another carries on if that one ends early.
"""

import atexit
import contextlib
import hashlib
import logging
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from .. import settings
from ..cache.entry import format_of
from ..cache.lock import turn_lock
from ..cache.store import writable_cache
from ..errors import CacheError, JitKernelError
from ..loader.jobs import default_jobs, side_by_side
from ..loader.resolve import is_cached, resolve
from ..once import cancel_with
from ..specs.spec import Spec
from .replay import recorded_specs

log = logging.getLogger("jit_kernel")

_TIDYING_S = 2.0  # at exit, for stopped builds to remove their folders


def _is_missing(spec: Spec) -> bool:
    with contextlib.suppress(JitKernelError, OSError, ValueError):  # its build then says what is wrong
        return not is_cached(spec)
    return True


def _build(spec: Spec) -> str | None:
    """Returns what went wrong."""
    try:
        resolve(spec, load=False, split_compile=False)
    except (JitKernelError, OSError, ValueError) as error:
        return f"{spec.title}: {str(error).splitlines()[0]}"
    return None


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    store = writable_cache().store(format_of("kernel"))
    store.create()
    with turn_lock(store.lock_file(f"prewarm-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:32]}")):
        yield


def _prewarm(record: Path, stopped: threading.Event) -> None:
    cancel_with(stopped)
    try:
        if settings.no_compile() or (
            record == settings.record_file() and not (record.exists() and record.stat().st_size)
        ):
            return
        if specs := [spec for spec in recorded_specs(record, ()) if _is_missing(spec)]:
            with _turn():
                jobs = max(1, default_jobs(specs=specs) - 1)  # one is left for a module that the program waits for
                if failures := list(filter(None, side_by_side(_build, specs, jobs))):
                    raise ValueError(f"{len(failures)} of its builds failed; the first is {failures[0]}")
    except KeyboardInterrupt:  # how a cancelled build ends
        pass
    except Exception as error:
        if not stopped.is_set():
            log.warning("JIT_KERNEL_PREWARM=%s: %s", record, error)


def start() -> None:
    """Never waits, and never raises."""
    try:
        record = settings.prewarm_file()
        if not record:
            return
        stopped = threading.Event()
        thread = threading.Thread(target=_prewarm, args=(record, stopped), name="jit-kernel prewarm", daemon=True)
        thread.start()
    except (CacheError, RuntimeError) as error:
        return log.warning("JIT_KERNEL_PREWARM: %s", error)

    @atexit.register
    def stop() -> None:
        stopped.set()
        thread.join(_TIDYING_S)
