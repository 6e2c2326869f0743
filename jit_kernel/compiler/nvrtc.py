"""Runs each NVRTC compile in a new process. A spare one waits for a few seconds, to serve the next kernel at once.

NVRTC swaps the signal handlers of the process that it runs in, can crash, and cannot be interrupted. It also keeps
state: after one compile with -G, all later ones read their parameters through generic loads, which can be far slower.
"""

import contextlib
import fcntl
import marshal
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import ToolchainError
from ..once import is_cancelled, no_fork
from .diagnostics import was_killed
from .outcome import Compiled, Status

KEEP_IDLE_S = 5.0

_MAIN = Path(__file__).absolute().with_name("nvrtc_main.py")
_POLL_S = 0.1
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class _Died(Exception):
    """The worker has gone without an answer."""


class _DiedIdle(_Died):
    """The worker never read the request."""


def interpreter() -> str:
    """Under uWSGI `sys.executable` is the server, and after an upgrade it may be gone."""
    installed = os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    for path in (sys.executable or "", installed, os.path.realpath("/proc/self/exe")):
        if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
            return path
    if on_path := shutil.which("python3"):
        return on_path
    raise ToolchainError("NVRTC runs in a Python process, but no interpreter was found; put a python3 on PATH")


class _Worker:
    timer: threading.Timer  # while it is idle

    def __init__(self, library: Path) -> None:
        self.library = library
        command = [interpreter(), "-I", "-S", "-B", str(_MAIN), str(library)]
        with no_fork:  # a child forked now would hold the socket open
            ours, theirs = socket.socketpair()
            with ours, theirs:
                # In a session of its own, a terminal's signals do not reach it.
                self.process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/",
                    env=settings.compiler_environment(), start_new_session=True,
                )  # fmt: skip
                # With standard output closed, a print would land in the socket.
                self.socket = socket.socket(fileno=fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, 3))
            self.socket.settimeout(_POLL_S)
            _workers.add(self)

    def ask(self, request: tuple[Any, ...], deadline: float, meanwhile: Callable[[], None]) -> dict[str, Any]:
        unsent, received = marshal.dumps(request, 4), bytearray()
        while len(received) < 8 + int.from_bytes(received[:8], "little"):
            if is_cancelled():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("NVRTC", 0)
            try:
                if unsent:
                    unsent = unsent[self.socket.send(unsent, socket.MSG_NOSIGNAL) :]
                    if not unsent:
                        meanwhile()
                elif more := self.socket.recv(1 << 20):
                    received += more
                else:
                    raise _Died
            except ConnectionError:
                raise _DiedIdle from None
            except TimeoutError as error:
                if error.args != ("timed out",):  # raised by a signal handler of the caller's
                    raise
        return marshal.loads(received[8:])

    def stop(self, *, waits: bool = True) -> None:
        """A process takes some milliseconds to free its memory, for which a first call need not wait."""
        with no_fork:
            _workers.discard(self)
            self.socket.close()
        self.process.kill()
        if not waits:
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, or is out of threads
                threading.Thread(target=self.process.wait, name="jit-kernel NVRTC exit").start()
                return
        self.process.wait()

    def ending(self) -> Compiled:
        """Tells why the process went without an answer."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode or 0
        if -status in _CRASHES and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            advice = "simplify the source, or build with nvcc"
            return Compiled(Status.CRASHED, f"error: NVRTC crashed with {signal.Signals(-status).name}; {advice}")
        return Compiled(Status.KILLED, f"NVRTC ended with status {status}")


# Both are guarded by `no_fork`.
_workers: set[_Worker] = set()
_idle: list[_Worker] = []


def _forget_workers() -> None:
    while _workers:
        worker = _workers.pop()
        worker.socket.close()
        worker.process.returncode = 0  # it is the parent's to wait for
    _idle.clear()


os.register_at_fork(after_in_child=_forget_workers)


def _new(library: Path) -> _Worker:
    try:
        return _Worker(library)
    except OSError as error:
        raise ToolchainError(f"NVRTC's process could not be started: {error}", transient=True) from None


def _take(library: Path) -> _Worker:
    with no_fork:
        worker = next((each for each in reversed(_idle) if each.library == library), None)
        if worker:
            _idle.remove(worker)
            worker.timer.cancel()
    return worker or _new(library)


def _retire(worker: _Worker) -> None:
    with no_fork:
        if worker not in _idle:
            return
        _idle.remove(worker)
    worker.stop()


def _keep(worker: _Worker) -> None:
    worker.timer = timer = threading.Timer(KEEP_IDLE_S, _retire, [worker])
    timer.name, timer.daemon = "jit-kernel NVRTC timer", True
    with no_fork:
        _idle.append(worker)
    try:
        timer.start()
    except RuntimeError:  # the interpreter is shutting down, or is out of threads
        _retire(worker)


def start(library: Path) -> None:
    """Have a process load NVRTC now, while the caller prepares what it is to compile."""
    _keep(_take(library))


def _ask(library: Path, request: tuple[Any, ...], timeout: float) -> dict[str, Any] | Compiled:
    """Returns the reply, or how the process ended. A spare may have been killed, or have lacked what is there now."""

    def start_spare() -> None:
        with contextlib.suppress(ToolchainError):
            start(library)

    for is_spare in (True, False):
        worker, has_replied = _take(library) if is_spare else _new(library), False
        try:
            reply = worker.ask(request, time.monotonic() + timeout, start_spare)
            has_replied = True
        except _Died as death:
            if is_spare and isinstance(death, _DiedIdle):
                continue
            return worker.ending()
        finally:
            worker.stop(waits=not has_replied)
        if "failure" not in reply:
            return reply
    lacks_memory = re.search("map segment|map zero-fill|memory|thread", reply["failure"])
    raise ToolchainError(f"NVRTC could not be loaded: {reply['failure']}", transient=bool(lacks_memory))


def compile_unit(
    library: Path, folder: Path, unit: str, options: Sequence[str], timeout: float, names: Sequence[str] = ()
) -> Compiled:
    """Compile the file `unit` with `folder` as the working directory. Raises `subprocess.TimeoutExpired`.

    `names` are constant expressions that point to kernels. The PTX ends with a comment `name = symbol` for each.
    """
    request = (
        "compile",
        os.fsencode(folder),
        os.fsencode(unit),
        *(list(map(os.fsencode, each)) for each in (options, names)),
    )
    reply = _ask(library, request, timeout)
    if isinstance(reply, Compiled):
        return reply
    log = re.sub(r"(?m)^\./", "", reply["log"].decode(errors="replace"))
    if "cubin" in reply:
        return Compiled(Status.BUILT, log, reply["cubin"], reply["ptx"])
    return Compiled(Status.KILLED if was_killed(log) else Status.REJECTED, log)


def architectures(library: Path) -> list[int]:
    with contextlib.suppress(subprocess.TimeoutExpired):
        reply = _ask(library, ("architectures",), 60)
        if isinstance(reply, dict):
            return reply["numbers"]
    raise ToolchainError(f"{library} did not say which architectures it has", transient=True)
