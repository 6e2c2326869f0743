"""Streams, threads, devices, dependent launch and allocation."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops import dispatch

from .harness import NAMES, Call

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", NAMES)]
HERE = Path(__file__).parent


def test_runs_on_the_current_stream_without_waiting(name):
    wanted = Call(name, 0, "cuda").run()
    call, side = Call(name, 0, "cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        call.run()
    assert call.maker.unchanged_except()  # read on the default stream, while the side stream still sleeps
    side.synchronize()
    assert call.same_as(wanted)


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_runs_from_fresh_threads(name):
    wanted = Call(name, 0, "cuda").run()
    calls = [Call(name, 0, "cuda") for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Call.run, calls))
    assert all(call.same_as(wanted) for call in calls)


def test_runs_when_another_context_is_current(name):
    """As with tensors on a device that is not the current one, but needing only one GPU."""
    wanted, call = Call(name, 0, "cuda").run(), Call(name, 0, "cuda")
    driver, other = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuCtxCreate_v2(ctypes.byref(other), 0, torch.cuda.current_device()) == 0
    try:
        call.run()
        assert current_context() == other.value
    finally:
        driver.cuCtxDestroy_v2(other)
    assert call.same_as(wanted)


def test_runs_on_a_device_that_is_not_current(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    Call(name, 0, "cuda:1").check()
    assert torch.cuda.current_device() == 0


def test_allocates_nothing(name):
    call = Call(name, 0, "cuda", "permuted")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    call.run()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_a_second_call_skips_the_python_checks(name, monkeypatch):
    wanted = Call(name, 0, "cuda").run()
    monkeypatch.delattr(dispatch, "validate")
    assert Call(name, 0, "cuda").run().same_as(wanted)


@pytest.mark.parametrize("enable_pdl", [True, False])
def test_waits_for_a_kernel_that_signals_early(name, enable_pdl):
    module = jk.load_jit(
        "late_write", device_files=[HERE / "late_write.cuh"], cpp_files=[HERE / "late_write.cc"], header_only=False
    )
    arena = torch.zeros(2 << 20, dtype=torch.uint8, device="cuda")
    call = Call(name, 3, "cuda", tokens=2, arena=arena)
    inputs = arena.clone()
    call.check()
    wanted, mismatches = arena.clone(), torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        arena.zero_()
        module.late_write(inputs, arena)
        call.run(enable_pdl=enable_pdl)
        mismatches += (arena != wanted).sum()
    for _ in range(1000):
        graph.replay()
    assert mismatches.item() == 0
