"""Runs compiles side by side, as many as its container's limits allow this process."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..once import cancel_with

MEMORY_PER_JOB = 300 << 20
_MEMORY_FOR_TORCH = 512 << 20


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


def default_jobs(mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    cpus = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups(mount, membership, "cpu"):
        if quota := _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            cpus.append(math.ceil(quota[0] / quota[1]))
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups(mount, membership, "memory"):
        memory += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    return max(1, min(*cpus, (min(memory) - _MEMORY_FOR_TORCH) // MEMORY_PER_JOB))


@contextlib.contextmanager
def build_pool(jobs: int) -> Iterator[ThreadPoolExecutor]:
    """Threads suffice, since every compiler is a process. Leaving, as by Ctrl-C, stops the builds that remain."""
    cancelled = threading.Event()
    pool = ThreadPoolExecutor(jobs, initializer=cancel_with, initargs=(cancelled,))
    try:
        yield pool
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
