"""`explain`, the log, and the calls that fall back as a whole."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jit_kernel as jk
from tools.bench.model_shapes import cast, diffusion_model

pytest.importorskip("transformers", reason="needs transformers")

from ..conftest import ROOT
from .tiny import assert_close, language_model, pair, tokens


def test_it_counts_ops_and_fallbacks_in_any_thread_and_only_inside_its_block():
    model = pair(language_model())[1]
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    with jk.explain() as outer, ThreadPoolExecutor(1) as thread:
        thread.submit(torch.no_grad()(model), tokens()).result()
        with jk.explain() as seen:
            model(tokens())
    model(tokens())
    assert seen.ran == {"rmsnorm": 3, "model_rope": 2, "fused_add_rmsnorm": 2, "silu_and_mul": 1}
    assert outer.ran == seen.ran + seen.ran and seen.graph_steps == 0
    assert re.search(r"3 x rmsnorm\n.*Stock code:\n +1 x SiLU\w* has a hook", str(seen), re.DOTALL)


def test_an_op_that_refuses_its_arguments_says_why(seen):
    jk.patch(norm := torch.nn.LayerNorm(8))
    with pytest.raises(RuntimeError):
        norm(torch.ones(2, 4))
    assert "layernorm: weight must have shape [4]" in str(seen)


@pytest.mark.parametrize(
    ("dtype", "context", "words"),
    [
        (torch.float16, torch.enable_grad, "gradients are needed"),
        (torch.float32, lambda: torch.autocast("cpu", torch.bfloat16), "autocast to bfloat16 mixes that with float32"),
        (torch.float64, torch.no_grad, "it is in float64"),
    ],
)
def test_a_call_that_falls_back_as_a_whole_is_logged_once(dtype, context, words, seen, caplog):
    stock, patched = pair(language_model(dtype=dtype))
    with context(), caplog.at_level(logging.WARNING, "jit_kernel"):
        for _ in range(2):
            assert torch.equal(patched(tokens()).logits, stock(tokens()).logits)
    [line] = caplog.messages
    assert words in line and words in str(seen) and not seen.ran


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "olmo2", "gpt2", "starcoder2"])
def test_under_autocast_to_the_models_own_dtype(name, real_device, calls):
    """On a GPU, autocast makes a LayerNorm's result float32, so that one must stay torch's."""
    models, dtypes = [each.to(real_device) for each in pair(language_model(name, torch.bfloat16))], []
    for model in models:
        model.lm_head.register_forward_pre_hook(lambda module, args: dtypes.append(args[0].dtype))
    with torch.autocast(real_device, torch.bfloat16):
        assert_close(*(model(tokens().to(real_device)).logits for model in models))
    assert dtypes[0] == dtypes[1]
    if name in ("gpt2", "starcoder2"):
        assert bool(calls["layernorm"]) == (real_device == "cpu")
    else:
        assert calls["model_rope"] == 2


def test_a_gpus_autocast_is_foreseen(calls, monkeypatch):
    jk.patch(norms := torch.nn.Sequential(torch.nn.LayerNorm(128), language_model().model.norm).half())
    torch.set_autocast_enabled("cuda", True)
    try:
        norms(torch.ones(2, 128).half())
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert calls == {"rmsnorm": 1}


def test_after_accelerate_has_prepared_it(calls):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        stock, patched = map(accelerator.prepare, pair(language_model(dtype=torch.bfloat16)))
        assert_close(patched(tokens()).logits.bfloat16(), stock(tokens()).logits.bfloat16())
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert calls["model_rope"] == 2


def test_a_frozen_model_outside_no_grad(kernel_device, seen, caplog):
    stock, patched = (each.to(kernel_device).requires_grad_(False) for each in pair(language_model()))
    with torch.enable_grad():
        for ids in (tokens().to(kernel_device), tokens(1, 1).to(kernel_device)):
            assert_close(patched(ids).logits, stock(ids).logits)
    assert seen.ran["model_rope"] == 4 and seen.ran["matvec"] and not seen.stock and not caplog.messages


@pytest.mark.parametrize("trained", ["layers.1.input_layernorm", "layers.0.self_attn.k_norm", "layers.1.mlp.up_proj"])
@torch.enable_grad()
def test_one_weight_that_is_trained_gets_its_gradient(trained, calls):
    gradients = []
    for model in pair(language_model(dtype=torch.float32).requires_grad_(False)):
        weight = model.model.get_submodule(trained).weight.requires_grad_()
        gradients += torch.autograd.grad(model(tokens(), labels=tokens()).loss, weight)
    assert_close(*gradients)
    assert calls["rmsnorm"]


@pytest.mark.parametrize("name", ["Flux", "Wan", "Flux.2", "HunyuanVideo"])
@torch.enable_grad()
def test_a_gradient_through_the_text_alone(name):
    pytest.importorskip("diffusers", reason="needs diffusers")
    model, arguments = diffusion_model(name, device="cpu", tiny=True)
    given, gradients = arguments(torch.float16), []
    for each in pair(cast(model, torch.float16).requires_grad_(False)):
        gradients += torch.autograd.grad(
            each(**given | {"encoder_hidden_states": (text := given["encoder_hidden_states"].requires_grad_())})[
                0
            ].sum(),
            text,
        )
    assert_close(*gradients)


def test_the_report_lists_heavy_modules_that_are_left():
    left = str(jk.patch(language_model("qwen3_next"))).partition("Left as they are")[2]
    assert all(f"Qwen3Next{name}: " in left for name in ("GatedDeltaNet", "TopKRouter", "Experts"))


def test_debugging_shows_the_rewritten_source(monkeypatch, caplog):
    monkeypatch.setenv("JIT_KERNEL_DEBUG", "1")
    jk.patch(language_model())
    assert caplog.text.count(" = norms.add_norm(self.post_attention_layernorm") == 1


def test_private_attributes_of_modules_are_read_in_one_place():
    private = r"\b_(parameters|modules|buffers|forward_hooks|forward_pre_hooks|compiled_call_impl)\b"
    files = (file for file in (ROOT / "jit_kernel" / "patching").rglob("*.py") if re.search(private, file.read_text()))
    assert list(files) == []
