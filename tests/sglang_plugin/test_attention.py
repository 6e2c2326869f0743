"""The hooks ahead of attention."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import jit_kernel as jk

from ..suite.draw import randn
from ..suite.harness import assert_accurate
from ..suite.maker import identical
from .stand_ins import STOCK, Linear, Norm, Pool, Qwen3Attention, Rope, original

FILES = {
    "Qwen3Attention": "qwen3",
    "Qwen3MoeAttention": "qwen3_moe",
    "Gemma3Attention": "gemma3_causal",
}


def hidden(device):
    return randn(4, 256, device=device)


def attention_layer(device, layer_id=0, name="Qwen3Attention"):
    k_buffer, v_buffer = torch.zeros(2, 6, 128, dtype=torch.bfloat16, device=device)
    attend = mock.Mock(layer_id=layer_id, k_scale=None, v_scale=None, k_buffer=k_buffer, v_buffer=v_buffer)
    return type(name, (Qwen3Attention,), {"__module__": f"sglang.srt.models.{FILES[name]}"})(
        qkv_proj=Linear(randn(4, 512, device=device)), o_proj=Linear("done"), attn=attend, q_norm=Norm(64, device),
        k_norm=Norm(64, device), rotary_emb=Rope(cos_sin_cache=randn(9, 64, device=device, dtype=torch.float32)),
    )  # fmt: skip


@pytest.mark.parametrize("stores", [True, False])
def test_attention_stores_all_but_the_padding_slot(plugin, kernel_device, stores):
    plugin.server.stores, layer = stores, attention_layer(kernel_device)
    positions, batch = (
        torch.arange(4, device=kernel_device),
        SimpleNamespace(out_cache_loc=torch.tensor([5, 0, 1, 0], device=kernel_device)),
    )
    q, k, v = layer.qkv_proj.result.clone().split([256, 128, 128], -1)
    weights = {"q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight}
    jk.qk_norm_rope(q, k, positions, layer.rotary_emb.cos_sin_cache, head_dim=64, eps=1e-3, **weights)
    assert plugin.attention.qwen3(original, layer, positions, hidden(kernel_device), batch) == "done"
    assert all(map(identical, layer.attn.call_args.args[:3], (q, k, v)))
    assert layer.attn.call_args.kwargs == {"save_kv_cache": not stores}
    for cache, heads in ((layer.attn.k_buffer, k), (layer.attn.v_buffer, v)):
        assert identical(cache[[5, 1]], heads[[0, 2]]) == stores and not cache[[0, 2, 3, 4]].any()


@pytest.mark.parametrize(
    "pool", [type("Sharded", (Pool,), {})(), Pool(kv_cache_layout="hnd"), Pool(is_quantized_kv_cache=True)]
)
def test_the_store_into_a_pool_that_we_do_not_know_is_left(plugin, kernel_device, pool):
    plugin.server.pool, layer, slots = pool, attention_layer(kernel_device), torch.arange(4, device=kernel_device)
    assert (
        plugin.attention.qwen3(original, layer, slots, hidden(kernel_device), SimpleNamespace(out_cache_loc=slots))
        == "done"
    )
    assert layer.attn.call_args.kwargs == {"save_kv_cache": True} and not layer.attn.k_buffer.any()


def test_slots_are_worked_out_anew_in_each_pass(plugin):
    batch = SimpleNamespace(out_cache_loc=torch.tensor([3]))
    first = plugin.attention._slots_less_one(batch, 0)
    assert plugin.attention._slots_less_one(batch, 1) is first
    batch.out_cache_loc.fill_(5)
    assert [plugin.attention._slots_less_one(batch, layer).item() for layer in (0, 1)] == [4, 4]
    batch.out_cache_loc = torch.tensor([9])
    assert plugin.attention._slots_less_one(batch, 2).item() == 8


def test_a_rope_with_code_of_its_own_is_left(plugin, kernel_device):
    layer, positions = attention_layer(kernel_device), torch.arange(4, device=kernel_device)
    assert plugin.attention.qwen3(original, layer, positions.expand(3, 4), hidden(kernel_device), None) is STOCK
    layer.rotary_emb = type("Other", (Rope,), {"forward": object()})()
    assert plugin.attention.qwen3(original, layer, positions, hidden(kernel_device), None) is STOCK


def exactly_turned(x, cos, sin, norm=None, offset=0):
    """In float64, for `[tokens, heads * 64]` and angles of a column for each value."""
    x = x.cpu().double().unflatten(1, (-1, 64))
    if norm:
        x = torch.nn.functional.rms_norm(x, [64], norm.weight.cpu().double() + offset, 1e-3)
    cos, sin = (each.cpu().double().reshape(-1, 1, 64) for each in (cos, sin))
    return (x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin).flatten(1)


@pytest.mark.parametrize("name", ["Qwen3MoeAttention", "Gemma3Attention"])
def test_each_family_and_no_subclass_of_it(plugin, kernel_device, name):
    layer, positions = attention_layer(kernel_device, name=name), torch.tensor([8, 2, 2, 5], device=kernel_device)
    q, k, _ = layer.qkv_proj.result.clone().split([256, 128, 128], -1)
    angles = [half.repeat(1, 2) for half in layer.rotary_emb.cos_sin_cache[positions].chunk(2, 1)]
    arguments = [
        positions,
        hidden(kernel_device),
        SimpleNamespace(out_cache_loc=torch.arange(1, 5, device=kernel_device)),
    ]
    if name == "Gemma3Attention":  # whose own table must not be read
        angles = [randn(1, 4, 32, device=kernel_device).repeat(1, 1, 2) for _ in range(2)]
        arguments.insert(2, angles)
    hook = plugin.attention.gemma3 if name == "Gemma3Attention" else plugin.attention.qwen3
    assert hook(original, layer, *arguments) == "done"
    for got, x, norm in zip(layer.attn.call_args.args, (q, k), (layer.q_norm, layer.k_norm), strict=False):
        assert_accurate(got, exactly_turned(x, *angles, norm, name[0] == "G"))
    assert identical(layer.attn.k_buffer[1:5], layer.attn.call_args.args[1])
    assert hook(original, type("Other", (type(layer),), {})(**vars(layer)), *arguments) is STOCK
    assert hook(original, layer, positions, hidden(kernel_device)[:0], *arguments[2:]) is STOCK


def gemma_rope(device, **changes):
    values = {"rope_type": "linear", "attention_scaling": 1.0, "inv_freq": torch.rand(32, device=device)}
    kind = type("Gemma3RotaryEmbedding", (SimpleNamespace,), {"__module__": "sglang.srt.models.gemma3_causal"})
    return kind(**values | changes)


def test_gemmas_angles_serve_our_attention_and_sglangs(plugin, kernel_device):
    layer, rope = attention_layer(kernel_device, name="Gemma3Attention"), gemma_rope(kernel_device)
    positions, x = torch.tensor([[80, 2, 2, 500]], device=kernel_device), hidden(kernel_device)
    angles = (positions[..., None] * rope.inv_freq.double()).repeat(1, 1, 2)
    cos, sin = plugin.attention.gemma3_angles(original, rope, x, positions)
    assert cos.shape == sin.shape == angles.shape and cos.dtype == sin.dtype == x.dtype
    assert_accurate(torch.stack([cos, sin]), torch.stack([angles.cos(), angles.sin()]).cpu())
    q = layer.qkv_proj.result[:, :256].clone()
    batch = SimpleNamespace(out_cache_loc=torch.arange(1, 5, device=kernel_device))
    assert plugin.attention.gemma3(original, layer, positions, x, (cos, sin), batch) == "done"
    assert_accurate(layer.attn.call_args.args[0], exactly_turned(q, cos, sin, layer.q_norm, 1))
    for other in ({"rope_type": "dynamic"}, {"attention_scaling": 1.1}):
        assert plugin.attention.gemma3_angles(original, gemma_rope(kernel_device, **other), x, positions) is STOCK


def mla_layer(plugin, device, **changes):
    """With `plugin.server.cache` as its cache."""
    server, latent = plugin.server, randn(3, 32 + 576, device=device)
    server.cache = torch.zeros(6, 1, 576, dtype=torch.bfloat16, device=device)
    server.fetch_qkv_latent, server.read = lambda: latent, lambda layer: SimpleNamespace(key=lambda: server.cache)
    q = randn(3, 2, 16 + 64, device=device)
    values = dict(
        use_dsa=False, dcp_size=1, use_deep_gemm_bmm=False, lora=None, save_kv_cache=True, q_lora_rank=32,
        kv_lora_rank=512, qk_rope_head_dim=64, qk_head_dim=80, num_local_heads=2, current_attention_backend="triton",
        kv_a_layernorm=Norm(512, device), q_a_layernorm=lambda x: x, q_b_proj_forward=lambda x: q, q_proj=Linear(q),
        kv_a_proj_with_mqa=Linear(latent[:, 32:]), w_kc=randn(2, 16, 512, device=device),
        rotary_emb=Rope(cos_sin_cache=randn(9, 64, device=device, dtype=torch.float32)),
        attn_mqa=mock.Mock(layer_id=0, k_scale=None), project_mla_values=lambda *_: "done",
        _split_q_nope_pe=lambda q, latent: (*q.split([16, 64], -1), latent[:, None, 512:]),
    )  # fmt: skip
    layer = type("DeepseekV2AttentionMLA", (SimpleNamespace,), {"__module__": "sglang.srt.models.deepseek_v2"})(
        **values | changes
    )
    batch = SimpleNamespace(forward_mode=SimpleNamespace(is_decode=lambda: True))
    batch.out_cache_loc = torch.tensor([4, 0, 2], device=device)
    return layer, (torch.tensor([7, 0, 3], device=device), None, batch, None), q.clone(), latent[:, 32:].clone()


@pytest.mark.parametrize("changes", [{}, {"q_lora_rank": None}, {"current_attention_backend": "fa3"}], ids=str)
def test_mla(plugin, kernel_device, changes):
    layer, arguments, q, latent = mla_layer(plugin, kernel_device, **changes)
    prepared = plugin.attention.mla_prepare(original, layer, *arguments)
    angles = [half.repeat(1, 2) for half in layer.rotary_emb.cos_sin_cache[arguments[0]].chunk(2, 1)]
    weight = layer.kv_a_layernorm.weight.cpu().double()
    normed = torch.nn.functional.rms_norm(latent[:, :512].cpu().double(), [512], weight, 1e-3)
    row = torch.cat([normed, exactly_turned(latent[:, 512:], *angles)], 1)
    q_pe, k_pe, absorbed, k_nope = prepared[:4]
    assert_accurate(q_pe.flatten(1), exactly_turned(q[..., 16:].flatten(1), *angles))
    assert_accurate(absorbed, torch.einsum("thi,hio->tho", q[..., :16].cpu().double(), layer.w_kc.cpu().double()))
    assert_accurate(k := torch.cat([k_nope, k_pe], 2)[:, 0], row)
    assert identical(plugin.server.cache[[4, 2], 0], k[[0, 2]]) and not plugin.server.cache[[0, 1, 3, 5]].any()
    result = plugin.attention.mla_core(original, layer, *prepared)
    assert layer._kv_cache_saved_early and result == (STOCK if "current_attention_backend" in changes else "done")
    if result == "done":
        assert all(map(identical, layer.attn_mqa.call_args.args, (torch.cat([absorbed, q_pe], 2), k[:, None], k_nope)))


@pytest.mark.parametrize(
    "changes",
    [
        {"use_dsa": True},
        {"dcp_size": 2},
        {"lora": "v2"},
        {"use_deep_gemm_bmm": True},
        {"w_kc": torch.empty(1, dtype=torch.float8_e4m3fn)},
        {"rotary_emb": None},
        {"current_attention_backend": "trtllm_mla"},
        {"save_kv_cache": False},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_mla_that_we_have_not_shown_to_be_the_same_is_left(plugin, kernel_device, changes):
    layer, arguments, *_ = mla_layer(plugin, kernel_device, **changes)
    assert plugin.attention.mla_prepare(original, layer, *arguments) is STOCK and not plugin.server.cache.any()
