"""Streams, threads, devices, PDL and allocation."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import jit_kernel as jk

from .harness import NAMES, Call, names_op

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


def test_runs_from_fresh_threads(name):
    wanted = Call(name, 0, "cuda").run()
    calls = [Call(name, 0, "cuda") for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Call.run, calls))
    assert all(call.same_as(wanted) for call in calls)


@pytest.fixture(scope="module")
def green_context():
    """A context of the fewest SMs that the driver will split off, and a stream of it."""
    driver, count, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(1), ctypes.c_void_p()
    whole, part, description, green, context = (
        *(ctypes.create_string_buffer(1024) for _ in range(2)),
        *(ctypes.c_void_p() for _ in range(3)),
    )
    device, sms, ignore_clusters, own_default_stream = torch.cuda.current_device(), 1, 1, 1
    torch.cuda.synchronize()
    assert driver.cuDeviceGetDevResource(device, whole, sms) == 0
    assert driver.cuDevSmResourceSplitByCount(part, ctypes.byref(count), whole, None, ignore_clusters, 2) == 0
    assert driver.cuDevResourceGenerateDesc(ctypes.byref(description), part, 1) == 0
    assert driver.cuGreenCtxCreate(ctypes.byref(green), description, device, own_default_stream) == 0
    assert driver.cuCtxFromGreenCtx(ctypes.byref(context), green) == 0
    assert driver.cuGreenCtxStreamCreate(ctypes.byref(stream), green, 1, 0) == 0
    return driver, context, torch.cuda.ExternalStream(stream.value)


@pytest.mark.parametrize("how", ["current", "stream", "graph"])
def test_the_same_bits_in_a_green_context_of_two_sms(name, green_context, how):
    driver, context, stream = green_context
    case = {"width": 8192} if name.endswith(("norm", "norm_quant")) else None  # wide enough for a cluster
    wanted, call = Call(name, 0, "cuda", case=case).run(), Call(name, 0, "cuda", case=case)
    torch.cuda.synchronize()
    if how == "current":
        assert driver.cuCtxPushCurrent_v2(context) == 0
        try:
            call.run()
            assert driver.cuCtxSynchronize() == 0
        finally:
            driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    elif how == "stream":
        with torch.cuda.stream(stream):
            call.run()
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            call.run()
        with torch.cuda.stream(stream):
            graph.replay()
    stream.synchronize()
    assert call.same_as(wanted)


def test_a_profile_says_which_op_ran(name):
    call = Call(name, 0, "cuda").run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call.run()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.name.startswith("jk_")]
    assert names and all(names_op(entry, name) for entry in names)


def test_runs_on_a_device_that_is_not_current(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    Call(name, 0, "cuda:1").check()
    assert torch.cuda.current_device() == 0


def test_allocates_nothing(name):
    Call(name, 0, "cuda", "permuted").run()  # a first call may look at a table's values
    call = Call(name, 0, "cuda", "permuted")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    call.run()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize("enable_pdl", [True, False])
def test_waits_for_a_kernel_that_signals_early(name, enable_pdl):
    if not jk.is_arch_support_pdl():
        pytest.skip("needs sm_90 or later")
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
