"""The plugin's hooks, on stand-ins for the few parts of SGLang that they touch."""

import importlib
import logging
import sys
import threading
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import jit_kernel as jk

from ..core.support import python, wait_for
from ..suite.draw import randn
from ..suite.maker import identical

STOCK = object()


def original(*args, **kwargs):
    return STOCK


class Norm(nn.Module):
    cast_x_before_out_mul, variance_size_override, _quant_linear, variance_epsilon = False, None, None, 1e-3

    def __init__(self, width, device):
        super().__init__()
        self.weight = nn.Parameter(randn(width, device=device))


class Linear:
    """Keeps what it is given."""

    small_m_w8a16, params_dtype = False, torch.bfloat16

    def __init__(self, result, quant_method=None):
        self.result, self.quant_method, self.weight = result, quant_method, torch.empty(128, 256)

    def __call__(self, x, **kwargs):
        self.given = x
        return self.result, None


class Fp8(SimpleNamespace):
    weight_block_size, use_marlin, use_mxfp8, block_fp8_as_mxfp8 = (128, 128), False, False, False


class Rope(SimpleNamespace):
    is_neox_style, position_start, forward, forward_cuda = True, 0, object(), object()


class Attention(SimpleNamespace):
    head_dim, q_size, kv_size = 64, 256, 128


class Pool(SimpleNamespace):
    kv_cache_layout, is_quantized_kv_cache = "nhd", False


@pytest.fixture
def plugin(monkeypatch):
    """Our module, with `plugin.server` as SGLang's state."""
    server = SimpleNamespace(
        enable_deterministic_inference=False, rl_on_policy_target=None, sp_active=False, stores=True, pool=Pool()
    )
    modules = {
        "": {"__version__": "1.0.1"},
        ".srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": lambda: False},
        ".srt.runtime_context": {
            "get_exec": lambda: SimpleNamespace(deterministic=server),
            "get_forward": lambda: server,
        },
        ".srt.plugins.hook_registry": {"HookRegistry": mock.Mock(), "HookType": mock.Mock()},
        ".srt.models.qwen3": {"Qwen3Attention": Attention, "Qwen3DecoderLayer": SimpleNamespace},
        ".srt.mem_cache.memory_pool": {"MHATokenToKVPool": Pool},
        ".srt.layers.activation": {"SiluAndMul": nn.SiLU},
        ".srt.layers.layernorm": {"RMSNorm": Norm, "_fp8_static_input_scale": lambda linear: linear.input_scale},
        ".srt.layers.linear": dict.fromkeys(
            ["MergedColumnParallelLinear", "QKVParallelLinear", "RowParallelLinear"], Linear
        ),
        ".srt.layers.rotary_embedding": {"RotaryEmbedding": Rope},
        ".srt.layers": {"deep_gemm_wrapper": SimpleNamespace(DEEPGEMM_SCALE_UE8M0=False)},
        ".srt.layers.quantization": {
            "fp8": SimpleNamespace(Fp8LinearMethod=Fp8),
            "fp8_activation": SimpleNamespace(fp8_group_quant_fusion_allowed=lambda: True),
            "fp8_utils": SimpleNamespace(
                triton_w8a8_block_fp8_linear="triton",
                deepgemm_w8a8_block_fp8_linear_with_fallback="deep_gemm",
                _deepgemm_block_fp8_supported=lambda *_: True,
            ),
        },
        ".srt.layers.attention": {
            "fused_set_kv_buffer": SimpleNamespace(
                get_token_to_kv_pool=lambda: server.pool,
                enable_fused_set_kv_buffer=lambda batch: server.stores,
                create_fused_set_kv_buffer_arg=lambda v, layer, batch: layer,
            )
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, f"sglang{name}", module := ModuleType(f"sglang{name}"))
        vars(module).update(members)
    ours = importlib.reload(importlib.import_module("jit_kernel.sglang.hooks"))
    monkeypatch.setattr(ours, "server", server, raising=False)
    return ours


@pytest.mark.parametrize("named", ["", "other", "jit_kernel_2"])
def test_unless_it_is_named_it_imports_nothing(named):
    code = "import sys, jit_kernel_sglang as entry; entry.register(); print({'torch', 'sglang'} & set(sys.modules))"
    assert python(code, SGLANG_PLUGINS=named) == "set()"


@pytest.mark.parametrize(("version", "hooks"), [("1.0.1", 8), ("1.1.0", 0)])
def test_it_hooks_a_version_that_it_knows(plugin, monkeypatch, version, hooks):
    monkeypatch.setenv("SGLANG_PLUGINS", "other, jit_kernel")
    sys.modules["sglang"].__version__ = version
    importlib.import_module("jit_kernel_sglang").register()
    assert sys.modules["sglang.srt.plugins.hook_registry"].HookRegistry.register.call_count == hooks


def test_norms_and_activations(plugin, kernel_device, caplog):
    norm, (x, residual) = Norm(256, kernel_device), randn(2, 3, 256, device=kernel_device)
    with caplog.at_level(logging.INFO, "jit_kernel"):
        for hook, op in ((plugin._rmsnorm, "rmsnorm"), (plugin._gemma_rmsnorm, "gemma_rmsnorm")):
            assert identical(hook(original, norm, x), getattr(jk, op)(x, norm.weight, 1e-3))
            getattr(jk, f"fused_add_{op}".replace("fused_add_gemma", "gemma_fused_add"))(
                *(wanted := (x.clone(), residual.clone())), norm.weight, 1e-3
            )
            assert all(map(identical, hook(original, norm, x.clone(), residual.clone()), wanted))
    assert caplog.text.count("takes over RMSNorm") == 1
    assert identical(plugin._activation(original, nn.SiLU(), x), jk.silu_and_mul(x))
    assert identical(plugin._activation(original, nn.GELU("tanh"), x), jk.gelu_tanh_and_mul(x))
    assert identical(plugin._activation(original, nn.GELU(), x), jk.gelu_and_mul(x))


@pytest.mark.parametrize(
    ("name", "value"),
    [("cast_x_before_out_mul", True), ("variance_size_override", 8), ("_quant_linear", SimpleNamespace(input_scale=1))],
)
def test_a_norm_that_we_lack_is_left(plugin, kernel_device, name, value):
    setattr(norm := Norm(256, kernel_device), name, value)
    assert plugin._rmsnorm(original, norm, randn(3, 256, device=kernel_device)) is STOCK


def test_other_cases_are_left(plugin, kernel_device, caplog):
    norm, x = Norm(256, kernel_device), randn(3, 256, device=kernel_device)
    heads_first = randn(2, 3, 2, 256, device=kernel_device).transpose(1, 2)
    for arguments in [(x.float(),), (x, x), (x, x.clone(), x.clone()), (x.T.contiguous().T,), heads_first]:
        assert plugin._rmsnorm(original, norm, *arguments) is plugin._gemma_rmsnorm(original, norm, *arguments) is STOCK
    assert plugin._activation(original, nn.SiLU(), x.double()) is STOCK  # its probe fails
    plugin.server.enable_deterministic_inference = True
    with caplog.at_level(logging.INFO, "jit_kernel"):
        assert plugin._rmsnorm(original, norm, x) is plugin._activation(original, nn.SiLU(), x) is STOCK
    assert "RMSNorm is left to SGLang: inference is to be deterministic" in caplog.text


def attention_layer(device, layer_id=0):
    k_buffer, v_buffer = torch.zeros(2, 6, 128, dtype=torch.bfloat16, device=device)
    attend = mock.Mock(layer_id=layer_id, k_scale=None, v_scale=None, k_buffer=k_buffer, v_buffer=v_buffer)
    return Attention(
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
    assert plugin._attention(original, layer, positions, None, batch) == "done"
    assert all(map(identical, layer.attn.call_args.args[:3], (q, k, v)))
    assert layer.attn.call_args.kwargs == {"save_kv_cache": not stores}
    for cache, heads in ((layer.attn.k_buffer, k), (layer.attn.v_buffer, v)):
        assert identical(cache[[5, 1]], heads[[0, 2]]) == stores and not cache[[0, 2, 3, 4]].any()


@pytest.mark.parametrize(
    "pool", [type("Sharded", (Pool,), {})(), Pool(kv_cache_layout="hnd"), Pool(is_quantized_kv_cache=True)]
)
def test_the_store_into_a_pool_that_we_do_not_know_is_left(plugin, kernel_device, pool):
    plugin.server.pool, layer, slots = pool, attention_layer(kernel_device), torch.arange(4, device=kernel_device)
    assert plugin._attention(original, layer, slots, None, SimpleNamespace(out_cache_loc=slots)) == "done"
    assert layer.attn.call_args.kwargs == {"save_kv_cache": True} and not layer.attn.k_buffer.any()


@pytest.mark.parametrize("method", [None, Fp8(w8a8_block_fp8_linear="triton")])
def test_new_layers_have_their_kernels_built_once_and_meanwhile(plugin, emulated, launched, monkeypatch, method):
    attention, norm, (x, residual) = attention_layer("cpu"), Norm(256, "cpu"), randn(2, 4, 256, device="cpu")
    attention.qkv_proj.quant_method, builds = method, []
    up, down = Linear(randn(4, 512, device="cpu"), method), Linear("done", method)
    mlp = SimpleNamespace(gate_up_proj=up, down_proj=down, act_fn=nn.SiLU(), dual_gemm=SimpleNamespace(mode=None))
    layer = SimpleNamespace(self_attn=attention, mlp=mlp, input_layernorm=norm, post_attention_layernorm=norm)
    monkeypatch.setattr(plugin, "build_guesses", lambda needs, _: builds.append((threading.current_thread(), needs)))
    for _ in range(2):
        plugin._new_layer(original, layer)
    wait_for(lambda: builds)

    plugin._rmsnorm(original, norm, x), plugin._rmsnorm(original, norm, x, residual)
    plugin._attention(original, attention, torch.arange(4), x, SimpleNamespace(out_cache_loc=torch.arange(4)))
    plugin._mlp(lambda *_: plugin._activation(original, nn.SiLU(), x), mlp, x)
    [(thread, needs)] = builds
    assert thread is not threading.current_thread() and len(launched) == 4 and all(each in needs for each in launched)


def test_slots_are_worked_out_anew_in_each_pass(plugin):
    batch = SimpleNamespace(out_cache_loc=torch.tensor([3]))
    first = plugin._slots_less_one(batch, 0)
    assert plugin._slots_less_one(batch, 1) is first
    batch.out_cache_loc.fill_(5)
    assert [plugin._slots_less_one(batch, layer).item() for layer in (0, 1)] == [4, 4]
    batch.out_cache_loc = torch.tensor([9])
    assert plugin._slots_less_one(batch, 2).item() == 8


def test_a_rope_with_code_of_its_own_is_left(plugin, kernel_device):
    layer, positions = attention_layer(kernel_device), torch.arange(4, device=kernel_device)
    assert plugin._attention(original, layer, positions.expand(3, 4), None, None) is STOCK
    layer.rotary_emb = type("Other", (Rope,), {"forward": object()})()
    assert plugin._attention(original, layer, positions, None, None) is STOCK


@pytest.mark.parametrize(("gemm", "layout"), [("triton", "row"), ("deep_gemm", "column"), ("cutlass", None)])
def test_float8_goes_from_the_norm_and_the_activation_to_their_projections(plugin, kernel_device, gemm, layout):
    norm, (x, residual), gates = (
        Norm(256, kernel_device),
        randn(2, 3, 256, device=kernel_device),
        randn(3, 512, device=kernel_device),
    )
    up, down = (Linear(result, Fp8(w8a8_block_fp8_linear=gemm)) for result in (gates, "done"))
    mlp = SimpleNamespace(gate_up_proj=up, down_proj=down, act_fn=nn.SiLU(), dual_gemm=SimpleNamespace(mode=None))
    vars(norm)["_jit_kernel_feeds"] = up
    normed, _ = plugin._rmsnorm(original, norm, x.clone(), residual.clone())
    assert plugin._mlp(original, mlp, normed) == ("done" if layout else STOCK)
    if layout:
        options, out = {"group_size": 128, "scale_layout": layout}, torch.empty_like(x)
        wanted = jk.fused_add_rmsnorm_quant(x, residual, norm.weight, None, 1e-3, norm_out=out, **options)
        wanted += jk.silu_and_mul_quant(gates, **options)
        assert all(
            identical(a, b) and a.stride() == b.stride() for a, b in zip(up.given + down.given, wanted, strict=True)
        )
        plugin._project(down, normed)  # any other projection gets the plain norm
        assert identical(down.given, out)
