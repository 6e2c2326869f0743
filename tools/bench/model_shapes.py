"""Models with real layer shapes and random weights, so that nothing is downloaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_QWEN3 = dict(model_type="qwen3", num_key_value_heads=8, head_dim=128, rope_theta=1e6)

LANGUAGE_MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": dict(_QWEN3, hidden_size=1024, intermediate_size=3072, num_attention_heads=16),
    "Qwen3-8B": dict(_QWEN3, hidden_size=4096, intermediate_size=12288, num_attention_heads=32),
    "Gemma-3-4B": dict(
        model_type="gemma3_text", hidden_size=2560, intermediate_size=10240, num_attention_heads=8,
        num_key_value_heads=4, head_dim=256, sliding_window=1024, sliding_window_pattern=2,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "Llama-3.1-8B": dict(
        model_type="llama", hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8,
        rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3},
    ),
}  # fmt: skip
DIFFUSION_MODELS = ("Flux", "Qwen-Image", "Wan", "Flux.2", "Z-Image", "HunyuanVideo")


def _with_random_norms(model: Any) -> Any:
    """They start out neutral, which would hide a mix-up."""
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "norm" in key and weight.dim() == 1:
                weight.add_(torch.randn_like(weight), alpha=0.2)
    return model.eval()


def cast(model: Any, dtype: torch.dtype) -> Any:
    """Its parameters alone. Its buffers hold RoPE's frequencies, which loading a checkpoint does not round either."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def language_model(name: str, *, layers: int, device: str, **changes: Any) -> Any:
    """In float32, with a small vocabulary."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"num_hidden_layers": layers, "vocab_size": 32000, "max_position_embeddings": 32768}
    with torch.device(device):
        config = AutoConfig.for_model(**LANGUAGE_MODELS[name] | sizes | changes)
        return _with_random_norms(AutoModelForCausalLM.from_config(config))


def diffusion_model(
    name: str, *, device: str, tiny: bool = False, batch: int = 1, **changes: Any
) -> tuple[Any, Callable[[torch.dtype], dict[str, Any]]]:
    """A few blocks in float32, and a function that gives one step's arguments in a dtype.

    The pictures are 1024², and the videos have 17,160 tokens. Wan has the width of its 5B model.
    """
    import diffusers

    heads, layers, side, text, width = (2, 2, 4, 5, 32) if tiny else (24, 4, 64, 512, 4096)
    sizes = {"num_attention_heads": heads, "attention_head_dim": 128, "num_layers": layers} | changes
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    fixed: dict[str, Any] = {"timestep": torch.full((batch,), 0.5, device=device), "return_dict": False}
    cast_too = {"hidden_states": randn(batch, side * side, 64), "encoder_hidden_states": randn(batch, text, width)}
    video = randn(batch, 16, *((2, 4, 6) if tiny else (11, 60, 104)))
    with torch.device(device):
        if name == "Flux":
            blocks = {"num_layers": 2, "num_single_layers": layers}
            model = diffusers.FluxTransformer2DModel(joint_attention_dim=width, **sizes | blocks)
            grid = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2)
            fixed |= {"img_ids": grid, "txt_ids": torch.zeros(text, 3)}
            cast_too["pooled_projections"] = randn(batch, 768)
        elif name == "Flux.2":
            blocks = {"num_attention_heads": heads if tiny else 48, "num_layers": 1 + tiny, "num_single_layers": layers}
            model = diffusers.Flux2Transformer2DModel(in_channels=64, joint_attention_dim=width, **sizes | blocks)
            grid = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2, torch.zeros(1))
            fixed |= {"img_ids": grid, "txt_ids": torch.arange(text)[:, None] * torch.eye(4)[3]}
            fixed["guidance"] = torch.full((batch,), 4.0)
        elif name == "Z-Image":
            heads = heads if tiny else 30
            sizes = {"dim": 128 * heads, "n_heads": heads, "n_kv_heads": heads, "n_layers": layers} | changes
            model = diffusers.ZImageTransformer2DModel(n_refiner_layers=1, cap_feat_dim=width, **sizes)
            model.x_pad_token.data.normal_(), model.cap_pad_token.data.normal_()  # they start out uninitialised
            pictures, texts = randn(batch, 16, 1, 2 * side, 2 * side), cast_too["encoder_hidden_states"]
            fixed["t"] = fixed.pop("timestep")
            return _with_random_norms(
                model
            ), lambda dtype: fixed | {"x": list(pictures.to(dtype)), "cap_feats": list(texts.to(dtype))}
        elif name == "HunyuanVideo":
            blocks = {"num_layers": 2, "num_single_layers": layers, "num_refiner_layers": 1}
            model = diffusers.HunyuanVideoTransformer3DModel(text_embed_dim=width, **sizes | blocks)
            cast_too |= {"hidden_states": video, "pooled_projections": randn(batch, 768)}
            fixed |= {"encoder_attention_mask": torch.ones(batch, text, dtype=torch.long)}
            cast_too["guidance"] = torch.full((batch,), 6.0)
        elif name == "Qwen-Image":
            model = diffusers.QwenImageTransformer2DModel(joint_attention_dim=width, **sizes)
            fixed["img_shapes"] = [[(1, side, side)]] * batch
        else:
            model = diffusers.WanTransformer3DModel(text_dim=width, ffn_dim=64 if tiny else 14336, **sizes)
            cast_too["hidden_states"] = video
    return _with_random_norms(model), lambda dtype: fixed | {key: value.to(dtype) for key, value in cast_too.items()}
