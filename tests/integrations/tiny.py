"""Tiny random models, and how their results are compared."""

import copy

import torch
import transformers

import jit_kernel as jk

VOCABULARY = 96
_SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=128, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=1, head_dim=64, max_position_embeddings=64, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    sliding_window=8, moe_intermediate_size=32, shared_expert_intermediate_size=32, n_group=1, topk_group=1,
    # Every expert takes every token, so that no rounding changes a route.
    num_experts=2, num_local_experts=2, n_routed_experts=2, num_experts_per_tok=2,
)  # fmt: skip


def shaken(model):
    """Norms start out neutral and attention flat, which would hide a mix-up."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 2 and "embed" not in name:
                weight.normal_(std=weight.shape[1] ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.2)
    return model.eval()


def language_model(model_type="qwen3", dtype=torch.float16, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    default = kind()
    sizes = {
        key: value for key, value in _SIZES.items() if getattr(default, key, None) is not None or key.endswith("heads")
    }
    config = kind(
        **{key: value for key, value in sizes.items() if not isinstance(getattr(kind, key, None), property)} | changes
    )
    return shaken(transformers.AutoModelForCausalLM.from_config(config)).to(dtype)


def tokens(batch=2, length=12):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))


def error(got, wanted):
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()


def assert_close(got, wanted):
    """Within rounding, for two tiny layers."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert error(got, wanted) < {torch.float32: 2e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}[got.dtype]


def pair(stock):
    """The model and a patched copy."""
    jk.patch(patched := copy.deepcopy(stock))
    return stock, patched
