"""Generates with a patched model, and judges each step by the stock model on the same tokens."""

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="needs transformers")

from jit_kernel.generate.decoder import CACHE_NAME  # noqa: E402

from ..patching import tiny  # noqa: E402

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
        assert ours.get_seq_length() == theirs.get_seq_length() and ours.keys.is_contiguous()
        tiny.assert_close(ours.keys, theirs.keys)
        tiny.assert_close(ours.values, theirs.values)


def reasons(seen):
    return " | ".join(reason for reason in seen.stock if reason.startswith("no graph"))
