"""The first call in a new process, with an empty cache and then a warm one."""

import contextlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from jit_kernel.ops.machinery.op import OPS

from . import baseline, peers, timing
from .cases import CASES
from .processes import in_new_process

_AT_A_TIME = 4
# FlashInfer's norms are one module that takes over a minute to build, so it is never the quickest there.
_RIVALS = {"qk_norm_rope": ["SGLang table"], "rmsnorm": ["SGLang"]}


def _time_first_call(implementation: str, name: str, cache: str) -> float | None:
    os.environ.update({variable: cache for variable in peers.CACHE_VARIABLES}, JIT_KERNEL_READONLY_CACHE_DIRS="")
    with torch.inference_mode():
        # Imports and the CUDA context are made before the clock starts.
        if not (call := peers.bind(implementation, CASES[name], CASES[name].make(64))):
            return None
        return timing.first_call(call)[0]


def _cold_and_warm(implementation: str, name: str) -> dict[str, float]:
    times = {}
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold_s", "warm_s"):
            with contextlib.suppress(Exception):  # a peer that fails is left out
                times[state] = in_new_process(_time_first_call, implementation, name, cache)
            if times.get(state) is None:
                return {}
    return times


def run(names: list[str], implementations: list[str]) -> dict[str, Any]:
    """Ours for one case of each op. The peers, whose builds are long, for one case of each of our kernels."""
    by_op = {CASES[name].op: name for name in reversed(names)}
    by_kernel = {OPS[CASES[name].op].kernel.name: name for name in reversed(names)}
    jobs = []
    for name in (name for name in names if name in by_kernel.values()):
        rivals = _RIVALS.get(OPS[CASES[name].op].kernel.name, ["FlashInfer", "SGLang"])
        jobs += [(rival, name) for rival in rivals if rival in implementations]
    jobs.sort()  # the longest builds first
    ours = [name for name in implementations if name in (peers.OURS, baseline.NAME)]
    jobs += [(version, name) for name in names if name in by_op.values() for version in ours]
    records: dict[str, Any] = {}
    with ThreadPoolExecutor(max(1, min(_AT_A_TIME, len(os.sched_getaffinity(0)) // 4))) as pool:
        for (implementation, name), times in zip(jobs, pool.map(lambda job: _cold_and_warm(*job), jobs), strict=True):
            record = records.setdefault(name, {"kernel": OPS[CASES[name].op].kernel.name, "times": {}})
            if times:
                record["times"][implementation] = times
    return {name: records[name] for name in names if name in records}
