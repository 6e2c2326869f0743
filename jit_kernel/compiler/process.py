"""Runs a tool with a time limit, leaving none of its children behind, even if this process is killed."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from .. import settings
from ..once import is_cancelled, no_fork

# Standard input is a pipe that only we hold open. It ends when we do, and the tool's process group is then
# told to stop. A library must not install signal handlers, and SIGKILL would skip them.
_WITH_LIFELINE = (
    "/bin/sh",
    "-c",
    'exec 3<&0 </dev/null; (read _ <&3; kill 0) >/dev/null 2>&1 & "$@" 3<&-; status=$?; kill $!; wait; exit $status',
    "sh",
)
_POLL_S = 0.1

_lifelines: set[int] = set()


def _close_lifelines() -> None:
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_close_lifelines)


def _kill_session(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    # ninja gives each command a process group of its own, so only the session ties them together.
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader:
                os.killpg(os.getpgid(int(entry.name)), signal.SIGKILL)


def _wait(process: subprocess.Popen[bytes], timeout: float) -> bytes:
    deadline = time.monotonic() + timeout
    while not is_cancelled():
        try:
            return process.communicate(timeout=_POLL_S)[0]
        except subprocess.TimeoutExpired:
            if time.monotonic() > deadline:
                raise
    raise KeyboardInterrupt


def run(command: Sequence[str], timeout: float, cwd: Path | None = None) -> tuple[int, str]:
    """Return the exit status, which is always 0 where SIGCHLD is ignored, and all output.

    Raises `subprocess.TimeoutExpired`.
    """
    environment = settings.compiler_environment()
    if cwd:
        environment["TMPDIR"] = "."
    shell = _WITH_LIFELINE if os.path.exists(_WITH_LIFELINE[0]) else ()  # a distroless image has none
    with contextlib.ExitStack() as stack:
        with no_fork:  # a child forked now would hold the pipes open
            theirs, ours = os.pipe()
            _lifelines.add(ours)
            stack.callback(os.close, ours)
            stack.callback(_lifelines.discard, ours)
            with open(theirs, "rb") as lifeline:
                process = subprocess.Popen(
                    [*shell, *command],
                    cwd=cwd,
                    env=environment,
                    stdin=lifeline,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        stack.enter_context(process)
        try:
            output = _wait(process, timeout)
        except BaseException:
            _kill_session(process.pid)
            raise
    return process.returncode, output.decode(errors="replace")
