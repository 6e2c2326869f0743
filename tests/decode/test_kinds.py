"""Each kind of state, through all the ways in which a call can begin and end. Also models that others have wrapped."""

import copy

import pytest
import torch

import jit_kernel as jk
from jit_kernel.generate import decoder
from jit_kernel.generate.decoder import CACHE_NAME
from jit_kernel.generate.states import keys_and_values
from jit_kernel.patching.plan import version_of
from jit_kernel.patching.steps import hub
from jit_kernel.torch_bridge.walk import tensors_in

from ..patching import tiny
from ..slow import mostly_slow
from .support import GREEDY, KINDS, assert_like_stock, assert_same_cache, forced, models, prompt, reasons, transformers

SHORT = GREEDY | {"max_new_tokens": 3}


@pytest.fixture(autouse=True)
def skip_what_an_older_transformers_keeps_eager(request):
    name = getattr(request.node, "callspec", None) and request.node.callspec.params.get("name")
    if name == "mamba" and version_of("transformers") < (5, 27):
        pytest.skip("an older transformers passes its state under a name of its own")


def given_to(model, device):
    """Left padding, and pictures if the model can see."""
    given = {name: each.to(device) for name, each in tiny.inputs(model).items()}
    return prompt(device, pad=2) | given


@pytest.mark.parametrize("name", KINDS)
def test_padding_an_early_end_and_a_continued_cache(name, kernel_device, seen, monkeypatch):
    monkeypatch.setattr(keys_and_values, "_LEAST_SPARE", 1)
    stock, patched = models(kernel_device, name)
    given = given_to(stock, kernel_device)
    got, wanted = assert_like_stock(stock, patched, given, max_new_tokens=3)
    assert_same_cache(got, wanted)
    assert seen.graph_steps == 4 and seen.ran.keys() >= KINDS[name], reasons(seen)

    # Our loop would by then have taken the next step.
    ends = {"eos_token_id": got.sequences[:, -1].tolist(), "max_new_tokens": 9, "return_dict_in_generate": True}
    early = patched.generate(**given, **GREEDY | ends)
    wanted = forced(stock, early.sequences, given)
    assert early.sequences.shape[1] <= got.sequences.shape[1]
    assert_same_cache(early, wanted)

    mask = torch.nn.functional.pad(given["attention_mask"], (0, early.sequences.shape[1] - 12), value=1)
    more = {"input_ids": early.sequences, "attention_mask": mask}
    later = patched.generate(**more, **SHORT, **{CACHE_NAME: early[CACHE_NAME]}, return_dict_in_generate=True)
    assert_same_cache(later, forced(stock, later.sequences, more, **{CACHE_NAME: wanted[CACHE_NAME]}))
    assert not reasons(seen)


def test_one_row_of_a_latent_cache_needs_no_cublas(kernel_device, seen):
    assert_like_stock(
        *models(kernel_device, "deepseek_v3"), {"input_ids": tiny.tokens(1).to(kernel_device)}, max_new_tokens=2
    )
    assert seen.graph_steps and seen.ran["transposed_matvec"], reasons(seen)


@pytest.mark.parametrize("name", mostly_slow(KINDS, every=3))
def test_a_change_to_the_state_and_then_to_the_model_in_mid_call(name, kernel_device, seen):
    outputs = []
    for model in models(kernel_device, name):
        cache = transformers.DynamicCache(config=model.config)

        def change(ids, scores, model=model, cache=cache):
            if ids.shape[1] == 13:
                for each in tensors_in([vars(layer) for layer in cache.layers]):
                    each.mul_(-1 if each.is_floating_point() else 1)
            if ids.shape[1] == 14:
                head = model.get_output_embeddings()
                head.weight = torch.nn.Parameter(head.weight.flip(0))
            return torch.zeros_like(scores).index_fill(1, ids[0, 8:9], 1)

        options = {"logits_processor": [change], "output_logits": True, "return_dict_in_generate": True}
        given = given_to(model, kernel_device)
        outputs.append(model.generate(**given, **GREEDY | {"max_new_tokens": 4}, **options, **{CACHE_NAME: cache}))
    for ours, theirs in zip(outputs[1].logits, outputs[0].logits, strict=True):
        tiny.assert_close(ours.half(), theirs.half())
    assert_same_cache(*reversed(outputs))
    assert seen.graph_steps == 2 and "the model changed" in reasons(seen)


def test_a_package_that_stands_in_for_the_convolution_stays_out_of_the_graph(kernel_device, seen, monkeypatch):
    stock, patched = models(kernel_device, "qwen3_5_text")
    plain, cell = hub.fallback_of(transformers.models.qwen3_5.modeling_qwen3_5.causal_conv1d_update)
    calls = []

    def of_a_package(*args, **kwargs):
        calls.append(None)
        return plain(*args, **kwargs)

    monkeypatch.setattr(cell, "cell_contents", of_a_package)
    assert_like_stock(stock, patched, prompt(kernel_device), max_new_tokens=2)
    assert seen.graph_steps == 2 and len(calls) == 1 and cell.cell_contents is of_a_package


def test_a_trainers_model_is_recorded_once_for_each_mode(kernel_device, seen, monkeypatch):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    recordings, record = [], decoder.record
    monkeypatch.setattr(decoder, "record", lambda *args: recordings.append(None) or record(*args))
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    monkeypatch.setattr(accelerate.state.PartialState, "_shared_state", {})
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=kernel_device == "cpu")
    both = [accelerator.prepare(each) for each in models(kernel_device, dtype=torch.bfloat16)]
    for is_training in (True, False, True, False):
        for model in both:
            model.train(is_training).gradient_checkpointing_enable()
            model.gradient_checkpointing_disable()
        assert_like_stock(*both, prompt(kernel_device, 1), max_new_tokens=2)
    assert seen.graph_steps == 8 and len(recordings) == 2, reasons(seen)


@pytest.mark.parametrize("nested", [False, True])
def test_weights_in_four_bits(nested, kernel_device, seen):
    bnb = pytest.importorskip("bitsandbytes", reason="needs bitsandbytes")
    stock = tiny.language_model("llama", intermediate_size=128)
    for layer in (each for block in stock.model.layers for each in (block.self_attn, block.mlp)):
        for name, old in [each for each in layer.named_children() if isinstance(each[1], torch.nn.Linear)]:
            new = bnb.nn.Linear4bit(*old.weight.shape[::-1], False, torch.float16, nested, "nf4")
            new.weight = bnb.nn.Params4bit(old.weight.data, compress_statistics=nested, quant_type="nf4")
            new.support_avx512bf16_for_cpu = False
            setattr(layer, name, new)
    jk.patch(patched := copy.deepcopy(stock).to(kernel_device))
    both = stock.to(kernel_device), patched
    before = assert_like_stock(*both, prompt(kernel_device, 1), max_new_tokens=2)[0]
    for model in both:
        state = model.model.layers[0].mlp.down_proj.weight.quant_state
        (state.state2 or state).absmax = 9 * (state.state2 or state).absmax
    after = assert_like_stock(*both, prompt(kernel_device, 1), max_new_tokens=2)[0]
    assert seen.graph_steps == 4 and not torch.equal(before.logits[1], after.logits[1]), reasons(seen)
