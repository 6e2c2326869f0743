"""What config files leave unsaid about a model family, by `model_type` less any "_text" or "_text_model"."""

from typing import Any

# A saved config may omit any value that equals its class's default. Those nested in multimodal ones omit most.
_DEFAULTS_BY_NAME: dict[str, dict[Any, str]] = {
    "rope_theta": {
        1e4: """llama mistral qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe deepseek_v3 gemma gemma2
            glm glm4 glm4_moe falcon gptj codegen chatglm minicpm3 phi phi3 gpt_neox internlm2""",
        5e5: "qwen3_vl qwen3_vl_moe",
        1e6: "gemma3 gemma3n qwen2_vl qwen2_5_vl qwen2_5_omni qwen3_omni_moe",
    },
    "rope_local_base_freq": {1e4: "gemma3 gemma3n t5gemma2 t5gemma2_decoder"},
    "max_position_embeddings": {131072: "gemma3"},
    "hidden_size": {2304: "gemma3", 4096: "llama mistral"},
    "num_attention_heads": {32: "llama mistral"},
    "hidden_activation": {"gelu_pytorch_tanh": "gemma gemma2 gemma3 gemma3n gemma4"},
    "head_dim": {
        64: """gpt_oss openai_privacy_filter muse_spark neucodec xcodec2 qwen2_5_omni_dit voxtral_realtime_encoder
            liquid_codec_decoder liquid_codec_encoder""",
        80: "timesfm2_5",
        128: """afmoe beam cohere2_moe cohere_asr_v2_decoder cosmos3_edge cwm dia_decoder dia_encoder ernie4_5 flint glm
            glm4 helium higgs_audio_v2 hrm hy_v3 jetmoe kolibri1 kolibri1_1 laguna lara_mini lfm3 llama4 mellum
            minicpm5_moe minimax_m2 minimax_m3_vl ministral3 molmo2 molmo3 muse_glimmer muse_glimmer_assistant
            paddleocr_vl pe_audio_encoder pe_audio_video_encoder pe_video_encoder qwen2_5_omni_talker qwen3 qwen3_vl
            qwen3_omni_moe_talker_code_predictor seed_oss solar_open step3p5 zaya""",
        192: "mimo_v2_flash",
        256: """gemma gemma2 gemma3 gemma3n gemma4 gemma4_unified diffusion_gemma embedding_gemma2 t5_gemma_module
            t5gemma2 t5gemma2_decoder vaultgemma dory qwen3_next qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp""",
    },
    "global_head_dim": {512: "gemma4 gemma4_unified diffusion_gemma embedding_gemma2"},
    "qk_rope_head_dim": {
        32: "axk2 minicpm3",
        64: """axk1 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots3_note glm4_moe_lite glm_moe_dsa
            hy_v4 hy_v4_vl longcat_flash mistral4 youtu""",
    },
    "rotary_dim": {64: "gptj codegen"},
    "partial_rotary_factor": {
        0.25: "gpt_neox qwen3_next qwen3_5 qwen3_5_moe stablelm",
        0.5: """bamba chatglm dots3_note_audio_encoder glm glm4 glm4_moe glm4v_moe glmasr_encoder nemotron persimmon phi
            recurrent_gemma""",
        0.8: "moonshine_streaming",
        0.9: "moonshine",
        1.0: "minimax_m3_vl",
    },
    "mrope_section": {
        (8, 12, 12): "glm4v glm4v_moe glm_image glm_ocr",
        (11, 11, 10): "qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp",
        (12, 10, 10): "hy_v4_vl",
        (16, 24, 24): "qwen2_vl qwen2_5_vl qwen2_5_omni qwen2_5_omni_talker paddleocr_vl",
        (24, 20, 20): "qwen3_vl qwen3_vl_moe qwen3_omni_moe qwen3_omni_moe_talker cosmos3_edge cohere_compass",
    },
    "position_embedding_type": {"nope": "granitemoehybrid", "absolute": "esm"},
    "use_mem_rope": {False: "zamba2"},
    "mla_use_nope": {True: "kimi_linear"},
}


def defaults(family: str) -> dict[str, Any]:
    named = _DEFAULTS_BY_NAME.items()
    return {name: value for name, values in named for value, listed in values.items() if family in listed.split()}


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# The other families with a default `mrope_section` give each axis one run of pairs.
INTERLEAVED_MROPE = _names(
    """qwen3_vl qwen3_vl_moe qwen3_omni_moe qwen3_omni_moe_talker qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp
    cosmos3_edge cohere_compass hy_v4_vl"""
)

# Their rope_scaling is for the full-attention layers only, and Gemma's length includes it.
SCALE_FULL_ATTENTION_ONLY = _names("gemma3 gemma3n t5gemma2 t5gemma2_decoder olmo3 step3p5")
LENGTH_IS_SCALED = _names("gemma3 gemma3n t5gemma2 t5gemma2_decoder")

# By default these scale, or differ by layer, in ways of their own. Their config must say how.
MUST_STATE_SCALING = _names(
    """apertus apertus1p5 cwm gpt_oss higgs_audio_v2 ministral3 mistral4 openai_privacy_filter
    nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp"""
)
MUST_STATE_LAYERS = _names(
    """beam cohere_compass diffusion_gemma dory dots3_note embedding_gemma2 gemma4 gemma4_unified laguna lfm3
    liquid_codec_decoder liquid_codec_encoder mellum mimo_v2_flash ultrabert zaya"""
)

# Text models that rotate nothing, though a file may carry a rope_theta over from another model.
NO_ROPE = _names(
    """aimv2 albert align altclip bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot blenderbot-small
    blip bloom bridgetower camembert chinese_clip clap clip clipseg cpmant ctrl data2vec-text deberta deberta-v2
    distilbert electra ernie falcon_mamba flava git gpt-sw3 gpt2 gpt_bigcode gpt_neo groupvit inkling inkling2_loop
    jamba kosmos_2 kosmos_2_5 led longformer longt5 m2m_100 mamba mamba2 marian mbart megatron-bert metaclip_2 mpnet mpt
    mt5 musicgen musicgen_melody mvp nemotron_h nllb-moe openai-gpt opt owlv2 owlvit pegasus pix2struct plbart
    prophetnet reformer rembert roberta roberta-prelayernorm roc_bert rwkv sam3_lite siglip siglip2 switch_transformers
    t5 tipsv2 trocr umt5 videoprism whisper xclip xglm xlm xlm-roberta xlm-roberta-xl xlnet xlstm xmod zamba"""
)

# Their full-attention layers have no RoPE; for the second list, only if the model has a sliding window.
NO_ROPE_IN_FULL_ATTENTION = _names("afmoe cohere2 cohere2_moe ergo flint kolibri1_1 llama4")
NO_ROPE_BESIDE_SLIDING = _names("exaone4 exaone_moe kolibri1")

UNSUPPORTED = {
    **dict.fromkeys(_names("dinov3_vit eomt_dinov3 sapiens2 efficientloftr neomme"), "it has a 2-D RoPE of its own"),
    **dict.fromkeys(
        _names("ernie4_5_vl ernie4_5_vl_moe hunyuan_vl"), "it lays out its position axes in a way of its own"
    ),
    "mistral_large4": "its frequencies are scaled by a learned weight",
}

# For choosing kernel variants.
INTERLEAVED = _names("glm glm4 glm4v cohere cohere2 deepseek_v2")
NEOX = _names(
    """llama mistral mixtral phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe
    gemma gemma2 gemma3 glm4_moe"""
)
NO_QK_NORM = _names("llama mistral mixtral phi3 qwen2 qwen2_moe gemma gemma2 glm glm4")
OFFSET_NORM_WEIGHT = _names("gemma3 qwen3_next qwen3_5 qwen3_5_moe")
NORM_ACROSS_HEADS = _names("minimax_m2 olmo2 olmo3 olmoe flex_olmo olmo_hybrid")
