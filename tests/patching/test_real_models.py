"""A pretrained model, and real layer shapes on the GPU."""

import copy
import subprocess
import sys

import pytest
import torch

import jit_kernel as jk
from tools.bench.model_shapes import DIFFUSION_MODELS, LANGUAGE_MODELS, cast, diffusion_model, language_model

from ..conftest import ROOT

transformers = pytest.importorskip("transformers", reason="needs transformers")

from . import tiny  # noqa: E402


def test_smollm2_generates_the_same_text(smol, real_device, calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol, padding_side="left")
    prompts = tokenizer(["The capital of France is", "1, 2, 3, 4, 5, 6,"], padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float16).to(real_device)
    wanted = model.generate(**prompts.to(real_device), max_new_tokens=6, do_sample=False)
    assert not jk.patch(model).left
    assert torch.equal(model.generate(**prompts, max_new_tokens=6, do_sample=False), wanted)
    assert "Paris" in tokenizer.decode(wanted[0]) and calls["model_rope"] == calls["fused_add_rmsnorm"] == 6 * 30


@pytest.mark.slow
def test_the_example(smol):
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "patch_transformers.py", smol], text=True)
    assert "30 x LlamaAttention: RoPE" in printed and "Paris" in printed.splitlines()[-1]


def test_generate_batch(real_device, calls):
    prompts, texts = [tiny.tokens(1, length)[0].tolist() for length in (3, 9, 14)], []
    for model in tiny.pair(tiny.language_model(dtype=torch.float32).to(real_device)):
        config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
        results = model.generate_batch(prompts, config, continuous_batching_config=batching, progress_bar=False)
        texts.append(sorted((result.prompt_ids, result.generated_tokens) for result in results.values()))
    assert texts[0] == texts[1] and all(len(generated) == 4 for _, generated in texts[1]) and calls["rmsnorm"]


def assert_as_close_as_stock(exact, run, record_property):
    """`run(model, dtype)` gives some results."""
    stock = cast(copy.deepcopy(exact), torch.bfloat16)
    wanted = run(cast(cast(exact, torch.bfloat16), torch.float32), torch.float32)  # all hold the same weights
    theirs = run(stock, torch.bfloat16)
    jk.patch(stock)
    for index, ours in enumerate(run(stock, torch.bfloat16)):
        record_property(
            f"ratio {index}", ratio := tiny.error(ours, wanted[index]) / tiny.error(theirs[index], wanted[index])
        )
        assert ratio <= 1.1


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_is_as_close_to_float32_as_the_stock_one(name, real_device, record_property, calls):
    small = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    exact = language_model(name, layers=2, device=real_device, **small if real_device == "cpu" else {})
    ids = torch.randint(32000, (2, 40 if real_device == "cpu" else 1100), device=real_device)

    def prefill_and_decode(model, dtype):
        prefill = model(ids[:, :-1], use_cache=True)
        cache = {key: value for key, value in prefill.items() if key != "logits"}
        return prefill.logits, model(ids[:, -1:], **cache).logits

    assert_as_close_as_stock(exact, prefill_and_decode, record_property)
    assert calls["model_rope"] == 4


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("name", DIFFUSION_MODELS)
def test_a_diffusion_model_is_as_close_to_float32_as_the_stock_one(name, record_property, calls):
    pytest.importorskip("diffusers", reason="needs diffusers")
    exact, arguments = diffusion_model(name, device="cuda")
    assert_as_close_as_stock(
        exact, lambda model, dtype: [torch.stack(list(model(**arguments(dtype))[0]))], record_property
    )
    assert calls["model_rope"]
