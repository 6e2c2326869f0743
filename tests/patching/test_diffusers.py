"""Patched models of diffusers against the stock ones."""

import copy
import pickle

import pytest
import torch

import jit_kernel as jk
from tools.bench.model_shapes import DIFFUSION_MODELS, cast, diffusion_model

diffusers = pytest.importorskip("diffusers", reason="needs diffusers")

from ..slow import mostly_slow  # noqa: E402
from .tiny import assert_close, error, pair, shaken  # noqa: E402

every_model = pytest.mark.parametrize("name", DIFFUSION_MODELS)
CALLS = {  # in two blocks of each kind, and the head
    "Flux": dict(model_rope=6, fused_add_layernorm=4, layernorm=7, gelu_tanh_and_mul=2, addcmul=6),
    "Qwen-Image": dict(model_rope=4, fused_add_layernorm=4, layernorm=5, rmsnorm=1, addcmul=4),
    "Wan": dict(model_rope=2, fused_add_layernorm=4, layernorm=3, rmsnorm=4, addcmul=2),
    "Flux.2": dict(model_rope=6, fused_add_layernorm=4, layernorm=7, silu_and_mul=6, addcmul=6),
    "Z-Image": dict(model_rope=4, fused_add_rmsnorm=3, rmsnorm=14, layernorm=1, silu_and_mul=4, addcmul=3),
    "HunyuanVideo": dict(model_rope=4, fused_add_layernorm=4, layernorm=9, rmsnorm=8, gelu_tanh_and_mul=2, addcmul=6),
}
HOOKED = {  # modules that a fusion skips, and a projection that it reads
    "Flux": "norm_q norm_added_k norm1.norm norm2 to_k act_mlp",
    "Qwen-Image": "norm_q norm_added_k img_norm1 txt_norm2 to_k",
    "Wan": "norm_q norm_k norm1 norm2 norm3 to_k",
    "Flux.2": "norm_q norm_added_k norm1 norm2 norm gate_fn mlp_act_fn to_k",
    "Z-Image": "norm_q norm_k attention_norm1 ffn_norm1 norm_final to_k",
    "HunyuanVideo": "norm_q norm_added_k norm2 norm2_context act_mlp to_k",
}


def result(model, arguments):
    """Z-Image gives a list."""
    return torch.stack(list(model(**arguments)[0]))


def models(name, **options):
    model, arguments = diffusion_model(name, device="cpu", tiny=True, batch=2, **options)
    return *pair(cast(shaken(model), torch.float16)), arguments(torch.float16)


def assert_alike(stock, patched, arguments):
    assert_close(result(patched, arguments), result(stock, arguments))


@every_model
def test_the_result_is_the_stock_one(name, device, calls):
    exact, arguments = diffusion_model(name, device=device, tiny=True, batch=2)
    stock, patched = pair(cast(copy.deepcopy(shaken(exact)), torch.float16))
    wanted = result(cast(cast(exact, torch.float16), torch.float32), arguments(torch.float32))
    theirs, ours = (result(model, arguments(torch.float16)) for model in (stock, patched))
    assert ours.dtype == theirs.dtype and error(ours, wanted) < 1.2 * error(theirs, wanted)
    assert calls == CALLS[name]
    jk.patch(exact)
    assert_close(result(exact, arguments(torch.float32)), wanted)


@pytest.mark.parametrize(("name", "hooked"), [(name, each) for name in HOOKED for each in HOOKED[name].split()])
def test_hooks(name, hooked):
    *both, arguments = models(name)
    before = result(both[0], arguments)
    for model in both:
        for path, module in model.named_modules():
            if path.endswith(f".{hooked}"):
                module.register_forward_hook(lambda module, args, out: 3 * out.flip(-1))
    assert_alike(*both, arguments)
    assert error(result(both[0], arguments), before) > 8e-3, "the hook must show above the tolerance"


@every_model
def test_lora_and_joined_projections(name, calls):
    peft = pytest.importorskip("peft", reason="needs peft")
    *both, arguments = models(name)
    for model in both:
        torch.manual_seed(1)
        model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_k", "linear", "proj"], init_lora_weights=False))
    assert_alike(*both, arguments)
    assert calls == CALLS[name]
    *both, arguments = models(name)
    for model in both if name in ("Flux", "Wan", "Flux.2") else ():
        model.fuse_qkv_projections()
    assert_alike(*both, arguments)


@every_model
def test_the_attention_back_end_is_the_librarys(name):
    _, patched, arguments = models(name)
    patched.set_attention_backend("_native_math")
    try:
        with torch.profiler.profile() as profile:
            patched(**arguments)
    finally:
        patched.set_attention_backend("native")
    assert "aten::_scaled_dot_product_attention_math" in {event.name for event in profile.events()}


@pytest.mark.parametrize("name", ["Flux", "Qwen-Image", "Wan", "HunyuanVideo"])
def test_a_step_cache_finds_the_blocks(name):
    *both, arguments = models(name)
    for model in both:
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
    for _ in range(2):
        with both[0].cache_context("step"), both[1].cache_context("step"):
            assert_alike(*both, arguments)


@pytest.mark.parametrize("name", mostly_slow(["Flux", "Qwen-Image", "Wan"], every=3))
def test_pickles_compiles_and_unpatches(name, calls):
    stock, patched, arguments = models(name)
    wanted = result(stock, arguments)
    torch._dynamo.reset()
    assert torch.equal(result(torch.compile(patched, backend="eager"), arguments), wanted)
    assert torch.equal(result(pickle.loads(pickle.dumps(patched)), arguments), wanted)
    calls.clear()
    jk.unpatch(patched)
    assert torch.equal(result(patched, arguments), wanted) and not calls


def test_flux_with_two_angles_for_a_pair(calls):
    *both, arguments = models("Flux")
    for model in both:
        model.pos_embed.register_forward_hook(
            lambda module, args, angles: angles[1].data[:, 1::2].neg_().sum() and None
        )
    assert_alike(*both, arguments)
    assert calls["model_rope"]


def test_qwen_image_with_a_text_mask_and_two_modulations():
    *both, arguments = models("Qwen-Image", zero_cond_t=True)
    mask = torch.tensor([[1, 1, 1, 0, 0], [1] * 5], dtype=torch.bool)
    assert_alike(*both, arguments | {"img_shapes": [[(1, 2, 4), (1, 4, 2)]] * 2, "encoder_hidden_states_mask": mask})


def test_wan_with_a_time_for_each_token_and_float32_norms(calls):
    *both, arguments = models("Wan")
    for model in both:
        for block in model.blocks:
            block.norm2.float()
    assert_alike(*both, arguments | {"timestep": torch.rand(2, 12) * 900})
    assert calls == CALLS["Wan"]


@pytest.mark.parametrize("name", mostly_slow(["Flux", "Qwen-Image", "Wan", "Flux.2"], every=4))
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_group_offloading(name, level, when):
    stock, _, arguments = models(name)
    patched = copy.deepcopy(stock)
    steps = [
        lambda: patched.enable_group_offload("cpu", offload_type=level, num_blocks_per_group=1),
        lambda: jk.patch(patched),
    ]
    for step in steps if when == "before" else steps[::-1]:
        step()
    assert_alike(stock, patched, arguments)


@pytest.mark.parametrize("name", ["SD3", "CogVideoX"])
def test_relatives_that_share_some_lines(name):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64, "in_channels": 4}
    arguments = {"encoder_hidden_states": torch.randn(2, 5, 32).half(), "timestep": torch.tensor([0.5, 0.7])}
    if name == "SD3":
        widths = {"joint_attention_dim": 32, "caption_projection_dim": 128, "pooled_projection_dim": 8}
        model = diffusers.SD3Transformer2DModel(**sizes, **widths, qk_norm="rms_norm")
        arguments |= {"hidden_states": torch.randn(2, 4, 4, 4).half(), "pooled_projections": torch.randn(2, 8).half()}
    else:
        model = diffusers.CogVideoXTransformer3DModel(**sizes, text_embed_dim=32, use_rotary_positional_embeddings=True)
        arguments["hidden_states"] = torch.randn(2, 1, 4, 4, 4).half()
    stock, patched = pair(shaken(model).half())
    assert "gated add" in str(jk.patch(patched))
    assert_alike(stock, patched, arguments)


def test_a_pipeline(calls):
    model = models("Flux")[0]
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=16, norm_num_groups=1, shift_factor=0.0)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, transformer=model, **absent)
    prompt = {"prompt_embeds": torch.randn(1, 5, 32).half(), "pooled_prompt_embeds": torch.randn(1, 768).half()}

    def picture():
        options = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "latent"}
        return pipeline(**prompt, **options, generator=torch.Generator().manual_seed(0)).images

    wanted = picture()
    assert "transformer.transformer_blocks.0.attn.processor" in jk.patch(pipeline).replaced
    assert_close(picture(), wanted)
    assert calls["model_rope"] == 12
