"""`bench`: how long a call takes on the GPU and on the host."""

import inspect
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch

from ..once import cache_once
from ..torch_bridge import gpu
from ..torch_bridge.timer import gpu_microseconds
from ..torch_bridge.walk import tensors_in

Call = Callable[[], object]

_CALLS_PER_GRAPH, _ROUNDS = 16, 7
_COPIED_BYTES = 1 << 29


@dataclass(frozen=True)
class Timing:
    gpu_microseconds: float
    host_microseconds: float
    bytes_per_second: float | None
    share_of_copy_rate: float | None
    flops_per_second: float | None

    def __str__(self) -> str:
        parts = [f"{self.gpu_microseconds:.2f} µs on the GPU", f"{self.host_microseconds:.2f} µs on the host"]
        if self.bytes_per_second is not None:
            parts.append(f"{self.bytes_per_second / 1e9:.0f} GB/s ({self.share_of_copy_rate:.0%} of the copy rate)")
        if self.flops_per_second is not None:
            parts.append(f"{self.flops_per_second / 1e12:.3g} TFLOP/s")
        return ", ".join(parts)

    __repr__ = __str__


def _captured(count: int, *calls: Call) -> torch.cuda.CUDAGraph:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        for call in calls * count:
            call()
    return graph


def _cold_microseconds(call: Call) -> float:
    """Times what a call adds to a graph that empties L2 before it. Reading does that, and leaves nothing dirty."""
    size = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    sweep, total = torch.zeros(3 * size // 4, device="cuda"), torch.zeros((), device="cuda")

    def evict() -> None:
        torch.sum(sweep, 0, out=total)

    evict()
    both, alone = _captured(_CALLS_PER_GRAPH, evict, call), _captured(_CALLS_PER_GRAPH, evict)
    added = [gpu_microseconds(both.replay) - gpu_microseconds(alone.replay) for _ in range(1 + _ROUNDS)]
    return max(statistics.median(added[1:]) / _CALLS_PER_GRAPH, 0.0)


def host_microseconds(call: Call, repeats: int) -> float:
    """Returns the mean of calls back to back, too few to fill the GPU's queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in itertools.repeat(None, repeats):
        call()
    return (time.perf_counter() - start) / repeats * 1e6


@cache_once
def copy_rate(device: int) -> float:
    """Measures the bytes that a large copy reads and writes each second."""
    size = min(_COPIED_BYTES, torch.cuda.mem_get_info(device)[0] // 4 & -256)
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    return 2 * size / min(gpu_microseconds(lambda: target.copy_(source)) for _ in range(_ROUNDS)) * 1e6


def _device_of(call: Call) -> int:
    """Runs it, which may compile or tune, and finds the GPU that it uses by the tensors that it holds or gives."""
    result, function = call(), getattr(call, "func", call)
    held = [result, getattr(function, "__self__", None), *getattr(call, "args", ())]
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        held += [*names.nonlocals.values(), *names.globals.values()]
    found = {each.get_device() for each in tensors_in(held) if each.is_cuda}
    current = torch.cuda.current_device()
    if len(found) > 1 and current not in found:
        raise ValueError(f"the call has tensors on GPUs {sorted(found)}; choose one with torch.cuda.device()")
    return found.pop() if len(found) == 1 else current


def bench(call: Call, *, bytes: float | None = None, flops: float | None = None) -> Timing:
    """Time `call()` on its tensors' GPU, under a CUDA graph and with a cold L2, and time it on the host.

    Args:
        call: It runs a few hundred times.
        bytes: Those that one call reads and writes.
        flops: The operations of one call.

    Example:
        >>> print(testing.bench(x.neg_, bytes=2 * x.nbytes))
    """
    if not callable(call):
        raise TypeError(f"bench takes a function of no arguments, such as lambda: op(x), got {type(call).__name__}")
    for name, amount in (("bytes", bytes), ("flops", flops)):
        if amount is not None and (
            isinstance(amount, bool) or not isinstance(amount, Real) or not 0 < amount < math.inf
        ):
            raise ValueError(f"{name} must be a positive number, got {amount!r}")
    gpu.device_index("cuda")  # raises if there is none
    with torch.cuda.device(device := _device_of(call)):
        repeats = max(2, min(100, int(2e4 / max(gpu_microseconds(call, head_start_cycles=0), 1))))
        host = statistics.median(host_microseconds(call, repeats) for _ in range(_ROUNDS))
        microseconds = _cold_microseconds(call)
        per_second = 1e6 / microseconds if microseconds else math.inf
        rate = None if bytes is None else bytes * per_second
        share = None if rate is None else rate / copy_rate(device)
    return Timing(microseconds, host, rate, share, None if flops is None else flops * per_second)
