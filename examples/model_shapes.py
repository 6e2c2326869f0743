"""transformers models with real layer shapes and random weights, for trying `patch` with no download."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-8B": dict(
        model_type="qwen3", hidden_size=4096, intermediate_size=12288, num_attention_heads=32, num_key_value_heads=8,
        head_dim=128, rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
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


def random_model(name: str, *, layers: int, device: str, **changes: Any) -> Any:
    """In float32, with a small vocabulary."""
    sizes = {"num_hidden_layers": layers, "vocab_size": 32000, "max_position_embeddings": 32768}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name] | sizes | changes))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "norm" in key:  # they start out neutral, which would hide a mix-up
                weight.add_(torch.randn_like(weight), alpha=0.2)
    return model.eval()
