"""The autotuner: its choices and its stored results with a scripted clock, and the real thing on a GPU."""

import contextlib
import ctypes
import json
from types import SimpleNamespace

import numpy
import pytest
import torch

import jit_kernel as jk
from jit_kernel.cache import upkeep
from jit_kernel.cache.store import writable_cache
from jit_kernel.kernels.autotune import journal, tuner

from .support import in_processes, only_entry

COSTS = {1: 30.0, 2: 10.0, 4: 20.0}


def script_the_gpu(patch, model="H100", capturing=False):
    """A call takes as long as it says that it does."""
    patch.setattr(tuner, "gpu", SimpleNamespace(available=lambda: True, index_of=lambda tensor: 0, EMULATED=()))
    patch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    patch.setattr(torch.cuda, "get_device_name", lambda: model)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    patch.setattr(tuner, "gpu_microseconds", lambda call: call())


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


def tune(body, **options):
    """`body(*args)` as a function with three configs, of which the second is the fastest."""

    @jk.autotune(configs=[{"unroll": n} for n in COSTS], key=lambda *args, **kwargs: 0, **options)
    def step(*args, unroll, **kwargs):
        body(*args, **kwargs)
        return COSTS[unroll]

    return step


HOLDERS = {
    "itself": (lambda x: x, lambda held: held),
    "list": (lambda x: [None, (x,)], lambda held: held[1][0]),
    "dict": (lambda x: {"a": x}, lambda held: held["a"]),
    "object": (lambda x: SimpleNamespace(parts=[x]), lambda held: held.parts[0]),
}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_trial_starts_from_the_callers_values(scripted, holder, named, mode):
    hold, take = HOLDERS[holder]

    def append(out, *, held):
        out[int(cursor := take(held))] = 5
        cursor += 1

    with mode():
        out, cursor = torch.zeros(1), torch.zeros((), dtype=torch.int64)
        assert tune(append, restore=["kwargs"] * named)(out, held=hold(cursor)) == 10
    assert (out.tolist(), cursor) == ([5], 1)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_write_that_torch_does_not_see_is_undone(scripted, holder):
    hold, take = HOLDERS[holder]
    x = torch.ones(2)
    tune(lambda held: take(held).numpy().__imul__(2), restore=["args"] * (holder == "object"))(hold(x))
    assert x.tolist() == [2, 2]


def test_defaults_closures_overlapping_views_and_random_numbers_come_out_as_after_one_call(scripted):
    def run(decorate):
        torch.manual_seed(1)
        x, total, default = torch.ones(4), torch.zeros(1), torch.zeros(1)

        def body(x, out, count=default):
            torch.mul(x, 2, out=out), x[1:].add_(1), total.data.add_(torch.rand(1)), count.add_(1)

        decorate(body)(x, out=x)
        return x.tolist(), total, default, torch.rand(1)

    assert run(tune) == run(lambda body: body)


def test_kernels_and_ops_announce_what_they_write(scripted, emulated):
    kernel = jk.Kernel("bump", source="__global__ void bump(int* x) { ++*x; }")
    with torch.inference_mode():
        count, x, residual = torch.zeros(1, dtype=torch.int32), torch.ones(1, 8), torch.ones(1, 8)
        step = lambda: (kernel[1, 1](count), jk.fused_add_rmsnorm(x, residual, out=torch.empty(1, 8)))  # noqa: E731
        step()  # so that native code knows both calls
        assert tune(step)() == 10
    assert (count, residual[0, 0]) == (2, 3)


def test_what_is_filled_on_first_use_stays_filled(scripted):
    table, made = torch.zeros(1), []

    def body(out):
        if not made:
            table.fill_(3), made.append(torch.empty(1).fill_(4))
        out.copy_(table + made[0])

    tune(body)(out := torch.zeros(1))
    assert out == 7


def test_a_gradient_passes_through_once(scripted):
    tune(lambda y: y.mul_(3))(y := (x := torch.ones(1, requires_grad=True)) * 2)
    y.backward()
    assert (y, x.grad) == (6, 6)


def test_with_no_room_for_a_copy_the_first_config_runs_once(scripted, monkeypatch, caplog):
    def no_room(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(journal, "_Copy", no_room)
    assert tune(lambda x: x.mul_(2))(x := torch.ones(1)) == 30 and x == 2
    assert "too large to copy" in caplog.text and not writable_cache().entries()
    assert tune(lambda x: x * 2)(x) == 30  # nothing says that it is only read


def failing(errors):
    """The config `n` raises what `errors[n]` holds, one by one, after it has written."""

    @jk.autotune(configs=[{"unroll": n} for n in COSTS], key=lambda x: 0)
    def step(x, *, unroll):
        x.mul_(2)
        if errors.get(unroll):
            raise errors[unroll].pop()
        return COSTS[unroll]

    return step


def test_a_stored_winner_that_now_raises_is_tuned_again(scripted):
    assert failing({})(torch.ones(1)) == 10
    assert failing({2: [KeyError()] * 9})(x := torch.ones(1)) == 20 and x == 2
    assert failing({})(x) == 20


@pytest.mark.parametrize("error", [jk.CacheError("the disk is full", transient=True), torch.OutOfMemoryError()])
def test_after_a_transient_failure_nothing_is_stored(scripted, error):
    step = failing({2: [error]})
    assert step(torch.ones(1)) == 20 and not writable_cache().entries()
    assert step(torch.ones(1)) == 10 and only_entry()


def test_with_no_compile_and_no_result_the_first_config_that_was_prewarmed_serves(scripted, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    missing = [jk.CacheError("not in the cache", transient=True)]
    x = torch.ones(1)
    assert failing({1: missing * 9})(x) == 10 and x == 2
    script_the_gpu(monkeypatch, capturing=True)
    with pytest.raises(jk.CacheError):  # the graph holds its write already
        failing({1: missing * 9})(x)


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


@pytest.mark.gpu
def test_on_a_gpu_a_cursor_never_passes_the_end(cache):
    kernel = jk.Kernel("push", source="__global__ void push(int* out, int* cursor) { out[cursor[0]++] = 7; }")
    with torch.inference_mode():
        memory, state = torch.zeros(64, dtype=torch.int32, device="cuda"), SimpleNamespace()
        state.cursor = memory.new_zeros(1)
        tune(lambda out: kernel[1, 1](out, state.cursor))(memory[:1])
    assert memory.tolist() == [7] + [0] * 63 and state.cursor == 1


SUM_ROWS = """__global__ void sums(const float* x, float* out, int width) {
  float sum = 0;
  for (int i = 0; i + JIT_STEP <= width; i += JIT_STEP)  // it loses the end of a row
    for (int j = 0; j < JIT_STEP; ++j) sum += x[threadIdx.x * width + i + j];
  out[threadIdx.x] = sum;
}"""


@pytest.mark.parametrize("returns", [False, True])
def test_a_config_that_is_wrong_is_passed_over(kernel_device, cache, caplog, returns):
    kernel = jk.Kernel("sums", source=SUM_ROWS, axes={"step": int})

    def tune(*steps):
        @jk.autotune(configs=[{"step": each} for each in steps], key=lambda x, out: 0, check=lambda x, out: x.sum(1))
        def sums(x, out, *, step):
            kernel[1, len(x)](x, out, x.shape[1], step=step)
            return out if returns else None

        return sums

    x = torch.rand(8, 99, device=kernel_device)
    tune(128, 64, 3)(x, out := x.sum(1))  # a result that is there already does not excuse a config
    torch.testing.assert_close(out, x.sum(1))
    assert len(caplog.messages) == 2 and "('step', 64)] is passed over, since it gives 8 wrong values" in caplog.text
    with pytest.raises(RuntimeError, match="no config agrees with the check"):
        tune(64, 2)(x, out)
    torch.testing.assert_close(out, x.sum(1))


def test_the_fastest_right_config_is_stored(scripted, caplog):
    def right(x):
        x.mul_(2)

    @jk.autotune(configs=[{"unroll": n} for n in COSTS], key=len, check=right)
    def double_(x, *, unroll):
        calls.append(unroll)
        x.mul_(2 if unroll != 2 else 2.01)
        return COSTS[unroll]

    with pytest.raises(ValueError, match="returns nothing and writes no argument"):
        tuned(calls := [], check=lambda x: None)(torch.ones(2))
    double_(x := torch.ones(2))
    assert calls[-1] == 4 and x.tolist() == [2, 2] and "passed over" in caplog.text


def add_unannounced(x):
    """As another library's kernel writes."""
    ctypes.c_float.from_address(x.data_ptr()).value += 1


class Holder:
    shared = torch.zeros(1)

    def add(self):
        add_unannounced(self.shared)


TOTAL = torch.zeros(1)


def add_to_the_global():
    add_unannounced(TOTAL)


def test_writes_that_nothing_announces_are_undone_wherever_the_tensor_lies(scripted):
    state, enclosed, array = SimpleNamespace(parts={"x": [torch.zeros(1)]}), torch.zeros(1), numpy.zeros(1)
    TOTAL.zero_(), Holder.shared.zero_()

    def body(state, holder):
        add_unannounced(state.parts["x"][0]), add_unannounced(enclosed), add_to_the_global(), holder.add()
        array[0] += 1

    assert tune(body)(state, Holder()) == 10
    assert state.parts["x"][0] == enclosed == TOTAL == Holder.shared == 1 and array[0] == 1


def test_with_no_room_it_runs_untimed_unless_restore_says_what_is_written(scripted, monkeypatch, caplog):
    monkeypatch.setattr(journal, "_room_on", lambda device: 1000)
    weights = torch.zeros(1000)

    def declared(**options):
        @jk.autotune(configs=[{"unroll": n} for n in COSTS], key=lambda *args: 0, **options)
        def step(x, weights, *, unroll):
            add_unannounced(x)
            return COSTS[unroll]

        return step

    assert declared()(x := torch.zeros(1000), weights) == 30 and x[0] == 1 and "restore=" in caplog.text
    assert declared(restore=["x"])(x, weights) == 10 and x[0] == 2


def test_a_generator_and_a_kernels_variable_are_as_after_one_call(scripted, emulated):
    module = jk.Module(source="__device__ int calls; __global__ void k() { static int n; calls = ++n; }")
    generator, x = torch.Generator().manual_seed(1), torch.zeros(4)
    assert tune(lambda x: (x.normal_(generator=generator), module.kernel("k")[1, 1]()))(x) == 10
    assert torch.equal(x, torch.zeros(4).normal_(generator=generator.manual_seed(1)))
    assert module.symbol("calls", device="cpu") == 1


def test_a_sum_that_the_first_call_begins_is_added_to_once_for_each_call(scripted):
    state = {}
    function = tune(lambda x: state.setdefault("sum", torch.zeros(1)).add_(x))
    assert [function(torch.ones(1)) for _ in range(3)] == [30, 10, 10] and state["sum"] == 3


@pytest.mark.parametrize("checks", [False, True])
def test_an_edit_to_a_kernel_tunes_again(scripted, emulated, checks):
    def run(code):
        kernel, calls = jk.Kernel("k", source=f"__global__ void k(float* x, int n) {{ {code} }}"), []

        def reference(x):
            x.fill_(1)

        @jk.autotune(configs=[{"n": n} for n in COSTS], key=lambda x: 0, check=reference if checks else None)
        def step(x, *, n):
            kernel[1, 1](x, n), calls.append(n)
            return COSTS[n]

        return step(x := torch.zeros(1)), x.item(), len(set(calls))

    assert [run("*x = 1;"), run("*x = 1;")] == [(10, 1, 3), (10, 1, 1)]
    assert run("*x = n == 2 ? 5 : 1;") == ((20, 1, 3) if checks else (10, 5, 3))


@pytest.mark.gpu
def test_variables_and_generators_on_the_gpu(cache):
    module = jk.Module(source="__device__ int calls; __global__ void k() { static int n; calls = ++n; }")
    generator, x = torch.Generator("cuda").manual_seed(1), torch.zeros(4, device="cuda")
    tune(lambda x: (x.normal_(generator=generator), module.kernel("k")[1, 1]()))(x)
    assert torch.equal(x, x.clone().normal_(generator=generator.manual_seed(1))) and module.symbol("calls") == 1
    assert any("tuning" in entry.name for entry in writable_cache().entries())
