"""The plugin, and its hooks for norms and activations."""

import importlib
import inspect
import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import jit_kernel as jk

from ..core.support import python
from ..suite.draw import randn
from ..suite.maker import identical
from .stand_ins import STOCK, Fp8, Linear, Norm, original


@pytest.mark.parametrize("named", ["", "other", "jit_kernel_2"])
def test_unless_it_is_named_it_imports_nothing(named):
    code = "import sys, jit_kernel_sglang as entry; entry.register(); print({'torch', 'sglang'} & set(sys.modules))"
    assert python(code, SGLANG_PLUGINS=named) == "set()"


@pytest.mark.parametrize("version", ["1.0.1", "1.1.0"])
def test_it_hooks_functions_that_sglang_has_in_a_version_that_it_knows(plugin, monkeypatch, version):
    """targets.json has their names and positional parameters in SGLang 1.0.1."""
    monkeypatch.setenv("SGLANG_PLUGINS", "other, jit_kernel")
    sys.modules["sglang"].__version__ = version
    importlib.import_module("jit_kernel_sglang").register()
    calls = sys.modules["sglang.srt.plugins.hook_registry"].HookRegistry.register.call_args_list
    hooks = {call.args[0]: call.args[1] for call in calls}
    targets = json.loads(Path(__file__).with_name("targets.json").read_text()) if version == "1.0.1" else {}
    assert hooks.keys() == targets.keys()
    for name, parameters in targets.items():
        inspect.signature(hooks[name]).bind(original, *parameters)


def test_norms_and_activations(plugin, kernel_device, caplog):
    norm, (x, residual) = Norm(256, kernel_device), randn(2, 3, 256, device=kernel_device)
    with caplog.at_level(logging.INFO, "jit_kernel"):
        for hook, op in ((plugin.layers.rmsnorm, "rmsnorm"), (plugin.layers.gemma_rmsnorm, "gemma_rmsnorm")):
            assert identical(hook(original, norm, x), getattr(jk, op)(x, norm.weight, 1e-3))
            getattr(jk, f"fused_add_{op}".replace("fused_add_gemma", "gemma_fused_add"))(
                *(wanted := (x.clone(), residual.clone())), norm.weight, 1e-3
            )
            assert all(map(identical, hook(original, norm, x.clone(), residual.clone()), wanted))
    assert caplog.text.count("takes over RMSNorm") == 1
    assert identical(plugin.layers.gated_activation(original, nn.SiLU(), x), jk.silu_and_mul(x))
    assert identical(plugin.layers.gated_activation(original, nn.GELU("tanh"), x), jk.gelu_tanh_and_mul(x))
    assert identical(plugin.layers.gated_activation(original, nn.GELU(), x), jk.gelu_and_mul(x))


@pytest.mark.parametrize(
    ("name", "value"),
    [("cast_x_before_out_mul", True), ("variance_size_override", 8), ("_quant_linear", SimpleNamespace(input_scale=1))],
)
def test_a_norm_that_we_lack_is_left(plugin, kernel_device, name, value):
    setattr(norm := Norm(256, kernel_device), name, value)
    assert plugin.layers.rmsnorm(original, norm, randn(3, 256, device=kernel_device)) is STOCK


def test_other_cases_are_left(plugin, kernel_device, caplog):
    norm, x = Norm(256, kernel_device), randn(3, 256, device=kernel_device)
    heads_first = randn(2, 3, 2, 256, device=kernel_device).transpose(1, 2)
    for arguments in [(x.float(),), (x, x), (x, x.clone(), x.clone()), (x.T.contiguous().T,), heads_first]:
        assert (
            plugin.layers.rmsnorm(original, norm, *arguments)
            is plugin.layers.gemma_rmsnorm(original, norm, *arguments)
            is STOCK
        )
    assert plugin.layers.gated_activation(original, nn.SiLU(), x.double()) is STOCK  # its probe fails
    plugin.server.enable_deterministic_inference = True
    with caplog.at_level(logging.INFO, "jit_kernel"):
        assert (
            plugin.layers.rmsnorm(original, norm, x) is plugin.layers.gated_activation(original, nn.SiLU(), x) is STOCK
        )
    assert "RMSNorm is left to SGLang: inference is to be deterministic" in caplog.text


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
    normed, _ = plugin.layers.rmsnorm(original, norm, x.clone(), residual.clone())
    assert plugin.layers.float8_mlp(original, mlp, normed) == ("done" if layout else STOCK)
    if layout:
        options, out = {"group_size": 128, "scale_layout": layout}, torch.empty_like(x)
        wanted = jk.fused_add_rmsnorm_quant(x, residual, norm.weight, None, 1e-3, norm_out=out, **options)
        wanted += jk.silu_and_mul_quant(gates, **options)
        assert all(
            identical(a, b) and a.stride() == b.stride() for a, b in zip(up.given + down.given, wanted, strict=True)
        )
        plugin.layers.project(down, normed)  # any other projection gets the plain norm
        assert identical(down.given, out)
