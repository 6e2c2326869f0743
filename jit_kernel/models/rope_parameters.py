"""From one layer type's RoPE parameters to its frequencies."""

import math
from dataclasses import dataclass

from . import families
from .config import Fields

SUPPORTED_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional", "mrope")
_READ = (
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings",
    "max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim",
    "low_freq_factor", "high_freq_factor", "alpha", "long_factor", "short_factor", "long_mscale", "short_mscale",
    "mrope_section", "mrope_interleaved",
)  # fmt: skip
# The first scales whole queries, outside RoPE. The others change nothing at inference.
_BESIDE_THE_POINT = ("llama_4_scaling_beta", "finetuned", "interleaved")
_MAX_HEAD_DIM = 1 << 16


def rope_type(fields: Fields) -> str:
    parameters = fields.layers[0]
    name = Fields(parameters).text("rope_type", default="default")
    name = "longrope" if name == "su" or (name == "yarn" and "long_factor" in parameters) else name  # early Phi-3
    if name not in SUPPORTED_TYPES:
        raise ValueError(f"the RoPE type {name!r} is not supported; these are: {', '.join(SUPPORTED_TYPES)}")
    if name == "default" and parameters.get("factor") not in (None, 1):
        raise ValueError("the RoPE parameters have a factor but no rope_type that says how to apply it")
    if parameters.get("attn_factor", 1) != 1:
        raise ValueError(
            "the RoPE parameters have attn_factor, which vLLM multiplies into the attention factor and transformers "
            "ignores; remove it, and state the attention_factor that you want"
        )
    for key, value in parameters.items():
        is_neutral = key in ("attn_factor", "extrapolation_factor") and value == 1
        if not (is_neutral or key in _READ or key in _BESIDE_THE_POINT):
            raise ValueError(f"the RoPE parameters have {key}, which is not supported")
    return name


def base(fields: Fields, family: str) -> float:
    if fields.get("rope_theta") is None:
        raise ValueError(
            f"the model config has no rope_theta, and model_type {family!r} has no default that we know: "
            "add rope_theta if this model has RoPE at all"
        )
    return fields.number("rope_theta") * fields.number("rope_ratio", default=1)  # ChatGLM's


def rotary_dim(fields: Fields, head_dim: int) -> int:
    size = fields.count("rotary_dim", default=head_dim)
    # In MLA the factor is of the whole head, and `head_dim` is its rotary part already.
    if fields.get("partial_rotary_factor") is not None and fields.get("qk_rope_head_dim") is None:
        stated, size = size, int(head_dim * min(fields.number("partial_rotary_factor"), 2))
        if fields.get("rotary_dim") is not None and stated != size:
            raise ValueError(f"rotary_dim is {stated}, but partial_rotary_factor makes it {size}")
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
    is_stated = fields.get("factor") is not None
    factor = fields.number("factor") if is_stated else fields.count("max_position_embeddings") / length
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


def ntk_base(fields: Fields, base: float, size: int, length: int) -> float:
    """The base that dynamic scaling arrives at for sequences of `length`. Hunyuan's alpha fixes it."""
    if fields.layers[0].get("alpha"):
        stretch = fields.number("alpha")
    else:
        stretch = 1 + fields.number("factor") * max(length / fields.count("max_position_embeddings") - 1, 0)
    return base * stretch ** (size / max(size - 2, 1))


def longrope(fields: Fields, plain: list[float], length: int) -> tuple[list[float], float]:
    """The frequencies and the attention factor for sequences of `length`."""
    original = original_length(fields)
    regime = "long" if length > original else "short"
    divisors = fields.get(f"{regime}_factor")
    if not isinstance(divisors, (list, tuple)) or len(divisors) != len(plain):
        raise ValueError(f"{regime}_factor must list a number for each of the {len(plain)} rotary pairs")
    factor = fields.number("factor", default=fields.count("max_position_embeddings") / original)
    gain = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
    values = [
        rate / Fields({f"{regime}_factor": by}).number(f"{regime}_factor")
        for rate, by in zip(plain, divisors, strict=True)
    ]
    return values, fields.number(f"{regime}_mscale", "attention_factor", default=gain)


def mrope_axes(fields: Fields, family: str, pairs: int) -> tuple[int, ...] | None:
    """The position axis of each pair, or None for a model with one axis."""
    sections = fields.get("mrope_section")
    if sections is None and rope_type(fields) != "mrope":
        return None
    interleaved = fields.flag("mrope_interleaved", default=family in families.INTERLEAVED_MROPE)
    is_usual = "mrope_section" in families.defaults(family) and interleaved == (family in families.INTERLEAVED_MROPE)
    if family and not is_usual:
        raise ValueError(f"this mrope layout of model_type {family!r} is not supported")
    counts = isinstance(sections, (list, tuple)) and all(type(count) is int and count >= 0 for count in sections)
    if not counts or len(sections) != 3 or (sum(sections) != pairs and not interleaved):
        raise ValueError(f"mrope_section must be 3 counts that add up to the {pairs} rotary pairs, got {sections!r}")
    if interleaved:
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
