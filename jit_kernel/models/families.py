"""What config files leave unsaid about a model family, by `model_type` less any "_text"."""

from typing import Any

_GEMMA = {"head_dim": 256, "rope_theta": 1e4, "hidden_activation": "gelu_pytorch_tanh"}
_GLM = {"head_dim": 128, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_QWEN3_NEXT = {"head_dim": 256, "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_QWEN3_VL = {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_QWEN3_5 = {**_QWEN3_NEXT, "mrope_section": [11, 11, 10], "mrope_interleaved": True}

# A saved config may omit any value that equals its class's default. Gemma 3's published ones omit most.
DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: {"rope_theta": 1e4} for name in ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3_moe", "deepseek_v3")},
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3": {
        **_GEMMA,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "max_position_embeddings": 131072,
        "hidden_size": 2304,
    },
    "glm": _GLM,
    "glm4": _GLM,
    "glm4_moe": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "qwen3": {"head_dim": 128, "rope_theta": 1e4},
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_vl": {**_QWEN3_VL, "head_dim": 128},
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
}

# Other families lay out `mrope_section` in ways of their own.
KNOWN_MROPE = (
    "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm4v", "glm4v_moe", "",
)  # fmt: skip

# Their rope_scaling is for the full-attention layers only.
SCALE_FULL_ATTENTION_ONLY = ("gemma3", "olmo3")

INTERLEAVED = ("glm", "glm4", "glm4v", "cohere", "cohere2", "deepseek_v2")
NEOX = tuple(name for name in (*DEFAULTS, "mixtral", "phi3") if name not in (*INTERLEAVED, "deepseek_v3"))
NO_QK_NORM = ("llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "gemma", "gemma2", "glm", "glm4")
OFFSET_NORM_WEIGHT = ("gemma3", "qwen3_next", "qwen3_5", "qwen3_5_moe")
