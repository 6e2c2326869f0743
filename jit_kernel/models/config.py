"""A model configuration, whatever form it came in, with typed access to its values."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from .config_file import read_config_file
from .families import DEFAULTS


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
        own = Fields(source).section("text_config") or source
        self.family = Fields(own, source).text("model_type").removesuffix("_text")
        # A default stands in for a missing value, never for a null.
        stated = {*own, *Fields(own).section("rope_scaling", "rope_parameters")}
        super().__init__(own, {key: value for key, value in DEFAULTS.get(self.family, {}).items() if key not in stated})
        self.whole = Fields(*self.layers, source)  # for what a multimodal config may state only at its top level

    @property
    def head_dim(self) -> int:
        """The part of a head that RoPE is given: for MLA, not the whole."""
        if self.get("qk_rope_head_dim", "head_dim") is not None:
            return self.count("qk_rope_head_dim", "head_dim")
        return self.count("hidden_size") // self.count("num_attention_heads")
