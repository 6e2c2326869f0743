"""Times work on the GPU with events."""

from collections.abc import Callable

import torch

from .torch_internals import sleep_on_gpu


def gpu_microseconds(call: Callable[[], object], head_start_cycles: int = 1_000_000) -> float:
    """The GPU first sleeps for that many cycles, so that it does not wait for the host to queue the call."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    sleep_on_gpu(head_start_cycles)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
