"""Each architecture gets its steps rightly, or says why it takes them eagerly."""

import copy

import pytest
import torch

import jit_kernel as jk
from jit_kernel.generate.decoder import CACHE_NAME
from jit_kernel.generate.states import keys_and_values
from jit_kernel.patching.plan import version_of
from tools.bench import families
from tools.bench.model_shapes import LANGUAGE_MODELS, cast, language_model

from ..patching import tiny
from ..patching.test_architectures import ARCHITECTURES
from ..slow import mostly_slow
from .support import (
    GREEDY,
    KINDS,
    STEPS,
    assert_like_stock,
    assert_same_cache,
    forced,
    models,
    prompt,
    reasons,
    transformers,
)

PROMISED = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text", "qwen3_moe", "mixtral"]
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}


@pytest.mark.parametrize("name", mostly_slow(PROMISED, every=3))
def test_the_promised_families(name, kernel_device, seen, monkeypatch):
    monkeypatch.setattr(
        keys_and_values, "_LEAST_SPARE", 2
    )  # so that the cache grows, and a window of 8 starts to slide
    stock, patched = models(kernel_device, name, **_ROUTED if name == "qwen3_moe" else {})
    for given in (prompt(kernel_device, 1, 6), prompt(kernel_device, 3)):
        assert_same_cache(*(outputs := assert_like_stock(stock, patched, given)))
        assert all(layer.keys.is_contiguous() for layer in outputs[0][CACHE_NAME].layers)
    assert seen.graph_steps == 4 * STEPS and not seen.stock
    assert seen.ran["decode_attention"] == 2 * seen.graph_steps and seen.ran["matvec"] >= 9 * seen.graph_steps
    assert seen.ran["glue"] >= seen.graph_steps * (5 if name in PROMISED[-2:] else 1)


_EAGER = {"bloom": "the length of the cache"}


@pytest.mark.parametrize(
    "name", mostly_slow([name for name in ARCHITECTURES if name not in (*PROMISED, *KINDS)], every=3)
)
def test_every_other_architecture(name, kernel_device, seen):
    stock, patched = models(kernel_device, name)
    assert_like_stock(stock, patched, prompt(kernel_device, length=9), max_new_tokens=2)
    if name in _EAGER:
        assert seen.graph_steps == 0 and _EAGER[name] in reasons(seen)
    else:  # in some releases Falcon has attention code of its own
        assert seen.graph_steps == 2 or (name == "falcon" and "cached keys" in reasons(seen)), reasons(seen)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_softcap_counts_only_where_the_stock_attention_has_it(implementation, kernel_device, seen):
    try:
        stock, patched = models(kernel_device, "gemma2", attn_logit_softcapping=0.5, attn_implementation=implementation)
    except ValueError as error:
        pytest.skip(f"transformers refuses: {error}"[:80])
    assert_like_stock(stock, patched, prompt(kernel_device))
    assert seen.graph_steps == 2 * STEPS


_LONG = {"short_factor": [1.0] * 32, "long_factor": [3.0] * 32, "original_max_position_embeddings": 14}


@pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic", "factor": 4.0}, {"rope_type": "longrope", **_LONG}], ids=["dynamic", "longrope"]
)
def test_a_rope_that_changes_with_the_length(rope, kernel_device, seen):
    stock, patched = models(kernel_device, rope_parameters={"rope_theta": 1e2, **rope}, max_position_embeddings=14)
    assert_same_cache(*assert_like_stock(stock, patched, prompt(kernel_device)))
    assert seen.graph_steps == 2 * STEPS


def test_phi3_drops_its_cache_at_the_trained_length(kernel_device, seen):
    stock, patched = models(kernel_device, "phi3", original_max_position_embeddings=14)
    assert_like_stock(stock, patched, prompt(kernel_device, 1))
    assert seen.graph_steps == 4 and "takes no cache" in reasons(seen)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_batch_of_over_16(name, kernel_device, seen):
    assert_like_stock(*models(kernel_device, name), prompt(kernel_device, 18, 4, 1), max_new_tokens=2)
    assert seen.graph_steps == 2


_ODD_ROUTERS = {
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 1},
    # Its router puts a real expert, with a share of zero, in the place of one that does nothing.
    "longcat_flash": tiny.LATENT | {"num_layers": 1, "ffn_hidden_size": 96, "expert_ffn_hidden_size": 32}
    | {"zero_expert_num": 1, "num_experts_per_tok": 3},
}  # fmt: skip


@pytest.mark.parametrize("name", _ODD_ROUTERS)
def test_a_router_that_names_one_expert_or_the_same_one_twice(name, kernel_device, seen):
    if name == "longcat_flash" and version_of("transformers") < (5, 27):
        pytest.skip("in an older transformers it has a loop over experts of its own")
    torch.manual_seed(0)  # with these weights, no choice is a near-tie
    assert_like_stock(*models(kernel_device, name, **_ODD_ROUTERS[name]), prompt(kernel_device), max_new_tokens=2)
    assert seen.graph_steps == 2, reasons(seen)


def test_a_lora_adapter_and_each_change_to_it(kernel_device, seen):
    peft = pytest.importorskip("peft", reason="needs peft")
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    both = [
        each.to(kernel_device) for each in tiny.pair(peft.get_peft_model(tiny.language_model("llama"), config).eval())
    ]
    given, logits = prompt(kernel_device, 1), []

    def add_another(model):
        torch.manual_seed(1)
        model.add_adapter("other", config)
        model.set_adapter("other")

    changes = [lambda model: None, add_another, lambda model: model.base_model.disable_adapter_layers()]
    for change in changes:
        for model in both:
            change(model)
            model.eval()
        logits.append(assert_like_stock(*both, given, max_new_tokens=2)[0].logits[1])
    assert seen.graph_steps == 6 and min(tiny.error(logits[i], logits[i - 1]) for i in range(3)) > 0.05


@pytest.mark.slow
def test_smollm2_through_a_pipeline(smol, kernel_device, seen):
    generator = transformers.pipeline("text-generation", smol, dtype=torch.bfloat16, device=kernel_device)
    options = {"max_new_tokens": 2, "do_sample": False}
    wanted = generator("The capital of France", **options)
    jk.patch(generator)
    assert generator("The capital of France", **options) == wanted
    assert wanted[0]["generated_text"].endswith("Paris") and seen.graph_steps == 1


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_logits_are_no_further_from_float32_than_the_stock_ones(name, batch, seen, record_property):
    exact = cast(cast(language_model(name, layers=2, device="cuda"), torch.bfloat16), torch.float32)
    stock, patched = tiny.pair(cast(copy.deepcopy(exact), torch.bfloat16))
    given = prompt("cuda", batch, 1000, 500)
    sequences = patched.generate(**given, **GREEDY | {"max_new_tokens": 300})
    wanted, theirs, ours = (
        torch.stack(forced(model, sequences, given).logits[1:])
        if model is patched
        else _in_one_pass(model, sequences, given)
        for model in (exact, stock, patched)
    )
    record_property("ratio", ratio := tiny.error(ours, wanted) / tiny.error(theirs, wanted))
    assert ratio <= 1 and seen.graph_steps == 2 * 299 and torch.equal(ours.argmax(-1).T, sequences[:, 1001:])


_FEW_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 4}
_GEMMA = {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "vocab_size_per_layer_input": 1000}


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("name", [name for name in families.FAMILIES if "NF4" not in name and "VL" not in name])
def test_so_are_those_of_todays_families(name, seen, record_property):
    """Every expert is chosen, since rounding would flip a random router."""
    changes = {"num_hidden_layers": 4, "vocab_size": 1000, "pad_token_id": 0, **_FEW_EXPERTS}
    changes |= _GEMMA | {"layer_types": families.FAMILIES[name]["layer_types"][:10]} if "Gemma" in name else {}
    stock, patched = tiny.pair(families.new_model(name, **changes))
    given = prompt("cuda", 3, 600, 300)
    sequences = patched.generate(**given, **GREEDY | {"max_new_tokens": 12})
    wanted, theirs, ours = (
        torch.stack(forced(model, sequences, given).logits[1:])
        for model in (cast(copy.deepcopy(stock), torch.float32), stock, patched)
    )
    record_property("ratio", ratio := tiny.error(ours, wanted) / tiny.error(theirs, wanted))
    print(name, "ratio", ratio)
    assert ratio <= 1 and seen.graph_steps == 2 * 11


def _in_one_pass(model, sequences, given):
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 299), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(sequences[:, :-1], mask, positions, logits_to_keep=299).logits.transpose(0, 1)
