"""Patched Flux, Qwen-Image and Wan against the stock models."""

import copy
import pickle

import pytest
import torch

import jit_kernel as jk
from tools.bench.model_shapes import DIFFUSION_MODELS, cast, diffusion_model

diffusers = pytest.importorskip("diffusers", reason="needs diffusers")

from .tiny import assert_close, error, pair, shaken  # noqa: E402

every_model = pytest.mark.parametrize("name", DIFFUSION_MODELS)
CALLS = {  # in two blocks of each kind, and the head
    "Flux": {"model_rope": 6, "fused_add_layernorm": 4, "layernorm": 7, "gelu_tanh_and_mul": 2},
    "Qwen-Image": {"model_rope": 4, "fused_add_layernorm": 4, "layernorm": 5, "rmsnorm": 1},
    "Wan": {"model_rope": 2, "fused_add_layernorm": 4, "layernorm": 3, "rmsnorm": 4},
}


def models(name, **options):
    model, arguments = diffusion_model(name, device="cpu", tiny=True, batch=2, **options)
    return *pair(cast(shaken(model), torch.float16)), arguments(torch.float16)


def assert_alike(stock, patched, arguments):
    assert_close(patched(**arguments)[0], stock(**arguments)[0])


@every_model
def test_the_result_is_the_stock_one(name, device, calls):
    exact, arguments = diffusion_model(name, device=device, tiny=True, batch=2)
    stock, patched = pair(cast(copy.deepcopy(shaken(exact)), torch.float16))
    wanted = cast(cast(exact, torch.float16), torch.float32)(**arguments(torch.float32))[0]
    theirs, ours = (model(**arguments(torch.float16))[0] for model in (stock, patched))
    assert ours.dtype == theirs.dtype and error(ours, wanted) < 1.2 * error(theirs, wanted)
    assert calls == CALLS[name]
    jk.patch(exact)
    assert_close(exact(**arguments(torch.float32))[0], wanted)


@every_model
@pytest.mark.parametrize("hooked", ["norm_q", "norm_k", "norm", "norm1", "norm2", "norm3", "to_k", "act_mlp"])
def test_hooks(name, hooked):
    *both, arguments = models(name)
    for model in both:
        for path, module in model.named_modules():
            if path.endswith(hooked):
                module.register_forward_hook(lambda module, args, out: out.flip(-1) if torch.is_tensor(out) else None)
    assert_alike(*both, arguments)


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
    for model in both if name != "Qwen-Image" else ():  # which has no such option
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


@every_model
def test_a_step_cache_finds_the_blocks(name):
    *both, arguments = models(name)
    for model in both:
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
    for _ in range(2):
        with both[0].cache_context("step"), both[1].cache_context("step"):
            assert_alike(*both, arguments)


@every_model
def test_pickles_compiles_and_unpatches(name, calls):
    stock, patched, arguments = models(name)
    wanted = stock(**arguments)[0]
    torch._dynamo.reset()
    assert torch.equal(torch.compile(patched, backend="eager")(**arguments)[0], wanted)
    assert torch.equal(pickle.loads(pickle.dumps(patched))(**arguments)[0], wanted)
    calls.clear()
    jk.unpatch(patched)
    assert torch.equal(patched(**arguments)[0], wanted) and not calls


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


@every_model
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


@pytest.mark.parametrize("name", ["SD3", "Flux2", "CogVideoX"])
def test_relatives_that_share_some_lines(name):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64, "in_channels": 4}
    arguments = {"encoder_hidden_states": torch.randn(2, 5, 32).half(), "timestep": torch.tensor([0.5, 0.7])}
    if name == "SD3":
        widths = {"joint_attention_dim": 32, "caption_projection_dim": 128, "pooled_projection_dim": 8}
        model = diffusers.SD3Transformer2DModel(**sizes, **widths, qk_norm="rms_norm")
        arguments |= {"hidden_states": torch.randn(2, 4, 4, 4).half(), "pooled_projections": torch.randn(2, 8).half()}
    elif name == "Flux2":
        model = diffusers.Flux2Transformer2DModel(
            **sizes, num_single_layers=1, joint_attention_dim=32, axes_dims_rope=(16,) * 4
        )
        arguments |= {"hidden_states": torch.randn(2, 6, 4).half(), "guidance": torch.ones(2)}
        arguments |= {"img_ids": torch.rand(6, 4) * 9, "txt_ids": torch.rand(5, 4)}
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
