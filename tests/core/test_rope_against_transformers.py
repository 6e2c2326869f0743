"""RopeConfig against transformers' own rotary modules, for every model type: right or refused, never wrong."""

import copy
import functools
import importlib
import inspect
import json
import re
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from jit_kernel import RopeConfig

transformers = pytest.importorskip("transformers", reason="needs transformers")

SIZES = {"hidden_size": 1536, "num_attention_heads": 16, "max_position_embeddings": 4096, "vocab_size": 200000}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# Besides each class's own defaults, files that leave most to the class.
SPARSE = {
    "nothing stated": SIZES,
    "base": {**SIZES, "rope_theta": 54321.0},
    "yarn": {**SIZES, "rope_theta": 54321.0, "rope_scaling": YARN},
    "linear": {**SIZES, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 54321.0}},
}
# transformers drops a value that these files state, where we apply it.
THEY_DROP = {
    "base": "cosmos3_edge_text gpt_neox gpt_neox_japanese muse_spark_text olmo3",
    "yarn": "cohere2_moe gpt_neox gpt_neox_japanese mistral4 olmo3",
    "linear": "gemma3_text gemma3n_text olmo3 step3p5 t5gemma2_decoder t5gemma2_text",
}


class SineTable(torch.nn.Module):
    """Older releases give GPT-J and CodeGen a function that makes a table, and no rotary module."""

    def __init__(self, make, config):
        super().__init__()
        self.table = make(config.n_positions, config.rotary_dim)

    def forward(self, _, positions):
        return self.table[positions]


def rotary_classes(config):
    try:
        module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    except ImportError:  # transformers has only its config
        return None
    classes = [
        value for name, value in vars(module).items() if inspect.isclass(value) and re.search("Rotary|Rope|RoPE", name)
    ]
    if not classes and hasattr(config, "rotary_dim") and hasattr(module, "create_sinusoidal_positions"):
        return [functools.partial(SineTable, module.create_sinusoidal_positions)]
    own = [value for value in classes if type(config).__name__ in str(inspect.signature(value.__init__))]
    return own or [value for value in classes if not re.search("Vision|Attention|Config", value.__name__)]


def their_waves(rotary, positions, layer_type):
    """Cosines and sines, [tokens, columns]."""
    extra = {"layer_type": layer_type} if "layer_type" in inspect.signature(rotary.forward).parameters else {}
    result = rotary(torch.zeros(1, positions.shape[-1], 8), positions, **extra)
    if type(rotary).__name__.startswith(("GPTJ", "CodeGen")):
        result = result[::-1]
    if torch.is_tensor(result):
        result = (result.real, result.imag) if result.is_complex() else result.chunk(2, -1)[::-1]
    return [wave.reshape(positions.shape[-1], -1).double() for wave in result]


def agree(ours, rotary, layer_type, length=40):
    """Theirs has each pair once, in both halves, or twice in a row. None if it is not called like a text model's."""
    axes, pairs = ours.axis_map(), torch.arange(ours.rotary_dim // 2)
    has_axes = hasattr(rotary, "mrope_section")
    positions = torch.randint(40, (3, 1, 9) if has_axes else (1, 9), generator=torch.Generator().manual_seed(0))
    try:  # the last token shows it the length
        waves = their_waves(
            rotary, torch.cat([positions, torch.full_like(positions[..., :1], length - 1)], -1), layer_type
        )
    except (TypeError, ValueError, RuntimeError, AttributeError, KeyError):
        return None
    if has_axes != (axes is not None):
        return False
    rows = positions[axes, 0].T if has_axes else positions.T
    halves = [half[rows, pairs] for half in ours.cos_sin_cache(40, dtype=torch.float64).chunk(2, 1)]
    return any(
        all(
            wave[:-1].shape == spread(half).shape and torch.allclose(wave[:-1], spread(half), atol=3e-5)
            for wave, half in zip(waves, halves, strict=True)
        )
        for spread in (lambda half: half, lambda half: half.repeat(1, 2), lambda half: half.repeat_interleave(2, 1))
    )


def verdicts(config, sources):
    """For each source and each kind of layer: "right", "refused", "wrong" or "not comparable"."""
    config = config.get_text_config()
    rotaries = []
    for rotary in rotary_classes(config) or ():
        try:
            rotaries.append(rotary(config))
        except Exception:  # it is for another part of the model
            continue
    parameters = getattr(config, "rope_parameters", None) or {}
    for layer_type in [name for name, value in parameters.items() if isinstance(value, dict)] or [None]:
        for source in sources:
            try:
                ours = RopeConfig.from_hf(source, layer_type=layer_type)
            except ValueError:
                yield "refused"
                continue
            answers = {agree(ours, rotary, layer_type) for rotary in rotaries}
            yield (
                "right"
                if True in answers
                else "wrong"
                if False in answers or rotary_classes(config) == []
                else "not comparable"
            )


def made(model_type, **values):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    except Exception:  # it needs other values, or another package
        return None


def test_no_model_type_is_read_wrongly():
    transformers.logging.set_verbosity_error()
    counts, wrong = Counter(), []
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118  (it cannot be iterated)
        if not (config := made(model_type)):
            continue
        try:
            config.get_text_config()
        except ValueError:  # it has several
            continue
        cases = {"defaults": (config, [config, json.loads(config.to_json_string())])}
        if getattr(config, "rope_parameters", None) and not config.sub_configs:
            for label, values in SPARSE.items():
                if model_type not in THEY_DROP.get(label, "").split() and (sparse := made(model_type, **values)):
                    cases[label] = (sparse, [{"model_type": model_type, **values}])
        for label, case in cases.items():
            found = set(verdicts(*case))
            counts.update((label, verdict) for verdict in found)
            wrong += [(model_type, label)] * ("wrong" in found)
    assert not wrong, " ".join(map(str, wrong)) + str(counts)
    # Refusing everything, or comparing nothing, would not do.
    has_fewer_types = Version(transformers.__version__) < Version("5.27")  # as on Python 3.10
    defaults, yarn = (250, 125) if has_fewer_types else (280, 130)
    assert counts["defaults", "right"] >= defaults and counts["yarn", "right"] >= yarn, counts
    assert counts["defaults", "not comparable"] <= 12, counts


@pytest.mark.parametrize("length", [None, 1024, 1025, 4096, 9000])
@pytest.mark.parametrize(
    ("model_type", "scaling"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 2.0}),
        (
            "phi3",
            {
                "rope_type": "longrope",
                "short_factor": [1 + i / 50 for i in range(48)],
                "long_factor": [2.0 + i for i in range(48)],
            },
        ),
    ],
)
def test_frequencies_that_depend_on_the_length(model_type, scaling, length):
    values = {**SIZES, "rope_theta": 1e4, "original_max_position_embeddings": 1024, "rope_scaling": scaling}
    config = made(model_type, **values)
    ours = RopeConfig.from_hf({"model_type": model_type, **values}, max_position=length)
    assert agree(ours, rotary_classes(config)[0](config), None, ours.max_position)
    assert ours.max_position == (length or {"llama": 4096, "phi3": 1024}[model_type]) and ours.fused_arguments() is None
    if length is None:
        with pytest.raises(ValueError, match="give max_position=5000 to from_hf"):
            ours.cos_sin_cache(5000)


def test_a_language_model_that_rotates_nothing_is_refused_whatever_its_file_says():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as language_models

    refused = 0
    for model_type in language_models:
        folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[model_type])).parent
        source = "".join(file.read_text() for file in folder.glob("modeling_*.py"))
        is_whole = source and not getattr(transformers.CONFIG_MAPPING[model_type], "sub_configs", None)
        if model_type == "nemotron_h" or (is_whole and not re.search(r"rotary|rope(?!r)", source, re.IGNORECASE)):
            with pytest.raises(ValueError, match="has no RoPE"):
                RopeConfig.from_hf({"model_type": model_type, **SPARSE["base"]})
            refused += 1
    assert refused > 40


LAYERS = {
    "full_attention": {**YARN, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


@pytest.mark.parametrize(
    ("model_type", "values"),
    [
        ("laguna", {"rope_parameters": {**LAYERS, "original_max_position_embeddings": 512}}),
        ("mimo_v2_flash", {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334}),
    ],
)
def test_layer_types_in_the_spelling_of_their_published_files(model_type, values):
    values = {**SIZES, **values, "num_hidden_layers": 2, "layer_types": list(LAYERS)}
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    assert list(verdicts(made(model_type, **values), [{"model_type": model_type, **values}])) == ["right"] * 2
