"""The loader's own costs: prewarm, warm loads and import. Needs no GPU."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from jit_kernel.cache.store import Cache
from jit_kernel.loader.jobs import default_jobs

from . import baseline

_PREWARM = [sys.executable, "-m", "jit_kernel", "prewarm", "--arch", "90", "--json"]
_IMPORT_AND_LOAD = """
import statistics, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import jit_kernel
end = time.perf_counter()
loads = []
for kernel in jit_kernel.kernels.template.KERNELS.values():
    for variant in kernel.variants()[:8]:
        before = time.perf_counter()
        jit_kernel.loader.resolve.load(kernel._spec("90", variant))
        loads.append(time.perf_counter() - before)
print(statistics.median(loads) * 1e3, (end - middle) / (middle - start))
"""


def _with_cache(cache: str) -> dict[str, str]:
    return {**os.environ, "JIT_KERNEL_CACHE_DIR": cache, "JIT_KERNEL_READONLY_CACHE_DIRS": ""}


def _import_and_load(cache: str) -> list[float]:
    environment = _with_cache(cache) | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has bytecode
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORT_AND_LOAD], env=environment) for _ in range(3)]
    return [statistics.median(map(float, column)) for column in zip(*map(bytes.split, runs), strict=True)]


def _peak_job_megabytes() -> float:
    """A job is a shell and its compiler, which share a session and work in the cache."""
    peak = 0
    with tempfile.TemporaryDirectory() as cache:
        largest = ["qk_norm_rope", "--head-dim", "512", "--dtype", "float16"]
        with subprocess.Popen([*_PREWARM, *largest], env=_with_cache(cache), stdout=subprocess.DEVNULL) as prewarm:
            while prewarm.poll() is None:
                pages: Counter[int] = Counter()
                for process in Path("/proc").glob("[0-9]*"):
                    with contextlib.suppress(OSError):
                        # Until it executes the shell, a new child shows its parent's memory.
                        started = b"prewarm" not in (process / "cmdline").read_bytes()
                        if started and os.readlink(process / "cwd").startswith(cache):
                            pages[os.getsid(int(process.name))] += int((process / "statm").read_text().split()[1])
                peak = max([peak, *pages.values()])
                time.sleep(0.005)
    return peak * os.sysconf("SC_PAGE_SIZE") / 1e6


def _prewarm(package: str, cache: str) -> tuple[int, float]:
    start = time.perf_counter()
    printed = subprocess.check_output(
        [package if word == "jit_kernel" else word for word in _PREWARM], env=_with_cache(cache)
    )
    return len(json.loads(printed)["variants"]), time.perf_counter() - start


def run() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        variants, seconds = _prewarm("jit_kernel", cache)
        load_ms, import_share = _import_and_load(cache)
        for entry in Cache(Path(cache)).entries():
            for copy in range(9):
                shutil.copytree(entry, entry.with_name(f"copy{copy}_{entry.name}"))
        crowded_load_ms, _ = _import_and_load(cache)
    before = {}
    if baseline.is_installed():
        with tempfile.TemporaryDirectory() as cache:
            before["baseline_variants"], before["baseline_prewarm_s"] = _prewarm(baseline.PACKAGE, cache)
    return {
        **before,
        "variants": variants,
        "jobs": default_jobs(),
        "prewarm_s": seconds,
        "job_mb": _peak_job_megabytes(),
        "load_ms": load_ms,
        "crowded_load_ms": crowded_load_ms,
        "import_share": import_share,
    }
