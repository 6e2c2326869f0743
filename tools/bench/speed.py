"""GPU time over the grid and host time. Workers compile side by side, then measure one at a time."""

import contextlib
import functools
import multiprocessing
import os
import random
import re
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

import jit_kernel as jk

from . import peers, timing
from .cases import CASES, FLOAT8, Arguments, Case


def seeded(case: Case, tokens: int) -> Arguments:
    torch.manual_seed(tokens)
    return case.make(tokens)


def expected(case: Case, tokens: int) -> list[Tensor]:
    case.bind(arguments := seeded(case, tokens), jk.reference)()
    return case.results(arguments)


def _error(got: Tensor, wanted: Tensor) -> float:
    blocks = zip(got.reshape(wanted.shape).chunk(16), wanted.chunk(16), strict=True)
    squares = sum(torch.stack([(a.float() - b.float()).square().sum(), b.float().square().sum()]) for a, b in blocks)
    return (squares[0] / squares[1]).sqrt().item()


def objection(implementation: str, case: Case, tokens: int, wanted: list[Tensor]) -> str | None:
    """Why this implementation is not timed: "" if it has no such op."""
    arguments = seeded(case, tokens)
    try:
        if not (call := peers.bind(implementation, case, arguments)):
            return ""
        returned, results = call(), case.results(arguments)
    except Exception as error:
        without_folders = re.sub(r"/\S+/", "", str(error).strip())
        return f"{type(error).__name__}: {without_folders[:160]}"
    if isinstance(returned, Tensor) and implementation == "SGLang table":  # a new Q, which in our form leads a row
        results[0].flatten(1)[:, : returned.shape[1]] = returned
    elif isinstance(returned, Tensor):
        results[0] = returned
    elif isinstance(returned, tuple) and case.op == "fused_add_layernorm":
        results = list(returned)
    for got, expected in zip(results, wanted, strict=True):
        if not (error := _error(got, expected)) < (0.04 if got.dtype == FLOAT8 else 0.01):
            return f"wrong result, relative error {error:.2g}"
    return None


@torch.inference_mode()
def prepare(name: str, implementation: str) -> None:
    """Trigger every compile. What fails here fails again, and is reported, when it is checked."""
    case = CASES[name]
    with contextlib.suppress(Exception):
        for tokens in case.grid:
            peers.bind(implementation, case, case.make(tokens))()
    torch.cuda.empty_cache()


def _new_shape_microseconds(case: Case) -> float:
    """Our host time for a call whose token count this process has not seen, which Python checks."""
    times = []
    for call in [case.bind(case.make(tokens)) for tokens in range(2, 33)]:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


@torch.inference_mode()
def scale_layouts() -> dict[str, float]:
    """The host time of `quantize_fp8` at token counts that this process has not seen, by the layout of its scales."""
    times: dict[str, list[float]] = {layout: [] for layout in ("row", "column", "column_packed", "ue8m0")}
    for tokens in range(2, 400):
        x = torch.zeros(tokens, 7168, dtype=torch.bfloat16, device="cuda")
        for layout in random.sample(list(times), len(times)):
            start = time.perf_counter()
            jk.quantize_fp8(x, group_size=128, scale_layout=layout)
            times[layout].append((time.perf_counter() - start) * 1e6)
    return {layout: statistics.median(each) for layout, each in times.items()}


def _measure_point(case: Case, tokens: int, implementations: list[str], record: dict[str, Any]) -> None:
    wanted = expected(case, tokens)
    objections = {name: objection(name, case, tokens, wanted) for name in implementations}
    record["not_timed"].update({f"{name} at {tokens}": why for name, why in objections.items() if why})
    moved = case.bytes_per_token * tokens
    sets = [case.make(tokens) for _ in range(timing.buffer_sets(moved))]
    calls = {name: [peers.bind(name, case, each) for each in sets] for name, why in objections.items() if why is None}
    if tokens == 1:
        record["host_us"] = timing.host_microseconds({name: each[0] for name, each in calls.items()})
        record["new_shape_us"] = _new_shape_microseconds(case)
    copies = torch.randint(256, (len(sets), 2, moved // 2), dtype=torch.uint8, device="cuda")
    calls["copy"] = [functools.partial(target.copy_, source) for source, target in copies]
    times = timing.gpu_microseconds({name: timing.capture(each) for name, each in calls.items()})
    for name, microseconds in times.items():
        record["gpu_us"].setdefault(name, {})[str(tokens)] = microseconds


@torch.inference_mode()
def measure(name: str, implementations: list[str]) -> dict[str, Any]:
    case = CASES[name]
    record = {"bytes_per_token": case.bytes_per_token, "aligned_twin": case.aligned_twin, "gpu_us": {}, "not_timed": {}}
    for tokens in case.grid:
        _measure_point(case, tokens, implementations, record)
    torch.cuda.empty_cache()
    return record


def run(names: list[str], implementations: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    count = max(1, min(len(names), len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // (5 << 30)))
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("forkserver")
        pool = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
        # A case stays with one worker, which keeps what torch.compile made. The other builds land in
        # caches on disk, so any worker that is free may do them.
        owners = {name: pool[index % count] for index, name in enumerate(names)}
        on_disk = [name for name in implementations if not name.startswith("torch")]
        builds = deque((name, implementation) for name in names for implementation in on_disk)

        def keep_busy(worker: ProcessPoolExecutor) -> None:
            with contextlib.suppress(IndexError):
                while True:
                    worker.submit(prepare, *builds.popleft()).result()

        start = time.monotonic()
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(keep_busy, pool))
        print(f"built the kernels by {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
        if "torch.compile" in implementations:
            wait([worker.submit(prepare, name, "torch.compile") for name, worker in owners.items()])
        for name, worker in owners.items():
            print(f"timing {name} at {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
            yield name, worker.submit(measure, name, implementations).result()
