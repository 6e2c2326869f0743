"""Runs compiles side by side, as many as its container's limits allow this process."""

import contextlib
import itertools
import math
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .. import settings
from ..compiler.build import UNITS_AT_A_TIME
from ..once import cancel_with, cancelling_events, is_cancelled
from ..specs.spec import LibrarySpec, RuntimeSpec, Spec

S = TypeVar("S")
T = TypeVar("T")

# The peaks of one compiler on heavy headers, such as cub's.
_MEMORY_FOR_NVRTC, _MEMORY_FOR_CXX, _MEMORY_FOR_NVCC = 300 << 20, 500 << 20, 1500 << 20
_MEMORY_FOR_TORCH = 512 << 20


def memory_for(spec: Spec) -> int:
    """Returns the bytes of memory to plan for one build."""
    if isinstance(spec, RuntimeSpec) or not isinstance(spec, LibrarySpec):
        return _MEMORY_FOR_NVCC if (spec.compiler or settings.compiler()) == "nvcc" else _MEMORY_FOR_NVRTC
    cuda, cpp = len(spec.cuda), len(spec.cpp)
    if spec.header_only:  # one unit of each kind
        cuda, cpp = min(cuda, 1), min(cpp, 1)
    return sum(([_MEMORY_FOR_NVCC] * cuda + [_MEMORY_FOR_CXX] * cpp)[:UNITS_AT_A_TIME])


def _groups(mount: Path, membership: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its parents, in either version of the hierarchy."""
    lines = []
    with contextlib.suppress(OSError):
        lines = membership.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / (controller if controllers else "") / part for part in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """The positive numbers in the files; empty if there is no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for file in files for word in (group / file).read_text().split()]
        if min(numbers) > 0:
            return numbers
    return []


def default_jobs(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup"), *, specs: Iterable[Spec] = ()
) -> int:
    """Counts how many builds fit even if the largest of these run together."""
    cpus = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups(mount, membership, "cpu"):
        if quota := _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            cpus.append(math.ceil(quota[0] / quota[1]))
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups(mount, membership, "memory"):
        memory += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    needs = itertools.chain(sorted(map(memory_for, specs), reverse=True), itertools.repeat(_MEMORY_FOR_NVRTC))
    totals = itertools.accumulate(itertools.islice(needs, min(cpus)))
    return max(1, sum(total <= min(memory) - _MEMORY_FOR_TORCH for total in totals))


def side_by_side(build: Callable[[S], T], specs: Sequence[S], jobs: int | None = None) -> Iterator[T]:
    """The results as they finish. Leaving early, as by Ctrl-C, stops the builds that remain.

    Threads suffice, since every compiler is a process. They are plain ones, because an executor refuses work once the
    main thread has ended.
    """
    waiting, cancelled, of_caller = iter(specs), threading.Event(), cancelling_events()
    finished: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        cancel_with(cancelled, *of_caller)
        for spec in itertools.takewhile(lambda _: not is_cancelled(), waiting):
            try:
                finished.put((build(spec), None))
            except BaseException as error:
                finished.put((None, error))
        if is_cancelled():
            finished.put((None, KeyboardInterrupt()))

    threads = []
    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, or is out of threads
            for _ in range(min(jobs or default_jobs(specs=[s for s in specs if isinstance(s, Spec)]), len(specs))):
                thread = threading.Thread(target=work, name="jit-kernel build")
                thread.start()
                threads.append(thread)
        for spec in specs:
            result, error = finished.get() if threads else (build(spec), None)
            if error:
                raise error
            yield result
    finally:
        cancelled.set()
        for thread in threads:
            thread.join()
