"""Patched models of transformers against the stock ones."""

import copy
import pickle

import pytest
import torch

import jit_kernel as jk

transformers = pytest.importorskip("transformers", reason="needs transformers")

from .tiny import assert_close, error, inputs, language_model, pair, tokens  # noqa: E402

_FULL = {"model_rope", "fused_add_rmsnorm", "rmsnorm", "silu_and_mul"}
_GEMMA = {"model_rope", "gemma_fused_add_rmsnorm", "gemma_rmsnorm", "gelu_tanh_and_mul"}
# The ops that must run in float16, so that no architecture passes by being left alone.
ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "phi3", "seed_oss", "ministral3"], _FULL),
    "granite": _FULL,  # a multiplier on the residual branch
    "smollm3": _FULL,  # layers without RoPE
    **dict.fromkeys(["glm", "glm4", "helium"], _FULL),  # neighbouring pairs
    "glm4_moe": _FULL,  # partial rotary
    **dict.fromkeys(["qwen3_moe", "mixtral", "olmoe", "granitemoe", "arcee", "apertus"], _FULL - {"silu_and_mul"}),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text"], _GEMMA),
    "exaone4": _FULL - {"fused_add_rmsnorm"},  # norms after the branches
    **dict.fromkeys(["olmo2", "olmo3"], _FULL - {"fused_add_rmsnorm"}),  # float32 angles, and norms across heads
    "olmo": {"fused_add_layernorm", "silu_and_mul", "model_rope"},  # no weights
    "gemma4_text": {"model_rope", "rmsnorm", "fused_add_rmsnorm", "gelu_tanh_and_mul"},  # Q and K turn one by one
    "qwen3_5_text": {"model_rope", "gated_rmsnorm", "gemma_fused_add_rmsnorm", "silu_and_mul"},
    "qwen3_vl": _FULL | {"apply_rotary_emb", "layernorm"},  # its vision tower has heads of 72
    "cohere": {"layernorm", "silu_and_mul", "model_rope"},
    "nanochat": {"fused_add_rmsnorm"},  # its RoPE turns the other way
    "gpt_oss": {"fused_add_rmsnorm", "model_rope"},
    "deepseek_v3": {"fused_add_rmsnorm", "silu_and_mul"},
    "qwen3_next": {"gated_rmsnorm", "gemma_fused_add_rmsnorm"},
    "starcoder2": {"fused_add_layernorm", "model_rope"},
    "nemotron": {"model_rope"},  # a LayerNorm with 1 + weight
    **dict.fromkeys(["gpt_neox", "falcon"], frozenset({"layernorm", "model_rope"})),
    **dict.fromkeys(["phi", "stablelm", "persimmon"], frozenset({"layernorm", "apply_rotary_emb"})),
    **dict.fromkeys(["gpt2", "opt", "bloom"], frozenset({"layernorm"})),
    "mamba": {"rmsnorm"},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_are_the_stock_ones(name, calls):
    def logits(model):
        return model(**inputs(model), use_cache=False).logits

    wanted = logits(exact := language_model(name).float())
    theirs, ours = map(logits, pair(copy.deepcopy(exact).half()))
    assert ours.dtype == theirs.dtype and error(ours, wanted) < 1.4 * error(theirs, wanted)
    assert calls.keys() >= ARCHITECTURES[name]
    jk.patch(exact)
    assert_close(logits(exact), wanted)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text"])
def test_the_full_fusion_on_kernels(name, kernel_device, calls):
    stock, patched = (model.to(kernel_device) for model in pair(language_model(name)))
    for _ in range(2):  # the second pass is native
        calls.clear()
        assert_close(patched(tokens().to(kernel_device)).logits, stock(tokens().to(kernel_device)).logits)
    lone_norms = 3 + 4 * (name == "gemma3_text")  # none of them is a QK norm, or the one after the add
    assert calls["model_rope"] == 2 and calls["rmsnorm"] + calls["gemma_rmsnorm"] == lone_norms


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 32,
            "long_factor": [3.0] * 32,
            "original_max_position_embeddings": 16,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_ropes_at_any_length(rope, calls):
    stock, patched = pair(language_model("llama", rope_parameters={"rope_theta": 1e4, **rope}))
    for length in (5, 200, 7):  # past max_position_embeddings, and back
        assert_close(patched(tokens(1, length)).logits, stock(tokens(1, length)).logits)
    assert calls["model_rope"] == 6


def test_an_encoder_decoder_and_a_vision_model(calls):
    t5 = transformers.T5Config(vocab_size=96, d_model=64, d_ff=32, num_layers=1, feed_forward_proj="gated-gelu")
    stock, patched = pair(transformers.T5Model(t5).eval())
    assert_close(*(model(tokens(), decoder_input_ids=tokens())[0] for model in (patched, stock)))
    convnext = transformers.ConvNextConfig(hidden_sizes=[8, 8], depths=[1, 1], num_stages=2)  # norms over channels too
    stock, patched = pair(transformers.ConvNextModel(convnext).eval())
    picture = torch.randn(2, 3, 32, 32)  # as many columns as channels inside
    assert_close(patched(picture)[0], stock(picture)[0])
    assert calls["rmsnorm"] and calls["layernorm"]


def _whisper():
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.WhisperConfig(d_model=64, max_source_positions=10, **sizes)
    return transformers.WhisperModel(config).encoder, torch.randn(1, 80, 20)


def _siglip():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.SiglipVisionConfig(image_size=16, patch_size=8, **sizes)
    return transformers.SiglipVisionModel(config), torch.randn(1, 3, 16, 16)


@pytest.mark.parametrize("make", [_whisper, _siglip])
def test_no_step_on_a_transposed_residual_is_checked_in_python_twice(make, kernel_device, monkeypatch):
    model, x = make()
    stock, patched = (each.to(kernel_device) for each in pair(model.half().eval()))
    patched(x := x.half().to(kernel_device))
    monkeypatch.delattr("jit_kernel.patching.steps.launch._run_new")
    assert_close(patched(x)[0], stock(x)[0])


def test_the_class_of_a_patched_layer_pickles_as_the_stock_one():
    stock, patched = (type(model.model.layers[0]) for model in pair(language_model()))
    assert patched is not stock and pickle.loads(pickle.dumps(patched)) is stock
