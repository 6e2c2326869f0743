"""A model configuration, whatever form it came in, with typed access to its values."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from . import families
from .config_file import read_config_file

_NESTINGS = ("text_config", "llm_config", "language_config", "thinker_config")
_OTHER_NAMES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "decoder_num_attention_heads"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "model_max_length"),
    "rope_theta": ("rotary_emb_base", "rotary_embedding_base"),
    "partial_rotary_factor": ("rotary_pct",),
    "hidden_act": ("activation_function",),
}


class Fields:
    """Looks a name up in several mappings in turn. A null counts as absent."""

    def __init__(self, *layers: Mapping[str, Any]) -> None:
        self.layers = layers

    def get(self, *names: str, default: Any = None) -> Any:
        values = (layer.get(name) for layer in self.layers for name in names)
        return next((value for value in values if value is not None), default)

    def number(self, *names: str, default: float | None = None) -> float:
        value = self.get(*names, default=default)
        if value is None:
            raise ValueError(f"the model config has no {names[0]}")
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value <= sys.float_info.max:
            raise ValueError(f"{names[0]} in the model config must be a positive number, got {value!r}")
        return float(value)

    def count(self, *names: str, default: int | None = None) -> int:
        value = self.number(*names, default=default)
        if value % 1 or value > 2**31:
            raise ValueError(f"{names[0]} in the model config must be a whole number up to 2^31, got {value:g}")
        return int(value)

    def flag(self, name: str, *, default: bool) -> bool:
        value = self.get(name, default=default)
        if not isinstance(value, bool):
            raise ValueError(f"{name} in the model config must be true or false, got {value!r}")
        return value

    def text(self, *names: str, default: str = "") -> str:
        value = self.get(*names, default=default)
        if not isinstance(value, str):
            raise ValueError(f"{names[0]} in the model config must be a string, got {value!r}")
        return value

    def section(self, *names: str) -> Mapping[str, Any]:
        """The first of these objects that is not empty."""
        for name in names:
            value = self.get(name, default={})
            if not isinstance(value, Mapping):
                raise ValueError(f"{name} in the model config must be an object, got {value!r}")
            if value:
                return value
        return {}


class ModelConfig(Fields):
    """The language model's part of a transformers config, a dict, or a config.json or its folder."""

    def __init__(self, source: object) -> None:
        if isinstance(source, (str, os.PathLike)):
            source = read_config_file(source)
        elif hasattr(source, "to_dict"):
            source = source.to_dict()
        if not isinstance(source, Mapping):
            raise TypeError(f"config must be a transformers config, a dict or a path, got {type(source).__name__}")
        self.source, parts, path = source, [source], []
        while name := next((name for name in _NESTINGS if Fields(parts[0]).section(name)), None):
            parts.insert(0, parts[0][name])
            path.append(name)
        own, *outer = parts
        self.path, self.outer = ".".join(path), Fields(*outer)
        self.family = Fields(*parts).text("model_type").removesuffix("_text_model").removesuffix("_text")
        renamed = {name: Fields(own).get(*others) for name, others in _OTHER_NAMES.items()}
        renamed["rope_theta"] = Fields(renamed, Fields(own).section("attn_config")).get("rope_theta")  # DBRX
        if self.family == "zamba2" and own.get("attention_head_dim") is None:  # it attends to two streams joined
            renamed["head_dim"] = 2 * Fields(own).count("hidden_size") // Fields(own).count("num_attention_heads")
        # A default stands in for a missing value, never for a null.
        stated = {*own, *Fields(own).section("rope_scaling"), *Fields(own).section("rope_parameters")}
        super().__init__(
            own, renamed, {key: value for key, value in families.defaults(self.family).items() if key not in stated}
        )
        self.whole = Fields(*self.layers, *outer)  # for what a multimodal config may state only at its top level


def head_dim(fields: Fields) -> int:
    """The part of a head that RoPE is given: for MLA, not the whole."""
    if name := next((name for name in ("qk_rope_head_dim", "head_dim") if fields.get(name) is not None), None):
        return fields.count(name)
    return fields.count("hidden_size") // fields.count("num_attention_heads")
