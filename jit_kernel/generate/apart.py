"""Runs a recording or a capture in a thread of its own.

Both switch on state that must be switched off again, such as a dispatch mode. Python runs signal handlers only in the
main thread, and an exception from one can land between any two lines there.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..once import cancel_with
from .tape import PassingFailure

T = TypeVar("T")


def run_apart(work: Callable[[], T], device: torch.device) -> T:
    """Runs `work` with no gradients on the caller's stream, and waits for it. An interrupt cancels it."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    cancelled, done = threading.Event(), threading.Lock()
    outcome: dict[str, Any] = {}

    def run() -> None:
        cancel_with(cancelled)
        try:
            if stream:
                torch.cuda.set_device(device)
                torch.cuda.set_stream(stream)
                stream.query()  # which gives this thread the device's context
            with torch.no_grad():
                outcome["result"] = work()
        except BaseException as error:
            outcome["error"] = error
        finally:
            done.release()

    done.acquire()
    thread = threading.Thread(target=run, name="jit-kernel recording")
    try:
        try:
            thread.start()
        except RuntimeError as error:  # the interpreter is shutting down, or is out of threads
            if thread.ident is not None:  # a signal handler's
                raise
            raise PassingFailure(f"no thread can be started to trace a step ({error})") from None
        done.acquire()
    finally:
        cancelled.set()
        with contextlib.suppress(RuntimeError):  # it never started
            thread.join()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]
