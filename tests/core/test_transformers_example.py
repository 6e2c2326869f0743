"""Our ops inside transformers' own models."""

import copy

import pytest
import torch

pytest.importorskip("transformers", reason="needs transformers")

from examples.model_shapes import SHAPES, random_model
from examples.patch_transformers import CACHE_KEYWORD, patch


def logits(model, ids):
    """A prefill, then one decoding step from the cache."""
    prefill = model(ids[:, :-1], use_cache=True)
    step = model(ids[:, -1:], **{CACHE_KEYWORD: getattr(prefill, CACHE_KEYWORD)})
    return prefill.logits.float(), step.logits.float()


@pytest.mark.parametrize("name", SHAPES)
@torch.no_grad()
def test_logits_are_as_close_to_float32_as_the_stock_model_is(name, real_device, record_property):
    torch.manual_seed(0)
    small = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    exact = random_model(name, layers=2, device=real_device, **small if real_device == "cpu" else {})
    exact.bfloat16().float()  # all three hold the same weights
    stock = copy.deepcopy(exact).bfloat16()
    # Casting a model rounds its frequencies too, which loading it in bfloat16 does not.
    for model in (exact, stock):
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(real_device)
    ids = torch.randint(32000, (2, 40 if real_device == "cpu" else 1100), device=real_device)
    runs = logits(exact, ids), logits(stock, ids), logits(patch(stock), ids)
    for step, (wanted, theirs, ours) in zip(("prefill", "decode"), zip(*runs, strict=True), strict=True):
        ratio = ((ours - wanted).norm() / (theirs - wanted).norm()).item()
        record_property(step, ratio)
        assert ratio <= 1.1
