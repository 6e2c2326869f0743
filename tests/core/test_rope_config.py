"""RopeConfig against transformers' own rotary embeddings, and against awkward files."""

import copy
import importlib
import json

import pytest
import torch

import jit_kernel as jk
from jit_kernel import RopeConfig
from jit_kernel.models.config import ModelConfig
from jit_kernel.prewarming.selection import select

SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "max_position_embeddings": 32768}
QWEN3 = {"model_type": "qwen3", **SIZES, "rope_theta": 1e6, "torch_dtype": "bfloat16"}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 2560, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = {
    "model_type": "gemma4_text",
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_theta": 1e4},
    },
}
DEEPSEEK_V4 = QWEN3 | {"model_type": "deepseek_v4", "rope_theta": 1e4, "rope_scaling": {"type": "yarn", **YARN}}
CONFIGS = {
    "default": QWEN3,
    "linear": QWEN3 | {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "yarn": QWEN3 | {"rope_scaling": {"type": "yarn", **YARN}},
    "yarn untruncated": QWEN3 | {"rope_parameters": {"rope_type": "yarn", "truncate": False, "beta_fast": 16, **YARN}},
    "yarn given gain": QWEN3 | {"rope_scaling": {"rope_type": "yarn", "attention_factor": 0.9, "factor": 2.0}},
    "yarn mscale": {
        "model_type": "deepseek_v3",
        **SIZES,
        "qk_rope_head_dim": 64,
        "rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **YARN},
    },
    "llama3": {"model_type": "llama", **SIZES, "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "partial": {"model_type": "glm4_moe", **SIZES, "head_dim": 128, "partial_rotary_factor": 0.25},
    "by layer": GEMMA3,
    "mrope in sections": {
        "model_type": "qwen2_vl_text",
        **SIZES,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    },
    "mrope interleaved": {
        "model_type": "qwen3_vl_text",
        **SIZES,
        "rope_scaling": {"rope_type": "default", "mrope_section": [30, 22, 12], "mrope_interleaved": True},
    },
}


def theirs(given):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(given))
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    [rotary] = (
        value for name, value in vars(module).items() if name.endswith("RotaryEmbedding") and "Vision" not in name
    )
    return config, rotary(config)


@pytest.mark.parametrize("given", CONFIGS.values(), ids=CONFIGS)
def test_tables_match_transformers(given, tmp_path):
    config, rotary = theirs(given)
    config.save_pretrained(tmp_path)
    for layer in [("full_attention",), ("sliding_attention",)] if given["model_type"] == "gemma3_text" else [()]:
        forms = (given, config, tmp_path, str(tmp_path / "config.json"), {"model_type": "outer", "text_config": given})
        ours, *others = (RopeConfig.from_hf(form, layer_type=layer[0] if layer else None) for form in forms)
        assert all(other == ours for other in others)
        rates = getattr(rotary, "_".join([*layer, "inv_freq"]))
        torch.testing.assert_close(torch.tensor(ours.frequencies), rates, rtol=2e-6, atol=0)

        axes, pairs = ours.axis_map(), torch.arange(ours.rotary_dim // 2)
        positions = torch.randint(50, (1, 9) if axes is None else (3, 1, 9), generator=torch.Generator().manual_seed(0))
        rows = positions[..., None] if axes is None else positions[axes].movedim(0, -1)
        for wanted, half in zip(
            rotary(torch.zeros(1), positions, *layer), ours.cos_sin_cache(50).chunk(2, 1), strict=True
        ):
            torch.testing.assert_close(half[rows, pairs], wanted[..., pairs], rtol=0, atol=2e-5)


@pytest.mark.parametrize("length", [32768, 40960, 131072, 1000000])
def test_yarn_scalars_do_not_depend_on_max_position_embeddings(length):
    config = RopeConfig.from_hf(CONFIGS["yarn"] | {"max_position_embeddings": length})
    gain = pytest.approx(1.138629, abs=1e-6)
    wanted = {"base": 1e6, "factor": 4, "low": 23, "high": 40, "attention_factor": gain, "rotary_dim": 128}
    assert config.fused_arguments() == wanted and config.max_position == max(length, 131072)


@pytest.mark.parametrize("name", ["default", "linear", "yarn", "yarn untruncated", "partial"])
def test_the_scalars_and_the_table_give_the_same_rotation(name, device):
    config, torch_options = RopeConfig.from_hf(CONFIGS[name]), {"device": device, "dtype": torch.float16}
    qkv, weight = torch.randn(5, 3 * 128, **torch_options), torch.ones(128, **torch_options)
    by_table, positions = qkv.clone(), torch.tensor([0, 1, 999, 16384, 32767], device=device)
    jk.fused_qk_norm_rope(
        qkv, 2, 1, 0, 128, 1e-6, weight, weight, is_neox=True, position_ids=positions, **config.fused_arguments()
    )
    jk.qk_norm_rope(by_table[:, :256], by_table[:, 256:], positions, config.cos_sin_cache(device=device), head_dim=128)
    torch.testing.assert_close(qkv, by_table)


def test_what_the_fused_op_cannot_do_has_no_scalars():
    assert [RopeConfig.from_hf(CONFIGS[name]).fused_arguments() for name in ("llama3", "mrope interleaved")] == [
        None
    ] * 2


def test_flux_turns_each_part_of_a_head_by_its_own_axis(device):
    config, sizes = RopeConfig.from_axes((16, 56, 56)), (16, 56, 56)
    q, positions = torch.randn(7, 2, 128).half(), torch.randint(64, (3, 7))
    angles = [
        row[:, None] * 1e4 ** (-torch.arange(0, size, 2).double() / size)
        for row, size in zip(positions, sizes, strict=True)
    ]
    wanted = torch.view_as_complex(q.double().view(7, 2, 64, 2)) * torch.exp(1j * torch.cat(angles, 1))[:, None]
    q, table, axes = q.to(device), config.cos_sin_cache(64, device=device), config.axis_map(device=device)
    jk.qk_norm_rope(q, q[:, :0], positions.to(device), table, norm=False, is_neox=False, axis_map=axes)
    torch.testing.assert_close(q.cpu(), torch.view_as_real(wanted).flatten(2).half())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_scaling": {"type": "axial"}}, "'axial' is not supported"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1]}},
            "short_factor must list a number for each of the 64",
        ),
        ({"rope_scaling": {"type": "yarn", "attn_factor": 0.9, **YARN}}, "attn_factor, which vLLM"),
        ({"rope_scaling": {"type": "yarn", "novelty": 3, **YARN}}, "have novelty, which is not supported"),
        ({"rope_novelty": 3}, "has rope_novelty, which may bear on RoPE"),
        ({"rope_scaling": {"type": "yarn", **YARN}, "text_config": QWEN3}, "stands beside text_config"),
        ({"rotary_dim": 32, "partial_rotary_factor": 0.5}, "rotary_dim is 32, but"),
        ({"model_type": "dinov3_vit"}, "2-D RoPE"),
        ({"model_type": "granitemoehybrid", "position_embedding_type": "nope"}, "has no RoPE"),
        ({"model_type": "falcon", "alibi": True}, "has no RoPE: alibi"),
        ({"model_type": "zamba2"}, "has no RoPE: use_mem_rope"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "no factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling .* must be an object"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}, "mrope layout of model_type 'qwen3'"),
        ({"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}, "add up to the 64"),
        ({"rope_theta": None}, "no rope_theta"),
        *(
            ({"rope_theta": value}, "rope_theta .* positive number")
            for value in ("1e6", -1, True, float("nan"), 10**400)
        ),
        ({"head_dim": 64.5}, "whole number"),
        ({"head_dim": 2**30}, "at most 65536"),
        ({"partial_rotary_factor": 1.5}, "rotary dimension"),
        (GEMMA3, "layer_type must be one of"),
    ],
)
def test_nothing_is_guessed(changes, words):
    with pytest.raises(ValueError, match=words):
        RopeConfig.from_hf(QWEN3 | changes)


@pytest.mark.parametrize(
    ("config", "layer_type", "wanted"),
    [
        (
            {
                "model_type": "mistral4",
                "head_dim": 128,
                "qk_rope_head_dim": 64,
                "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
            },
            None,
            (64, 64, 1e4, None),
        ),
        (DEEPSEEK_V4, "sliding_attention", (64, 64, 1e4, 32768)),
        (DEEPSEEK_V4, "compress", (64, 64, 16e4, 131072)),
        ({"model_type": "jetmoe", "kv_channels": 128, "rope_theta": 1e4}, None, (128, 128, 1e4, None)),
        (
            {
                "model_type": "zamba2",
                "hidden_size": 2560,
                "num_attention_heads": 32,
                "kv_channels": 80,
                "use_mem_rope": True,
                "rope_theta": 1e4,
            },
            None,
            (160, 160, 1e4, None),
        ),
        (
            {
                **SIZES,
                "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
                "rope_scaling": {"type": "yarn", **YARN},
            },
            None,
            (128, 128, 5e6, 131072),
        ),
        (
            QWEN3 | {"max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 4}},
            None,
            (128, 128, 1e6, 16384),
        ),
        (GEMMA3, "full_attention", (256, 256, 1e6, 131072)),
        (GEMMA4, "full_attention", (512, 512, 1e6, None)),
        (GEMMA4, "sliding_attention", (256, 256, 1e4, None)),
        (
            QWEN3 | {"rope_scaling": {"type": "dynamic", "alpha": 1000, "factor": 1}},
            None,
            (128, 128, 1e6 * 1000 ** (128 / 126), 32768),
        ),
        ({"model_type": "internvl_chat", "llm_config": QWEN3}, None, (128, 128, 1e6, 32768)),
        (
            {"thinker_config": {"text_config": {"model_type": "qwen2_5_omni_text", **SIZES}}},
            None,
            (128, 128, 1e6, 32768),
        ),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, None, (128, 128, 1e4, None)),
        (
            {
                "model_type": "dbrx",
                "d_model": 6144,
                "n_heads": 48,
                "max_seq_len": 99,
                "attn_config": {"rope_theta": 5e5},
            },
            None,
            (128, 128, 5e5, 99),
        ),
        (
            {"model_type": "falcon", "alibi": False, "hidden_size": 4544, "num_attention_heads": 71},
            None,
            (64, 64, 1e4, None),
        ),
        (
            {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "n_positions": 2048, "rotary_dim": 64},
            None,
            (256, 64, 1e4, 2048),
        ),
        (
            {"model_type": "chatglm", "kv_channels": 128, "seq_length": 8192, "rope_ratio": 500},
            None,
            (128, 64, 5e6, 8192),
        ),
    ],
)
def test_families_with_spellings_of_their_own(config, layer_type, wanted):
    ours = RopeConfig.from_hf(config, layer_type=layer_type)
    assert (ours.head_dim, ours.rotary_dim, ours.base, ours.max_position) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("changes", "layer_type", "words"),
    [
        ({}, "nonsense", "layer_type must be one of"),
        (
            {"layer_types": ["linear_attention", "full_attention"]},
            "linear_attention",
            "linear_attention layers have no RoPE",
        ),
        ({"model_type": "cohere2"}, "full_attention", "full_attention layers have no RoPE"),
        ({"layer_types": ["a", "b"], "no_rope_layers": [1, 0]}, "b", "b layers have no RoPE"),
        ({"layer_types": ["a", "b"], "layer_rope_theta": [1e4, 1e6]}, None, "differs by layer"),
        (DEEPSEEK_V4, None, "differs by layer"),
    ],
)
def test_layer_types_that_get_no_table(changes, layer_type, words):
    with pytest.raises(ValueError, match=words):
        RopeConfig.from_hf(QWEN3 | changes, layer_type=layer_type)


def test_an_unknown_family_has_no_default_base():
    with pytest.raises(ValueError, match="no rope_theta"):
        RopeConfig.from_hf({"model_type": "unknown", **SIZES})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_crlf_read_the_same(tmp_path, encoding):
    text = json.dumps(CONFIGS["yarn"] | {"note": 'é [[{"'}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert RopeConfig.from_hf(tmp_path) == RopeConfig.from_hf(CONFIGS["yarn"])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,}', "not valid JSON: .*line 1"),
        (b'{"a": "\xe9"}', "save it as UTF-8"),
        (b"[]", "JSON object"),
        (b"[" * 1000000, "nested too deeply"),
        (b" " * (5 << 20), "larger than 4 MiB"),
    ],
    ids=range(6),
)
def test_unreadable_files_are_refused_with_the_cause(tmp_path, data, words):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=rf"config\.json .*{words}"):
        RopeConfig.from_hf(tmp_path)


def needs(config, axis):
    return {(kernel.name, variant[axis]) for kernel, variant in select([], {}, config) if axis in variant}


def test_what_cannot_be_derived_gets_a_warning(caplog):
    assert not needs(QWEN3 | {"hidden_act": "xielu", "rope_novelty": 1}, "function")
    assert "activation, 'xielu'" in caplog.text and "rope_novelty" in caplog.text


def test_what_models_need():
    minimax = QWEN3 | {"model_type": "minimax_m2", "num_attention_heads": 48, "head_dim": 128}
    assert ("rmsnorm", "medium") in needs(minimax, "row_size")
    assert {size for _, size in needs(GEMMA4 | SIZES | {"dtype": "bfloat16"}, "head_dim")} == {256, 512}
    gemma = {"model_type": "gemma3", "dtype": "bfloat16", "text_config": GEMMA3}
    assert ModelConfig(gemma).family == "gemma3"
    assert needs(gemma, "head_dim") == {(name, 256) for name in ("qk_norm_rope", "model_rope", "decode_attention")}
    assert needs(gemma, "function") == {("activation", "gelu_tanh")}
    assert needs(CONFIGS["yarn"], "yarn") == {("fused_qk_norm_rope", True)}
    assert ("rotary", True) in needs(QWEN3 | {"model_type": "unknown"}, "interleave") - needs(QWEN3, "interleave")
    assert needs(QWEN3 | {"quantization_config": {"quant_method": "fp8"}}, "quant") == {
        ("rmsnorm", False),
        ("rmsnorm", True),
    }
    assert needs(QWEN3 | {"quantization_config": {"quant_method": "fp8"}}, "gated") - needs(QWEN3, "gated") == {
        ("quantize", False),
        ("quantize", True),
    }
    mla = CONFIGS["yarn mscale"] | {"kv_lora_rank": 512, "dtype": "bfloat16"}
    names = {kernel.name for kernel, _ in select([], {}, mla)}
    assert names == {"activation", "concat", "experts", "matvec", "mla", "rmsnorm", "rotary", "sample"}
    with pytest.raises(ValueError, match="choose one with --dtype"):
        select([], {}, CONFIGS["llama3"])
