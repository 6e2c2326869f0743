"""The clocks. Rivals take turns over several rounds, so that drift falls on all alike."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jit_kernel import testing
from jit_kernel.torch_bridge import timer

CALLS_PER_GRAPH = 24
_ROTATED_BYTES = 300e6
_ROUNDS = 3

Call = Callable[[], Any]


def buffer_sets(moved_bytes: int) -> int:
    """Enough that no call finds its data in L2, unless 24 sets still fit there."""
    return next((sets for sets in (2, 3, 4, 6, 8, 12) if sets * moved_bytes >= _ROTATED_BYTES), CALLS_PER_GRAPH)


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph, results = torch.cuda.CUDAGraph(), [None] * len(calls)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for index in range(CALLS_PER_GRAPH):
                # Holding a result makes an implementation that allocates rotate its outputs too.
                results[index % len(calls)] = calls[index % len(calls)]()
        finally:
            graph.capture_end()
    return graph


def replay_microseconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """The mean of some replays back to back, after one to warm up."""
    graph.replay()
    return timer.gpu_microseconds(lambda: [graph.replay() for _ in range(replays)], head_start_cycles=0) / replays


def _replay_times(graph: torch.cuda.CUDAGraph, replays: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    torch.cuda._sleep(40_000 * replays)  # lets the host get ahead of the GPU
    graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 / CALLS_PER_GRAPH for start, end in itertools.pairwise(events)]


def gpu_microseconds(graphs: dict[str, torch.cuda.CUDAGraph]) -> dict[str, float]:
    first = {name: _replay_times(graph, 1)[0] for name, graph in graphs.items()}
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(_ROUNDS):
        for name, graph in graphs.items():
            if first[name] < 1500:  # else one replay is long enough
                times[name] += _replay_times(graph, max(1, min(20, int(200 / first[name]))))
    return {name: statistics.median(times[name] or [first[name]]) for name in graphs}


def seconds(call: Call, calls: int = 1) -> float:
    """Of calls back to back, as in a sampling loop."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def first_call(call: Call) -> tuple[float, Any]:
    """The seconds until its kernels have ended, and its result."""
    gc.collect()  # a full collection takes about 0.1 s, and would fall on whichever rival it is due in
    results = []
    return seconds(lambda: results.append(call())), results[0]


def host_microseconds(calls: dict[str, Call], repeats: int = 300) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            times[name].append(testing.timing.host_microseconds(call, repeats))
    return {name: statistics.median(values) for name, values in times.items()}
