"""A patched model's decode attention stays away from cuDNN, and no other attention changes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from jit_kernel.patching.steps import attention

pytest.importorskip("transformers", reason="needs transformers")

from .tiny import assert_close, language_model, pair, tokens


def test_the_librarys_function_is_rewritten_and_others_are_left():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as stock
    from transformers.models.llama.modeling_llama import eager_attention_forward

    assert attention.interface(stock) is attention.interface(stock) is not stock
    assert attention.interface(eager_attention_forward) is eager_attention_forward


def decode(model, padded):
    """The logits of one token after a prompt, and the ops that its step ran."""
    ids, mask = tokens(2, 21).cuda(), torch.ones(2, 21, dtype=torch.long, device="cuda")
    mask[0, : 5 * padded] = 0
    with torch.no_grad():
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            logits = model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits
    return logits, " ".join(event.name for event in profile.events())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("padded", [False, True])
def test_decode_leaves_cudnn_to_other_models(name, padded):
    stock, patched = (model.cuda() for model in pair(language_model(name)))
    wanted, before = decode(stock, padded)
    with ThreadPoolExecutor(1) as pool:
        got, ran = pool.submit(decode, patched, padded).result()
    assert_close(got, wanted)
    assert "cudnn" not in ran and ("flash" in ran or "efficient" in ran)
    assert ("cudnn" in decode(stock, padded)[1]) == ("cudnn" in before)


@pytest.mark.gpu
def test_a_replaced_attention_function_is_called(monkeypatch):
    patched = pair(language_model())[1].cuda()
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, *args, **kwargs: q)
    assert "scaled_dot" not in decode(patched, False)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_a_short_prefill_leaves_cudnn_too(padded):
    stock, patched = (model.cuda() for model in pair(language_model()))
    ids, mask = tokens(2, 21).cuda(), torch.ones(2, 21, dtype=torch.long, device="cuda")
    mask[0, : 5 * padded] = 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = patched(ids, attention_mask=mask).logits
    assert_close(got[:, 5:], stock(ids, attention_mask=mask).logits[:, 5:])
    assert "cudnn" not in " ".join(event.name for event in profile.events()) and got.isfinite().all()
