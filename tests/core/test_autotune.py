"""The autotuner: its choices and its stored results with a scripted clock, and the real thing on a GPU."""

import contextlib
import json

import pytest
import torch

import jit_kernel as jk
from jit_kernel.jit import autotune
from jit_kernel.jit.cache import upkeep
from jit_kernel.jit.cache.store import writable_cache
from jit_kernel.runtime import gpu

from .support import in_processes, only_entry

COSTS = {1: 30.0, 2: 10.0, 4: 20.0}


def script_the_gpu(patch, model="H100", capturing=False):
    """A call takes as long as it says that it does."""
    patch.setattr(gpu, "available", lambda: True)
    patch.setattr(gpu, "index_of", lambda tensor: 0)
    patch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    patch.setattr(torch.cuda, "get_device_name", lambda: model)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    patch.setattr(autotune, "_microseconds", lambda call: call())


def tuned(calls, unrolls=(1, 3, 2, 4), **options):
    """A new one, as in a new process. The config 3 fails, after it has written."""

    @jk.autotune(
        configs=[{"unroll": n} for n in unrolls], **{"key": lambda x: (x.dtype, len(x)), "restore": ["x"]} | options
    )
    def double_(x, *, unroll):
        calls.append(unroll)
        x.mul_(2)
        return COSTS[unroll]

    return double_


def tunes():
    calls = []
    assert tuned(calls)(torch.ones(2)) == 10
    return len(calls) > 1


@pytest.fixture
def scripted(monkeypatch, cache):
    script_the_gpu(monkeypatch)


def test_the_fastest_config_wins_and_arguments_come_out_as_after_one_call(scripted):
    function, x = tuned(calls := []), torch.ones(2)
    assert function(x) == 10 and x.tolist() == [2, 2] and set(calls) == {1, 2, 3, 4}
    calls.clear()
    assert function(x=x) == 10 and calls == [2]
    assert function(torch.ones(3)) == 10 and len(calls) > 2


def test_the_winner_is_kept_by_gpu_model(scripted, monkeypatch):
    assert [tunes(), tunes()] == [True, False]
    [file] = (file for file in only_entry().iterdir() if file.name != "manifest.json")
    assert json.loads(file.read_text()).items() >= {"format": 1, "winner": "[('unroll', 2)]"}.items()
    script_the_gpu(monkeypatch, "H200")
    assert tunes() and len(upkeep.prune(writable_cache(), max_bytes=0)) == 2


def tunes_in_a_rank():
    with pytest.MonkeyPatch.context() as patch:
        script_the_gpu(patch)
        return tunes()


def test_one_of_many_ranks_tunes(cache):
    assert sum(in_processes(tunes_in_a_rank, [()] * 4)) == 1


@pytest.mark.parametrize("why", ["capture", "no compile"])
def test_where_it_must_not_tune_the_stored_winner_serves_or_the_first_config(scripted, monkeypatch, why):
    tunes()
    script_the_gpu(monkeypatch, capturing=why == "capture")
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", str(int(why != "capture")))
    function = tuned(calls := [])
    function(torch.ones(2)), function(torch.ones(5))
    assert calls == [2, 1]


def test_a_damaged_result_is_tuned_again_with_a_warning(scripted, caplog):
    tunes()
    [file] = (file for file in only_entry().iterdir() if file.name != "manifest.json")
    file.write_text(file.read_text().replace("'unroll', 2", "'unroll', 4"))
    assert upkeep.damage(only_entry())
    assert [tunes(), tunes()] == [True, False] and "ignoring the tuning result" in caplog.text


def test_if_every_config_fails_the_error_comes_through(scripted):
    with pytest.raises(KeyError):
        tuned([], unrolls=[3, 5])(x := torch.ones(2))
    assert x.tolist() == [1, 1]


def test_off_the_gpu_the_first_config_serves(cache):
    assert tuned([])(torch.ones(2)) == 30 and not cache.exists()


def test_bad_uses(scripted):
    for options, words in (
        ({"unrolls": []}, "at least one"),
        ({"restore": ["y"]}, "restore must name"),
        ({"restore": "x"}, "list"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            tuned([], **options)
    for key in (lambda x: x, lambda x: object()):
        with pytest.raises(TypeError, match="the key must be made of"):
            tuned([], key=key)(torch.ones(2))


@pytest.mark.gpu
def test_on_a_gpu_inside_a_custom_op(cache):
    source = """__global__ void slow(float* x) {
      for (long long start = clock64(); clock64() - start < JIT_CYCLES;);
      x[0] += 1, x[1] = JIT_CYCLES;
    }"""
    kernel = jk.Kernel("slow", source=source, axes={"cycles": [200000, 1000, 50000]})

    @jk.register_custom_op(op_name="tests::tuned", mutates_args=["x"])
    @jk.autotune(configs=[{"cycles": n} for n in (200000, 7, 1000, 50000)], key=lambda x: x.device, restore=["x"])
    def step(x: torch.Tensor, *, cycles: int) -> None:
        kernel[1, 1](x, cycles=cycles)

    x = torch.zeros(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(x)
    graph.replay()
    assert x.tolist() == [1, 200000]
    torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    assert x.tolist() == [2, 1000]
