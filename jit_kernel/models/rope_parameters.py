"""Reads RoPE's parameters from a model configuration, in the old spelling or the new."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import families
from .config import Fields, ModelConfig

SUPPORTED_TYPES = ("default", "linear", "yarn", "llama3", "mrope")
_MAX_HEAD_DIM = 1 << 16


def by_layer_type(config: ModelConfig) -> dict[str | None, Mapping[str, Any]]:
    """Under the key None if all layers are alike."""
    given = config.section("rope_scaling", "rope_parameters")
    if any(isinstance(value, Mapping) for value in given.values()):
        return {name: Fields(given).section(name) for name, value in given.items() if value is not None}
    if config.get("rope_local_base_freq") or config.family in families.SCALE_FULL_ATTENTION_ONLY:
        return {"full_attention": given, "sliding_attention": {}}
    return {None: given}


def for_layer(config: ModelConfig, layer_type: str | None) -> Fields:
    layers = by_layer_type(config)
    if layer_type is None and len(layers) == 1:
        layer_type = next(iter(layers))
    if None not in layers and layer_type not in layers:
        raise ValueError(
            f"this model's RoPE differs by layer: layer_type must be one of {list(layers)}, got {layer_type!r}"
        )
    if any(word in str(config.get("per_layer_config")) for word in ("head_dim", "rope", "rotary")) or (
        layer_type == "full_attention" and config.get("global_head_dim")
    ):
        raise ValueError("head sizes that differ by layer (per_layer_config, global_head_dim) are not supported")
    local = {"rope_theta": config.get("rope_local_base_freq")} if layer_type == "sliding_attention" else {}
    return Fields(layers[None if None in layers else layer_type], local, *config.layers)


def rope_type(fields: Fields) -> str:
    name = Fields(fields.layers[0]).text("rope_type", "type", default="default")
    if name not in SUPPORTED_TYPES:
        raise ValueError(f"the RoPE type {name!r} is not supported; these are: {', '.join(SUPPORTED_TYPES)}")
    if name == "default" and fields.layers[0].get("factor") not in (None, 1):
        raise ValueError("the RoPE parameters have a factor but no rope_type that says how to apply it")
    return name


def rotary_dim(fields: Fields, head_dim: int) -> int:
    share = fields.number("partial_rotary_factor", "rotary_pct", default=1.0)
    size = int(head_dim * min(share, 2)) if share != 1 else fields.count("rotary_dim", default=head_dim)
    if size % 2 or not 0 < size <= head_dim <= _MAX_HEAD_DIM:
        raise ValueError(
            f"the rotary dimension must be even and fit a head of at most {_MAX_HEAD_DIM}, got {size} of {head_dim}"
        )
    return size


def original_length(fields: Fields) -> int:
    # A value at the top level of the config outranks the one among the RoPE parameters.
    name = "original_max_position_embeddings"
    length = Fields(*fields.layers[1:]).get(name, default=fields.get(name, "max_position_embeddings"))
    return Fields({name: length}).count(name)


@dataclass(frozen=True)
class Ramp:
    """Frequencies are divided by `factor` from pair `high` on, and blended in from pair `low`."""

    factor: float = 1.0
    low: float = 0.0
    high: float = 0.0
    attention_factor: float = 1.0


def yarn_ramp(fields: Fields, base: float, size: int) -> Ramp:
    length = original_length(fields)
    # max_position_embeddings only stands in for a missing factor; many configs leave it unscaled.
    factor = (
        fields.number("factor")
        if fields.get("factor") is not None
        else fields.count("max_position_embeddings") / length
    )
    if base == 1:
        raise ValueError("YaRN needs a rope_theta other than 1")

    def pair_turning(name: str, default: float) -> float:
        """The pair that turns so many times over the original length."""
        turns = fields.number(name) if fields.get(name) else default
        return size / 2 * math.log(length / (2 * math.pi * turns), base)

    low, high = pair_turning("beta_fast", 32), pair_turning("beta_slow", 1)
    if fields.flag("truncate", default=True):
        low, high = math.floor(low), math.ceil(high)
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        gain = (1 + growth * fields.number("mscale")) / (1 + growth * fields.number("mscale_all_dim"))
    return Ramp(factor, max(low, 0), min(high, size - 1), fields.number("attention_factor", default=gain))


def llama3_frequencies(fields: Fields, plain: list[float]) -> list[float]:
    factor, length = fields.number("factor"), original_length(fields)
    slow, fast = fields.number("low_freq_factor"), fields.number("high_freq_factor")
    if fast < slow:
        raise ValueError(f"high_freq_factor must be at least low_freq_factor, got {fast:g} and {slow:g}")
    scaled = []
    for frequency in plain:
        turns = length * frequency / (2 * math.pi)
        kept = 1.0 if turns >= fast else 0.0 if turns <= slow else (turns - slow) / (fast - slow)
        scaled.append(frequency * (kept + (1 - kept) / factor))
    return scaled


def mrope_axes(fields: Fields, family: str, pairs: int) -> tuple[int, ...] | None:
    """The position axis of each pair, or None for a model with one axis."""
    sections = fields.get("mrope_section")
    if sections is None and rope_type(fields) != "mrope":
        return None
    if family not in families.KNOWN_MROPE:
        raise ValueError(f"the mrope layout of model_type {family!r} is not supported")
    counts = isinstance(sections, (list, tuple)) and all(type(count) is int and count >= 0 for count in sections)
    if not counts or len(sections) != 3 or sum(sections) != pairs:
        raise ValueError(f"mrope_section must be 3 counts that add up to the {pairs} rotary pairs, got {sections!r}")
    if fields.flag("mrope_interleaved", default=False):
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
