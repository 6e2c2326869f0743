"""Generates with a patched model, and judges each step by the stock model on the same tokens."""

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="needs transformers")

from jit_kernel.generate.decoder import CACHE_NAME  # noqa: E402
from jit_kernel.torch_bridge.walk import tensors_in  # noqa: E402

from ..patching import tiny  # noqa: E402

# One family for each kind of state or attention, with the ops that its step must have.
KINDS = {
    "qwen3_5_text": {"delta_rule", "decode_attention"},
    "mamba": {"glue"},
    "qwen3_vl": {"decode_attention"},  # positions with several axes
    "gemma4_text": {"decode_attention"},  # layers that share a cache
    "gpt_oss": {"transposed_matvec"},  # sinks
    "deepseek_v3": {"decode_attention"},  # a latent cache
}
STEPS = 4
GREEDY = {"max_new_tokens": STEPS + 1, "do_sample": False, "eos_token_id": None}


def models(device, name="llama", dtype=torch.float16, **changes):
    return tuple(model.to(device) for model in tiny.pair(tiny.language_model(name, dtype, **changes)))


def prompt(device, batch=2, length=12, pad=3):
    """All rows but the first are padded on the left."""
    ids = tiny.tokens(batch, length).to(device)
    mask = torch.ones_like(ids)
    mask[1:, :pad] = 0
    return {"input_ids": ids, "attention_mask": mask}


def forced(model, sequences, given, **options):
    """Its output when it is made to choose these tokens, so that a near-tie cannot lead it elsewhere."""

    def choose(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, sequences[:, ids.shape[1], None], 0)

    options = GREEDY | {"max_new_tokens": sequences.shape[1] - given["input_ids"].shape[1]} | options
    return model.generate(
        **given, **options, logits_processor=[choose], output_logits=True, return_dict_in_generate=True
    )


def assert_like_stock(stock, patched, given, **options):
    """Through transformers' loop, which gives the logits, and through ours. Gives the output of the first."""
    got = patched.generate(**given, **GREEDY | options, output_logits=True, return_dict_in_generate=True)
    wanted = forced(stock, got.sequences, given, **options)
    for ours, theirs in zip(got.logits, wanted.logits, strict=True):
        tiny.assert_close(ours.to(stock.dtype), theirs.to(stock.dtype))
    assert torch.equal(patched.generate(**given, **GREEDY | options), got.sequences)
    return got, wanted


def assert_same_cache(got, wanted):
    for ours, theirs in zip(got[CACHE_NAME].layers, wanted[CACHE_NAME].layers, strict=True):
        if isinstance(theirs, transformers.cache_utils.DynamicLayer):
            assert ours.get_seq_length() == theirs.get_seq_length()
        for mine, stock in zip(*(tensors_in(vars(layer)) for layer in (ours, theirs)), strict=True):
            assert mine.dtype == stock.dtype
            tiny.assert_close(mine.half(), stock.half())


def reasons(seen):
    return " | ".join(reason for reason in seen.stock if reason.startswith("no graph"))
