"""Which RoPE parameters hold for which layers of a model, in the old spelling or the new."""

import re
from collections.abc import Mapping
from typing import Any

from . import families
from .config import Fields, ModelConfig

_USUAL_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_NOT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")

# A key that bears on RoPE is read or refused, never ignored.
_BEARS_ON_ROPE = re.compile(r"rope(?!r)|rotary|ntk|alibi|position_encoding")
_READ = re.compile(
    r"rope_(theta|scaling|parameters|local_base_freq|ratio|scaling_layers)|(compress|global|local|layer)_rope_theta"
    r"|rotary(_dim|_pct|_emb_base|_embedding_base)?|partial_rotary_factor|qk_rope_head_dim|no_rope_layer(s|_interval)"
    r"|mrope_(section|interleaved)|use_(mem_)?rope|use_dynamic_ntk|original_rope|alibi"
)
# These say how values pair up, which is the caller's to give, or are about another part of the model.
_BESIDE_THE_POINT = re.compile(r"interleave|traditional|neox|fusion|vision|audio|image|index|^ignore_keys")
# transformers ignores these beside the layer types in rope_parameters.
_BESIDE_LAYERS = ("rope_type", "type", "original_max_position_embeddings")

Parameters = Mapping[str, Any]


class NoRope(ValueError):
    """The model, or these layers of it, do not rotate."""


def _refuse_what_we_cannot_read(config: ModelConfig) -> None:
    kind = config.text("position_embedding_type", "position_embeddings_type", default="rope")
    switches = {
        "alibi": True,
        "mla_use_nope": True,
        "use_mem_rope": False,
        "use_rope": False,
        "rotary": False,
        "qk_rope_head_dim": 0,
    }
    off = [f"{name} is {config.get(name)}" for name, value in switches.items() if config.get(name) == value]
    off_by_default = config.family == "granitemoehybrid" and not config.get("position_embedding_type")
    if off or off_by_default or not re.search("rope|rotary", kind):
        raise NoRope(f"this model has no RoPE: {off[0] if off else 'its position_embedding_type is not rope'}")
    # A model with code of its own may reuse such a family's name, and then says that it rotates.
    says_so = config.get("position_embedding_type", "position_embeddings_type") or config.section("attn_config").get(
        "rope"
    )
    if config.family in families.NO_ROPE and not says_so:
        raise NoRope(f"this model has no RoPE: the attention of model_type {config.family!r} rotates nothing")
    if reason := families.UNSUPPORTED.get(config.family):
        raise ValueError(f"model_type {config.family!r} is not supported, since {reason}")
    named_for_vision = re.search(r"vision(_model|_encoder)?$|^mlcd$|_vit_", config.text("model_type"))
    if named_for_vision or (config.get("patch_size") and not config.get("vocab_size")):
        raise ValueError("this is a vision model, whose RoPE is 2-D if it has one; see RopeConfig.from_axes")
    for name, value in config.layers[0].items():
        if (config.family, name) == ("mimo_v2_flash", "swa_rope_theta"):
            continue
        if value and _BEARS_ON_ROPE.search(str(name)) and not (_READ.fullmatch(name) or _BESIDE_THE_POINT.search(name)):
            raise ValueError(f"the model config has {name}, which may bear on RoPE and is not supported")
    scaled = config.get("rope_scaling_layers")
    if scaled is not None and _flat_scaling(config) and scaled != list(range(config.count("num_hidden_layers"))):
        raise ValueError("rope_scaling_layers, which scales only some layers, is not supported")


def _typed(parameters: Parameters) -> dict[str, Any]:
    """Without nulls, and with the type under its new name."""
    given = {name: value for name, value in parameters.items() if value is not None}
    return {"rope_type": given["type"], **given} if "type" in given else given


def _is_by_layer(parameters: Parameters) -> bool:
    return any(isinstance(value, Mapping) for value in parameters.values())


def _flat_scaling(config: Fields) -> dict[str, Any]:
    """Both sections as one, if they scale. rope_scaling is the one that users add, so it wins."""
    sections = (config.section(name) for name in ("rope_parameters", "rope_scaling"))
    merged = {
        name: value for section in sections if not _is_by_layer(section) for name, value in _typed(section).items()
    }
    return merged if merged.get("rope_type", "default") not in ("default", "mrope") else {}


def by_layer_type(config: ModelConfig) -> dict[str | None, Parameters | None]:
    """Under the key None if all layers are alike. The value None means that those layers have no RoPE."""
    family, new, old = config.family, config.section("rope_parameters"), config.section("rope_scaling")
    outer, inner = _flat_scaling(config.outer), _flat_scaling(config)
    if any(outer.get(name, inner.get(name)) != inner.get(name) for name in ("rope_type", "factor")):
        raise ValueError(
            f"RoPE scaling stands beside {config.path}, where the language model does not see it; move it inside"
        )
    if nested := next(filter(_is_by_layer, (old, new)), None):
        layers = {name: _typed(Fields(nested).section(name)) or None for name in nested if name not in _BESIDE_LAYERS}
        if old and old is not nested:
            if family not in families.SCALE_FULL_ATTENTION_ONLY:
                raise ValueError("rope_parameters differ by layer type, so put rope_scaling's values into those")
            layers["full_attention"] = {**(layers.get("full_attention") or {}), **_typed(old)}
        return {name: parameters for name, parameters in layers.items()}
    flat = {**_typed(new), **_typed(old)}
    if family == "mimo_v2_flash" and config.get("swa_rope_theta") and not _flat_scaling(config):
        if config.get("swa_head_dim") not in (None, config.get("head_dim")):
            raise ValueError("a swa_head_dim that differs from head_dim is not supported")
        share = {"partial_rotary_factor": config.number("partial_rotary_factor", default=0.334)}
        return {
            "full_attention": {"rope_theta": config.number("rope_theta", default=5e6), **share, **flat},
            "sliding_attention": {"rope_theta": config.number("swa_rope_theta"), **share},
        }
    if family in families.MUST_STATE_LAYERS:
        raise ValueError(f"the RoPE of model_type {family!r} differs by layer type, so rope_parameters must state each")
    if family in families.MUST_STATE_SCALING and not flat:
        raise ValueError(f"model_type {family!r} has unusual RoPE parameters by default, so the config must state them")
    if family == "deepseek_v4":
        compress = {"attention_factor": 1.0, **flat, "rope_theta": config.number("compress_rope_theta", default=160000)}
        return {"main": {}, "compress": compress}
    if family.startswith("modernbert"):
        bases = {"full_attention": ("global_rope_theta", 160000), "sliding_attention": ("local_rope_theta", 10000)}
        return {kind: {**flat, "rope_theta": config.number(name, default=base)} for kind, (name, base) in bases.items()}
    if config.get("rope_local_base_freq") or family in families.SCALE_FULL_ATTENTION_ONLY:
        local = config.get("rope_local_base_freq", default=flat.get("rope_theta"))
        return {"full_attention": flat, "sliding_attention": {"rope_theta": local}}
    return {None: flat}


def _layer_types(config: ModelConfig) -> list[str]:
    stated = config.get("layer_types", "layers_block_type", default=[])
    if not (isinstance(stated, (list, tuple)) and all(isinstance(name, str) for name in stated)):
        raise ValueError(f"layer_types in the model config must be a list of strings, got {stated!r}")
    return list(stated)


def _per_layer(config: ModelConfig, layer_type: str | None) -> list[dict[str, Any]]:
    """The different settings that the layers of this type have for themselves. Layers with no RoPE are left out."""
    types, overrides = _layer_types(config), config.section("per_layer_config")
    lists = {name: config.get(name, default=[]) for name in ("no_rope_layers", "layer_rope_theta")}
    if not all(isinstance(value, (list, tuple)) for value in lists.values()):
        raise ValueError("no_rope_layers and layer_rope_theta in the model config must be lists")
    by_index = {int(index): Fields(overrides).section(index) for index in overrides if str(index).isdigit()}
    count = max(len(types), *map(len, lists.values()), max(by_index, default=0) + 1)
    chosen = [index for index in range(count) if layer_type not in types or types[index : index + 1] == [layer_type]]
    found = []
    for index in chosen:
        rotates, base = (values[index] if index < len(values) else None for values in lists.values())
        if 0 not in (rotates, base):  # despite its name, no_rope_layers has 1 where there is RoPE
            own = {
                name: value
                for name, value in by_index.get(index, {}).items()
                if re.search("head_dim|rope|rotary", name)
            }
            found.append(own if base is None else {**own, "rope_theta": base})
    return [settings for index, settings in enumerate(found) if settings not in found[:index]]


def _has_no_rope(config: ModelConfig, layer_type: str | None) -> bool:
    family = config.family
    beside_sliding = family in families.NO_ROPE_BESIDE_SLIDING and config.get("sliding_window")
    full_attention_has_none = bool(beside_sliding) or family in families.NO_ROPE_IN_FULL_ATTENTION
    return layer_type in _NOT_ATTENTION or (layer_type == "full_attention" and full_attention_has_none)


def distinct_layer_types(config: ModelConfig) -> list[str | None]:
    """The values of `layer_type` that together cover the model."""
    layers = by_layer_type(config)
    if None in layers and len(_per_layer(config, None)) > 1:
        return list(dict.fromkeys(_layer_types(config)))
    return list(layers)


def for_layer(config: ModelConfig, layer_type: str | None) -> Fields:
    """The RoPE parameters of these layers first, then the rest of the config."""
    _refuse_what_we_cannot_read(config)
    layers, stated = by_layer_type(config), _layer_types(config)
    named = [name for name, parameters in layers.items() if name and parameters is not None]
    known = dict.fromkeys([*filter(None, layers), *stated, *_USUAL_LAYER_TYPES])
    if layer_type is not None and layer_type not in known:
        raise ValueError(f"layer_type must be one of {named or list(known)}, got {layer_type!r}")
    key = layer_type = named[0] if layer_type is None and len(named) == 1 else layer_type
    if config.family == "deepseek_v4" and key and key not in layers:
        key = "main" if key == "sliding_attention" else "compress"
    own = _per_layer(config, layer_type)
    if _has_no_rope(config, layer_type) or not own or layers.get(key, {}) is None:
        raise NoRope(f"this model's {layer_type + ' ' if layer_type else ''}layers have no RoPE")
    if None not in layers and key not in layers:
        raise ValueError(f"this model's RoPE differs by layer: layer_type must be one of {named}, got {layer_type!r}")
    if len(own) > 1:
        remedy = (
            "which is not supported" if layer_type in stated else f"so layer_type must be one of {sorted({*stated})}"
        )
        raise ValueError(f"this model's RoPE or head size differs by layer ({own}), {remedy}")
    settings = own[0]
    if layer_type == "full_attention" and not config.get("per_layer_config"):
        settings = {"head_dim": config.get("global_head_dim"), **settings}
    parameters = {**(layers[None if None in layers else key] or {})}
    if "rope_theta" in settings:
        parameters["rope_theta"] = settings["rope_theta"]
    return Fields(parameters, settings, *config.layers)
