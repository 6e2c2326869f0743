"""The benchmark's cases are valid calls, and its torch peers compute the same as we do."""

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops.machinery.op import OPS
from tools.bench import cases, in_a_layer, models, peers, report, speed
from tools.bench.cases import CASES


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", "cpu")


def test_every_op_has_a_case():
    assert {case.op for case in CASES.values()} == OPS.keys() - {"fused_qk_norm_rope_out"}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@torch.inference_mode()
def test_ours_and_torch_pass_the_check(case):
    wanted = speed.expected(case, 3)
    assert speed.objection(peers.OURS, case, 3, wanted) is None
    assert not speed.objection("torch", case, 3, wanted)


@pytest.mark.parametrize("name", in_a_layer.LAYER_CASES)
def test_in_a_layer_the_product_writes_the_ops_input(name):
    arguments = CASES[name].make(3)
    in_a_layer.projection(arguments, 3).fill_(7)
    assert (next(arguments[key] for key in ("input", "qkv", "q", "q_pe", "query") if key in arguments) == 7).all()


@pytest.mark.parametrize("name", [models.GENERATE, models.PREFILL, *models.DIFFUSION_MODELS])
@torch.no_grad()
def test_a_model_of_the_benchmark_runs_patched(name):
    pytest.importorskip("diffusers" if name in models.DIFFUSION_MODELS else "transformers", reason="needs its library")
    model, call, steps = models.workload(name, "cpu", tiny=True)
    assert "QK norm + RoPE" in str(jk.patch(model))
    result = call()[0][0] if name == "Z-Image" else call()[0]
    assert result.isfinite().all() and (steps == 1 or len(result) == 8 + steps)


def test_the_report_of_layers_and_models():
    layer = {tokens: {peers.OURS: 2.0, "SGLang": time} for tokens, time in (("1", 2.0), ("64", 8.0))}
    model = {"stock": {"ms": 9, "first_call_s": 1}, "patched": {"ms": 3, "first_call_s": 2}}
    text = report.markdown({"machine": {}, "layer": {"norm": layer}, "models": {"Flux": model}})
    assert "|  | SGLang | 2.00 | 8.00 | 2.00 |" in text and "|  | patched | 3.00 | 3.00 | 2.00 |" in text


def test_the_report_of_sglang():
    stock = {"start_s": 160, "decode_us": [200, 400], "logit_error": 0}
    plugin = {"start_s": 80, "decode_us": [198, 402], "logit_error": 0.016}
    text = report.markdown({"machine": {}, "sglang": {"Qwen3": {"stock": stock, "plugin": plugin}}})
    assert "|  | plugin | 198 (-1.0%) | 402 (+0.5%) | 80.0 | 0.016 |" in text


@pytest.mark.parametrize(("copies", "warns"), [((100, 101, 125), False), ((100, 130, 300), True)])
def test_the_report_warns_of_a_throttled_card(copies, warns):
    common = {"bytes_per_token": 8192, "aligned_twin": None, "host_us": {}, "not_timed": {}}
    records = {str(time): common | {"gpu_us": {"copy": {str(cases.GRID[-1]): time}}} for time in copies}
    assert ("throttled" in report.markdown({"machine": {}, "speed": records})) == warns
