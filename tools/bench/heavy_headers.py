"""Warm loads of `load_jit` modules whose own include path holds a large library. Needs nvcc, but no GPU."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jit_kernel.compiler import toolchain

_VARIANTS = 3
_LOAD = """
import json, sys, time, jit_kernel as jk
header, folder, *variants = sys.argv[1:]
times = []
for variant in variants:
    start = time.perf_counter()
    source = f"#include <{header}>\\nint answer() {{ return ANSWER; }}"
    options = dict(extra_include_paths=[folder], extra_cuda_cflags=[f"-DANSWER={variant}"], arch=90)
    module = jk.load_jit("heavy", cuda_sources=[source], cuda_wrappers=[("answer", "answer")], **options)
    assert module.answer() == int(variant)
    times.append((time.perf_counter() - start) * 1e3)
print(json.dumps(times))
"""


def _libraries() -> dict[str, tuple[str, Path]]:
    """cub comes with the toolkit, and CuTe inside FlashInfer's wheel."""
    folders = [path for root in toolchain.find_cuda("90", "nvcc").include_dirs for path in (root / "cccl", root)]
    if flashinfer := importlib.util.find_spec("flashinfer"):
        folders.append(Path(flashinfer.origin).parent / "data" / "cutlass" / "include")
    headers = {"cub": "cub/cub.cuh", "CuTe": "cute/tensor.hpp"}
    return {
        name: (header, folder) for name, header in headers.items() for folder in folders if (folder / header).exists()
    }


def run() -> dict[str, dict[str, float]]:
    libraries, records = _libraries(), {}
    with tempfile.TemporaryDirectory() as cache:

        def load(name: str, *variants: int) -> list[float]:
            command = [sys.executable, "-c", _LOAD, *map(str, (*libraries[name], *variants))]
            return json.loads(subprocess.check_output(command, env={**os.environ, "JIT_KERNEL_CACHE_DIR": cache}))

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda job: load(*job), [(name, n) for name in libraries for n in range(_VARIANTS)]))
        for name in libraries:
            first, *further = map(
                statistics.median, zip(*(load(name, *range(_VARIANTS)) for _ in range(3)), strict=True)
            )
            records[name] = {"first_ms": first, "further_ms": max(further)}
    return records
