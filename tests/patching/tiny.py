"""Tiny random models, and how their results are compared."""

import copy

import pytest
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


LATENT = {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 1}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_CHANGES = {
    "granite": {"residual_multiplier": 0.3},
    "smollm3": {"no_rope_layers": [1, 0]},
    "deepseek_v3": LATENT,
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _HYBRID),
    **dict.fromkeys(["gemma3_text", "olmo3"], _SLIDING),
    "gemma4_text": {
        "layer_types": 2 * _SLIDING["layer_types"],
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 128,
        "vocab_size_per_layer_input": VOCABULARY,
    },
}
_PICTURE, _PICTURE_START = VOCABULARY - 1, VOCABULARY - 2


def _config(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    kind = transformers.CONFIG_MAPPING[model_type]
    default = kind().to_dict()
    sizes = {
        key: value
        for key, value in _SIZES.items()
        if default.get(default_key := kind.attribute_map.get(key, key)) is not None or key.endswith("heads")
        if not isinstance(getattr(kind, default_key, None), property)
        and not isinstance(getattr(kind, key, None), property)
    }
    return kind(**sizes | _CHANGES.get(model_type, {}) | changes)


def _vision_language_model():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    sizes = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 128}
    config = transformers.Qwen3VLConfig(
        text_config=_config("qwen3_vl_text", rope_parameters=rope).to_dict(),
        vision_config={**sizes, "patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        image_token_id=_PICTURE,
        vision_start_token_id=_PICTURE_START,
    )
    return transformers.Qwen3VLForConditionalGeneration(config)


def language_model(model_type="qwen3", dtype=torch.float16, **changes):
    if model_type == "qwen3_vl":
        return shaken(_vision_language_model()).to(dtype)
    return shaken(transformers.AutoModelForCausalLM.from_config(_config(model_type, **changes))).to(dtype)


def inputs(model, batch=2):
    """With a picture in each prompt, if the model can see."""
    ids = tokens(batch)
    if not hasattr(model.config, "vision_config"):
        return {"input_ids": ids}
    ids = ids % _PICTURE_START
    ids[:, 2], ids[:, 3:7] = _PICTURE_START, _PICTURE
    pixels = torch.randn(16 * batch, 24, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    grids = torch.tensor([[1, 4, 4]] * batch)
    return {
        "input_ids": ids,
        "pixel_values": pixels,
        "image_grid_thw": grids,
        "mm_token_type_ids": (ids == _PICTURE).int(),
    }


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
