"""Stand-ins for the few parts of SGLang that the hooks touch."""

import importlib
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from ..suite.draw import randn

STOCK = object()


def original(*args, **kwargs):
    return STOCK


class Norm(nn.Module):
    cast_x_before_out_mul, variance_size_override, _quant_linear, variance_epsilon = False, None, None, 1e-3
    eps = variance_epsilon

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


class Qwen3Attention(SimpleNamespace):
    head_dim, q_size, kv_size, use_fused_qk_norm_rope = 64, 256, 128, False


class Pool(SimpleNamespace):
    kv_cache_layout, is_quantized_kv_cache, dtype = "nhd", False, torch.bfloat16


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
        ".srt.models.qwen3": {"Qwen3DecoderLayer": SimpleNamespace},
        ".srt.mem_cache.memory_pool": {"MHATokenToKVPool": Pool, "MLATokenToKVPool": Pool},
        ".srt.layers.activation": {"SiluAndMul": nn.SiLU},
        ".srt.layers.layernorm": {
            "RMSNorm": Norm,
            "Gemma3RMSNorm": Norm,
            "_fp8_static_input_scale": lambda linear: linear.input_scale,
        },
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
        ".srt.layers.attention.fused_set_kv_buffer": {"get_token_to_kv_pool": lambda: server.pool},
        ".srt.layers.layer_boundary": {"get_attn_tp_context": lambda: server},
        ".srt.model_executor.forward_context": {"get_kv_layers": lambda: server},
        ".srt.models.deepseek_common.attention_forward_methods": {
            "forward_mla": SimpleNamespace(
                kv_b_lora_correction=lambda attention: attention.lora,
                _SGLANG_EXPERIMENTAL_LORA_OPTI=False,
                _finish_absorb_output=lambda attention, values, *_: values,
            )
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
    ours = importlib.reload(importlib.import_module("jit_kernel.sglang.plugin"))
    monkeypatch.setattr("jit_kernel.sglang.choice._said", set())
    monkeypatch.setattr(ours, "server", server, raising=False)
    return ours
