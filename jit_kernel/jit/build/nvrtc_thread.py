"""Runs NVRTC inside this process, which halves the first call of a small kernel."""

import os
import subprocess
import threading
import time
from collections.abc import Sequence

from ...once import is_cancelled
from . import nvrtc_main

_running: set[threading.Thread] = set()
_forked_during_a_compile = False


def _after_fork() -> None:
    global _forked_during_a_compile
    _forked_during_a_compile |= bool(_running)


os.register_at_fork(after_in_child=_after_fork)


def is_usable() -> bool:
    """False if NVRTC's locks may be held by a thread that this process does not have."""
    return not _forked_during_a_compile


def run(arguments: Sequence[str], timeout: float) -> tuple[int, str]:
    """Like `process.run`. A thread cannot be stopped, so one that is out of time or interrupted is left behind."""
    results: list[tuple[int, bytes]] = []

    def compile_file() -> None:
        try:
            results.append(nvrtc_main.compile_file(*arguments))
        except OSError as error:
            results.append((1, f"error: {error}".encode()))
        finally:
            _running.discard(thread)

    _running.add(thread := threading.Thread(target=compile_file, name="jit-kernel NVRTC", daemon=True))
    thread.start()
    deadline = time.monotonic() + timeout
    while not results:
        thread.join(0.1)
        if is_cancelled():
            raise KeyboardInterrupt
        if time.monotonic() > deadline and not results:
            raise subprocess.TimeoutExpired("NVRTC", timeout)
    return results[0][0], results[0][1].decode(errors="replace")
