"""Each option of `generate()` keeps its meaning."""

import threading

import pytest
import torch

import jit_kernel as jk
from jit_kernel.generate import loop
from jit_kernel.generate.decoder import CACHE_NAME

from ..patching import tiny
from .support import GREEDY, STEPS, assert_like_stock, assert_same_cache, forced, models, prompt, reasons, transformers


@pytest.fixture
def both(kernel_device):
    return models(kernel_device, "mistral", num_hidden_layers=1)


@pytest.fixture
def given(kernel_device):
    return prompt(kernel_device)


class Streamer:
    def __init__(self):
        self.parts = []

    def put(self, tokens):
        self.parts.append(tokens.tolist())

    def end(self):
        self.parts.append("end")


@pytest.mark.parametrize("streams", [False, True])
def test_rows_stop_one_by_one_and_the_step_ahead_leaves_no_trace(both, given, seen, streams):
    free = both[0].generate(**given, **GREEDY)[:, 12:]
    options = GREEDY | {
        "eos_token_id": [free[0, 1].item(), free[1, 3].item()],
        "max_new_tokens": 10**9,
        "pad_token_id": 0,
    }
    streamers = Streamer(), Streamer()
    wanted, got = (
        model.generate(**given, **options, streamer=streamer if streams else None, return_dict_in_generate=True)
        for model, streamer in zip(both, streamers, strict=True)
    )
    assert torch.equal(got.sequences, wanted.sequences) and got.keys() == wanted.keys() and got.sequences[0, -1] == 0
    assert streamers[0].parts == streamers[1].parts and seen.graph_steps == seen_steps(got) + (not streams)
    assert_same_cache(got, wanted)


def seen_steps(output):
    return output.sequences.shape[1] - 13


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.2},
        {"min_new_tokens": 3, "eos_token_id": list(range(3, 80))},
        {"min_length": 15, "eos_token_id": list(range(3, 80))},
        {"do_sample": True, "top_k": 1},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(50))},
        {"prefill_chunk_size": 5},
        {"max_time": 1e6},
    ],
    ids=lambda options: str(options)[:24],
)
def test_processors_and_criteria(both, given, options, seen):
    wanted, got = (model.generate(**given, **GREEDY | options) for model in both)
    assert torch.equal(got, wanted) and seen.graph_steps >= 3 and not seen.stock


def test_a_seed_repeats_the_draws(both, given, seen):
    def draw(seed):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": 2.0, "top_p": 0.9, "min_p": 0.01, "num_return_sequences": 2}
        return both[1].generate(**given, **GREEDY | options)

    first = draw(1)
    assert torch.equal(first, draw(1)) and not torch.equal(first, draw(2)) and not torch.equal(first[0], first[1])
    assert seen.graph_steps == 3 * STEPS


def test_logits_with_no_distribution_are_an_error(both, given):
    both[1].lm_head.weight[5] = torch.nan
    with pytest.raises(RuntimeError, match="contain nan or inf"):
        both[1].generate(**given, **GREEDY | {"do_sample": True})


def test_a_cache_goes_back_and_forth_between_stock_and_patched_code(both, given, seen):
    caches = [transformers.DynamicCache() for _ in range(2)]  # with no config, so its layers do not slide
    for model in (both[1], both[0], both[1]):
        got = model.generate(**given, **GREEDY, **{CACHE_NAME: caches[0]}, return_dict_in_generate=True)
        assert_same_cache(got, forced(both[0], got.sequences, given, **{CACHE_NAME: caches[1]}))
        mask = torch.nn.functional.pad(given["attention_mask"], (0, STEPS + 1), value=1)
        given = {"input_ids": got.sequences, "attention_mask": mask}
    assert seen.graph_steps == 2 * STEPS


def test_embeddings_and_positions_of_the_callers_own(both, given, seen):
    embedded = {
        "inputs_embeds": both[0].get_input_embeddings()(given["input_ids"]),
        "attention_mask": given["attention_mask"],
    }
    assert torch.equal(*(model.generate(**embedded, **GREEDY) for model in both))
    assert_like_stock(*both, given | {"position_ids": torch.arange(12, device=both[0].device).repeat(2, 1) * 3})
    with torch.inference_mode():
        assert_like_stock(*both, given)
    assert seen.graph_steps == 5 * STEPS


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted decoding"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        ({"use_cache": False}, "no cache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[1, 0] + [1] * 10])}, "not all on the left"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_graph_cannot_serve_is_eager(both, options, why, seen):
    given = prompt(both[0].device, 1) | {
        key: value.to(both[0].device) if torch.is_tensor(value) else value for key, value in options.items()
    }
    wanted, got = (model.generate(**given, **GREEDY) for model in both)
    assert torch.equal(got[0], wanted[0]) and seen.graph_steps == 0 and why in reasons(seen)
    both[1].generate(**prompt(both[0].device, 1), **GREEDY)
    assert seen.graph_steps == STEPS


def test_graphs_can_be_turned_off(both, given, seen):
    jk.patch(both[1], graphs=False)
    assert_like_stock(*both, given)
    assert seen.graph_steps == 0 and not seen.stock and type(both[1]) is type(both[0])


def test_threads_share_a_model(both, given, seen):
    """The second call starts while the first holds the graph."""
    wanted, results = both[0].generate(**given, **GREEDY), []

    class Starter(Streamer):
        def put(self, tokens):
            super().put(tokens)
            if len(self.parts) == 3:
                in_thread()

    def in_thread(**options):
        thread = threading.Thread(target=lambda: results.append(both[1].generate(**given, **GREEDY, **options)))
        thread.start()
        thread.join()

    in_thread(streamer=Starter())
    in_thread()
    assert len(results) == 3 and all(torch.equal(each, wanted) for each in results)
    assert seen.graph_steps == 2 * STEPS and "another call" in reasons(seen)


def test_a_streamer_that_raises_leaves_a_right_cache(both, given):
    class Failing(Streamer):
        def put(self, tokens):
            super().put(tokens)
            if len(self.parts) == 4:
                raise KeyboardInterrupt

    caches = [{CACHE_NAME: transformers.DynamicCache(config=model.config)} for model in both]
    for model, cache in zip(both, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            model.generate(**given, **GREEDY, **cache, streamer=Failing())
    assert_same_cache(*reversed(caches))
    tiny.assert_close(*(each.logits[-1].half() for each in assert_like_stock(*both, given)))


def test_a_tokenizer_and_stop_strings_keep_the_graph(kernel_device, seen):
    tokenizers = pytest.importorskip("tokenizers", reason="needs tokenizers")
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + at): at for at in range(96)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token=" ")
    both = models(kernel_device, num_hidden_layers=1)
    for options in ({}, {"stop_strings": ["~~"]}):
        assert torch.equal(
            *(each.generate(**prompt(kernel_device), **GREEDY, tokenizer=tokenizer, **options) for each in both)
        )
    assert seen.graph_steps == 2 * STEPS


def test_a_padded_batch_with_a_repetition_penalty_takes_our_loop(kernel_device, monkeypatch):
    stock, patched = models(kernel_device, num_hidden_layers=1)
    given, runs, run = prompt(kernel_device), [], loop.run
    given["input_ids"][1, :3] = stock.generate(**given, **GREEDY, repetition_penalty=9.0)[
        1, 12
    ]  # which padding may hide
    monkeypatch.setattr(loop, "run", lambda *args: runs.append(None) or run(*args))
    assert (
        torch.equal(*(each.generate(**given, **GREEDY, repetition_penalty=9.0) for each in (stock, patched))) and runs
    )


def test_a_temperature_that_overflows_is_left_to_the_stock_loop(emulated):
    for model in models("cpu", num_hidden_layers=1):
        with pytest.raises(RuntimeError, match="inf"):
            model.generate(**prompt("cpu"), **GREEDY | {"do_sample": True, "temperature": 1e-40})


def test_going_past_the_trained_length_warns_as_stock_does(kernel_device, monkeypatch):
    warned = []
    monkeypatch.setattr(transformers.generation.stopping_criteria.logger, "warning_once", warned.append)
    patched = models(kernel_device, num_hidden_layers=1)[1]
    for length, count in ((59, 0), (62, 1)):
        patched.generate(**prompt(kernel_device, 1, length), **GREEDY)
        assert len(warned) == count


def test_a_step_ahead_stays_inside_the_table_of_positions(kernel_device, seen):
    """The prompt is embeddings, so its ids count no positions. The text ends at the table's last row."""
    both = models(kernel_device, "gpt2", num_hidden_layers=1)
    given = {"inputs_embeds": torch.randn(1, 61, 128, device=kernel_device).half(), "pad_token_id": 0}
    options = {"min_new_tokens": 3, "max_new_tokens": 20, "eos_token_id": list(range(1, 96)), "do_sample": False}
    for model in both:
        model.lm_head.weight.data[0] = 0
    assert torch.equal(*(model.generate(**given, **options) for model in both)) and seen.graph_steps == 3


@pytest.mark.gpu
def test_logits_on_another_device_than_the_prompt():
    both = models("cuda")
    for model in both:
        model.lm_head.cpu().register_forward_pre_hook(lambda module, args: (args[0].cpu(),))
    assert torch.equal(*(model.generate(**prompt("cuda"), **GREEDY) for model in both))
