"""A recorded step never outlives what it took for granted."""

import contextlib
import functools
import gc
import operator
import pickle
import signal
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

import jit_kernel as jk
from jit_kernel.generate import cache, decoder, guards
from jit_kernel.generate.tape import NoGraph, Recorder
from jit_kernel.loader.record import read as read_record

from ..core.support import python
from ..patching import tiny
from .support import (
    CACHE_NAME,
    GREEDY,
    STEPS,
    assert_like_stock,
    assert_same_cache,
    models,
    prompt,
    reasons,
    transformers,
)


@pytest.fixture
def both(kernel_device):
    return models(kernel_device, "mistral", num_hidden_layers=1)


@pytest.fixture
def given(kernel_device):
    return prompt(kernel_device, 1)


def layer(model):
    return model.model.layers[0]


def new_data(model):
    weight = layer(model).mlp.down_proj.weight
    weight.data = weight.data.flip(0)


def halving(function):
    return lambda *args, **kwargs: function(*args, **kwargs) / 2


# With what `explain` then says, if the steps become eager.
CHANGES = {
    "a weight in place": (lambda model: layer(model).self_attn.o_proj.weight.neg_(), None),
    "a weight's memory": (new_data, None),
    "the dtype": (lambda model: model.bfloat16(), None),
    "a buffer": (lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 3), None),
    "an attribute": (lambda model: setattr(layer(model).self_attn, "scaling", 1.0), None),
    "the config": (lambda model: setattr(model.config, "sliding_window", 3), None),
    "a submodule": (lambda model: setattr(layer(model).mlp, "act_fn", torch.nn.Tanh()), None),
    "float32": (lambda model: model.float(), "not in bfloat16"),
    "a hook": (lambda model: layer(model).mlp.register_forward_hook(lambda *args: -args[2]), "has a hook"),
    "a forward": (lambda model: setattr(layer(model).mlp, "forward", torch.sin), "replaced forward"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls(name, both, given, seen):
    change, why = CHANGES[name]
    before = assert_like_stock(*both, given, max_new_tokens=2)[0]
    for model in both:
        change(model)
    after = assert_like_stock(*both, given, max_new_tokens=2)[0]
    assert not torch.equal(after.logits[1], before.logits[1])
    assert (seen.graph_steps, why in reasons(seen)) == (2, True) if why else seen.graph_steps == 4


@pytest.mark.parametrize("what", ["a class's method", "a global", "torch's function", "an attention function"])
def test_code_that_is_replaced_between_calls_runs(what, both, given, seen, monkeypatch):
    assert_like_stock(*both, given, max_new_tokens=2)
    home, functions = sys.modules[type(both[0]).__module__], transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    if what == "an attention function":
        stock = functions["sdpa"]
        monkeypatch.setitem(
            functions._local_mapping, "sdpa", lambda *args, **kwargs: (-stock(*args, **kwargs)[0], None)
        )
    else:
        holder, name = {
            "a class's method": (home.MistralMLP, "forward"),
            "a global": (home, "rotate_half"),
            "torch's function": (torch.nn.functional, "embedding"),
        }[what]
        monkeypatch.setattr(holder, name, halving(getattr(holder, name)))
    assert_like_stock(*both, given, max_new_tokens=2)
    assert seen.graph_steps == 2 and "a step runs tests.decode.test_changes" in reasons(seen)
    monkeypatch.undo()
    assert_like_stock(*both, given, max_new_tokens=2)
    assert seen.graph_steps == 4


IN_MID_CALL = {
    **{name: change for name, (change, _) in CHANGES.items() if name not in ("the dtype", "float32", "the config")},
    "a weight's values": lambda model: layer(model).self_attn.o_proj.weight.data.neg_(),
    "an item of a dict": lambda model: layer(model).mlp.factors.update(all=3.0),
    "a class": lambda model: setattr(layer(model).mlp.act_fn, "__class__", torch.nn.Tanh),
    "a global hook": lambda model: torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: -out if module is layer(model).mlp else None
    ),
}


@pytest.mark.parametrize("caller", ["processor", "streamer"])
@pytest.mark.parametrize("name", IN_MID_CALL)
def test_a_change_in_mid_call_takes_effect_at_the_next_step(name, caller, both, given, seen):
    def generate(model):
        layer(model).mlp.factors = {"all": 1.0}
        calls, results = [], []

        def tick(*args):
            calls.append(None)
            results.append(IN_MID_CALL[name](model) if len(calls) == 3 else None)
            return args[-1]

        streamer = SimpleNamespace(put=tick, end=lambda: None)
        options = {"logits_processor": [tick]} if caller == "processor" else {"streamer": streamer}
        try:
            return model.generate(**given, **GREEDY, **options, return_dict_in_generate=True)
        finally:
            [each.remove() for each in results if isinstance(each, torch.utils.hooks.RemovableHandle)]

    wanted, got = map(generate, both)
    assert torch.equal(got.sequences, wanted.sequences)
    assert_same_cache(got, wanted)
    is_in_place = name in ("a weight in place", "a weight's values")
    assert seen.graph_steps == (STEPS if is_in_place else 2 if caller == "processor" else 1)
    assert is_in_place or "the model changed" in reasons(seen)


def test_a_streamer_that_changes_the_cache(both, given, seen):
    def generate(model):
        held = transformers.DynamicCache(config=model.config)

        def put(tokens):
            if held.get_seq_length() == 14:
                held.layers[0].values = held.layers[0].values * -6

        options = {CACHE_NAME: held, "streamer": SimpleNamespace(put=put, end=lambda: None)}
        return model.generate(**given, **GREEDY, **options, return_dict_in_generate=True)

    wanted, got = map(generate, both)
    assert torch.equal(got.sequences, wanted.sequences) and seen.graph_steps == 2
    assert_same_cache(got, wanted)


@pytest.mark.parametrize(
    ("owner", "name", "options"),
    [
        ("DynamicCache", "update", {}),
        ("cache_utils.DynamicSlidingWindowLayer", "update", {}),
        ("RepetitionPenaltyLogitsProcessor", "__call__", {"repetition_penalty": 1.3}),
        ("MaxLengthCriteria", "__call__", {}),
        ("LogitsProcessorList", "__call__", {}),
        ("GenerationMixin", "_update_model_kwargs_for_generation", {}),
    ],
)
def test_a_replaced_method_of_a_class_that_we_stand_in_for_runs(owner, name, options, both, given, monkeypatch):
    kind = operator.attrgetter(owner)(transformers)
    stock, calls = getattr(kind, name), []
    both[1].generate(**given, **GREEDY, **options)
    monkeypatch.setattr(kind, name, functools.wraps(stock)(lambda *a, **k: calls.append(None) or stock(*a, **k)))
    both[1].generate(**given, **GREEDY, **options)
    assert len(calls) == STEPS + 1


def test_an_exception_from_a_signal_handler_reaches_the_caller_and_is_not_remembered(both, given, seen, monkeypatch):
    def time_out(*args):
        raise TimeoutError

    def interrupted(self, *args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)
        monkeypatch.undo()
        return self.add(*args)

    before = signal.signal(signal.SIGUSR1, time_out)
    monkeypatch.setattr(Recorder, "add", interrupted)
    monkeypatch.setattr(guards, "is_library", lambda code, scope: True)
    with pytest.raises(TimeoutError):
        both[1].generate(**given, **GREEDY)
    signal.signal(signal.SIGUSR1, before)
    assert float(torch.ones(2).sum()) == 2 and "jit-kernel recording" not in str(threading.enumerate())
    assert_like_stock(*both, given)
    assert seen.graph_steps == 2 * STEPS


@pytest.mark.gpu
def test_a_capture_that_another_thread_disturbs_is_tried_again(seen, monkeypatch):
    replay = decoder.replay

    def synchronise():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()

    def disturbed(*args):
        (thread := threading.Thread(target=synchronise)).start()
        thread.join()
        return replay(*args)

    stock, patched = models("cuda")
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "replay", disturbed)
        assert torch.equal(*(model.generate(**prompt("cuda"), **GREEDY) for model in (stock, patched)))
    assert seen.graph_steps == 0
    assert_like_stock(stock, patched, prompt("cuda"))
    assert seen.graph_steps == 2 * STEPS


@pytest.mark.gpu
def test_with_torchs_memory_caching_off_there_is_no_graph():
    code = """if True:
        import torch, jit_kernel as jk
        from tests.decode import support
        with jk.explain() as seen:
            support.assert_like_stock(*support.models("cuda"), support.prompt("cuda"))
        print(seen.graph_steps, support.reasons(seen))"""
    assert python(code, PYTORCH_NO_CUDA_MEMORY_CACHING=1).startswith("0 no graph, since its capture failed (torch")


@pytest.mark.parametrize("failing", [1, 2])
def test_running_out_of_memory_falls_back(failing, both, kernel_device, seen, monkeypatch):
    prepare = cache.HeldCache.prepare

    def fail(self, may_be_edited):
        if seen.graph_steps == failing - 1:
            raise torch.OutOfMemoryError
        prepare(self, may_be_edited)

    monkeypatch.setattr(cache.HeldCache, "prepare", fail)
    wanted, got = (model.generate(**prompt(kernel_device), **GREEDY, return_dict_in_generate=True) for model in both)
    assert torch.equal(got.sequences, wanted.sequences) and "out of memory" in reasons(seen)
    assert seen.graph_steps == failing - 1


def test_what_is_kept_is_bounded_and_goes_with_the_model(kernel_device, monkeypatch):
    monkeypatch.setattr(decoder, "MOST_STEPS", 2)
    model = models(kernel_device, num_hidden_layers=1)[1]
    for batch in (1, 2, 3):
        model.generate(**prompt(kernel_device, batch), **GREEDY | {"max_new_tokens": 2})
    kept, weight = weakref.ref(decoder.KEPT[model]), weakref.ref(model.lm_head.weight)
    assert len(kept().steps) == 2 and type(pickle.loads(pickle.dumps(model))) is transformers.LlamaForCausalLM
    del model
    gc.collect()
    assert kept() is None and weight() is None


@pytest.mark.gpu
@pytest.mark.parametrize("free", [jk.unpatch, lambda model: jk.unpatch(model.cpu())], ids=["unpatch", "cpu"])
def test_the_gpu_memory_comes_back(free):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(), torch.cuda.memory_allocated()

    model, given = tiny.language_model("llama"), prompt("cuda")
    model.cuda().generate(**given, **GREEDY)
    free(model)
    before = reserved()
    jk.patch(model.cuda())
    model.generate(**given, **GREEDY)
    free(model)
    assert reserved() == before


@pytest.mark.gpu
def test_a_graph_keeps_no_weight_on_the_gpu_and_follows_it_back(seen):
    (stock, patched), given = models("cuda"), prompt("cuda", 20)
    assert_like_stock(stock, patched, given)
    memory = weakref.ref(patched.lm_head.weight.untyped_storage())
    patched.cpu()
    assert memory() is None
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        assert_like_stock(stock, patched.cuda(), given)
    assert seen.graph_steps == 4 * STEPS


def test_a_record_of_a_run_prewarms_all_that_it_needs(kernel_device, tmp_path):
    run = f"""if True:
        import contextlib, jit_kernel as jk
        from jit_kernel import testing
        from tests.decode.support import GREEDY, models, prompt
        with {"testing.emulate()" if kernel_device == "cpu" else "contextlib.nullcontext()"}, jk.explain() as seen:
            models({kernel_device!r}, "qwen3_moe")[1].generate(**prompt({kernel_device!r}), **GREEDY)
        print(seen.graph_steps, dict(seen.stock))"""
    record, ready = (
        tmp_path / "record",
        {"JIT_KERNEL_CACHE_DIR": tmp_path / "cache", "JIT_KERNEL_READONLY_CACHE_DIRS": ""},
    )
    assert python(run, JIT_KERNEL_RECORD=record) == f"{STEPS} {{}}"
    assert {spec.markers[0] for spec in read_record(record)} >= {"matvec", "decode_attention", "jk_glue", "sample"}
    if kernel_device == "cuda":  # the emulator runs other builds than prewarm makes
        python(f"from jit_kernel.cli import main; exit(main(['prewarm', '--from', {str(record)!r}]))", **ready)
        assert python(run, JIT_KERNEL_NO_COMPILE=1, **ready) == f"{STEPS} {{}}"


@pytest.mark.gpu
def test_a_capture_that_fails_falls_back(seen, monkeypatch):
    replay = decoder.replay

    def synchronising(*args):
        logits = replay(*args)
        torch.cuda.current_stream().synchronize()
        return logits

    stock, patched = models("cuda")
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "replay", synchronising)
        assert torch.equal(*(model.generate(**prompt("cuda"), **GREEDY) for model in (stock, patched)))
    assert seen.graph_steps == 0 and "its capture failed" in reasons(seen)
    assert_like_stock(stock, patched, prompt("cuda", 3))
    assert seen.graph_steps == 2 * STEPS


def test_a_recording_lets_finalizers_run_but_no_other_code():
    ran, recorder = [], Recorder(torch.device("cpu"), [])

    class Garbage:
        def __del__(self):
            ran.append("finalizer")

    garbage = Garbage()
    garbage.cycle = garbage
    with pytest.raises(NoGraph, match=r"test_changes\.layer"), guards.CodeGuard([], []).noting(recorder):
        del garbage
        gc.collect()
        layer(None)
    assert ran == ["finalizer"]
