"""Runs a tool with a time limit, leaving none of its children behind."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .. import settings
from ..once import no_fork


def _kill_session(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    # ninja gives each command a process group of its own, so only the session ties them together.
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader:
                os.killpg(os.getpgid(int(entry.name)), signal.SIGKILL)


def run(command: Sequence[str], timeout: float, cwd: Path | None = None) -> tuple[int, str]:
    """Return the exit status and all output. Raises `subprocess.TimeoutExpired`."""
    environment = settings.compiler_environment()
    if cwd:
        environment["TMPDIR"] = "."
    with no_fork:  # a child forked now would hold the pipes open
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    with process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except BaseException:
            _kill_session(process.pid)
            raise
    return process.returncode, output.decode(errors="replace")
