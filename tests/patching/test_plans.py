"""The report and the builds of `patch` are what a call then runs. As a program, this prints the table for the docs."""

import queue
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import jit_kernel as jk
from jit_kernel.kernels import guesses
from jit_kernel.loader import jobs
from jit_kernel.once import is_cancelled
from jit_kernel.patching import explain, subclass
from jit_kernel.patching.plan import plans_for
from jit_kernel.patching.steps import launch
from jit_kernel.prewarming.selection import select
from jit_kernel.torch_bridge import gpu
from tools.bench.model_shapes import DIFFUSION_MODELS, cast, diffusion_model

transformers = pytest.importorskip("transformers", reason="needs transformers")

from ..conftest import ROOT  # noqa: E402
from ..core.support import wait_for  # noqa: E402
from ..slow import mostly_slow  # noqa: E402
from . import tiny  # noqa: E402
from .test_architectures import ARCHITECTURES  # noqa: E402

FAMILIES = {
    "Llama": "llama", "Mistral": "mistral", "Qwen2": "qwen2", "Qwen3": "qwen3", "Qwen3-MoE": "qwen3_moe",
    "Qwen3.5": "qwen3_5_text", "Qwen3-VL": "qwen3_vl", "Gemma 3": "gemma3_text", "Gemma 4": "gemma4_text",
    "Phi-3": "phi3", "OLMo 2": "olmo2", "OLMo 3": "olmo3", "gpt-oss": "gpt_oss", "DeepSeek-V3": "deepseek_v3",
    **{name: name for name in DIFFUSION_MODELS},
}  # fmt: skip
COLUMNS = ("RoPE", "QK norm", "add + norm", "modulation", "activation", "gated add")


def model_and_call(name, dtype=torch.float16):
    if name in DIFFUSION_MODELS:
        pytest.importorskip("diffusers", reason="needs diffusers")
        model, arguments = diffusion_model(name, device="cpu", tiny=True)
        return cast(model, dtype), lambda: model(**arguments(dtype))
    model = tiny.language_model(name, dtype)
    return model, lambda: model.generate(**tiny.inputs(model, 1), min_new_tokens=2, max_new_tokens=2)


def hashable(needs):
    return {(kernel, *sorted(variant.items())) for kernel, variant in needs}


def checked_plans(model, call):
    """Shows that each module runs just the kernels of its plan."""
    needs, others, run_new = defaultdict(list), defaultdict(set), launch._run_new

    def owner():
        frame = sys._getframe()
        while not subclass.is_patched(frame.f_locals.get("self")):
            frame = frame.f_back
        return id(frame.f_locals["self"])

    def noted(op, args):
        run_new(op, args)
        needs[owner()].append((op.kernel, op.checked(args).variant()))

    plans = plans_for(model)
    jk.patch(model)
    with (
        jk.explain() as seen,
        mock.patch.object(launch, "_run_new", noted),
        mock.patch.object(explain, "ran", lambda op: others[owner()].add(op)),
    ):
        call()
    for plan in plans:
        assert hashable(needs[id(plan.owner)]) == hashable(plan.kernels), (plan.path, plan.fusions, plan.obstacles)
        assert "gated add" not in plan.fusions or "addcmul" in others[id(plan.owner)], plan.path
    assert not [reason for reason in seen.stock if " must " in reason], "an op has refused what a step gave it"
    return plans


@pytest.mark.parametrize("name", dict.fromkeys([*ARCHITECTURES, *FAMILIES.values()]))
def test_each_module_runs_what_is_reported_and_prewarm_has_it(name):
    model, call = model_and_call(name)
    checked_plans(model, call)
    config = (
        model.config.to_dict()
        if name not in DIFFUSION_MODELS
        else {**model.config, "_class_name": type(model).__name__}
    )
    on_gpu = hashable(need for plan in plans_for(model, on_gpu=True) for need in plan.kernels)
    assert on_gpu and on_gpu <= hashable(select([], {"dtype": "float16"}, config))


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "phi", "Flux"])
def test_in_float32_too(name):
    assert "QK norm" not in str([plan.fusions for plan in checked_plans(*model_and_call(name, torch.float32))])


def table_cells(family):
    fusions = " ".join(fusion for plan in checked_plans(*model_and_call(FAMILIES[family])) for fusion in plan.fusions)
    return " | ".join("yes" if column in fusions else "no" for column in COLUMNS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_in_the_docs(family):
    rows = [line.strip("| ").partition(" | ") for line in (ROOT / "docs" / "patch.md").read_text().splitlines()]
    assert [cells for names, _, cells in rows if family in names.split(", ")] == [table_cells(family)]


@pytest.mark.parametrize(
    "name", mostly_slow(["llama", "qwen3", "qwen2_moe", "gemma3_text", "olmo2", "Flux", "Wan", "HunyuanVideo"], every=4)
)
def test_exactly_the_kernels_of_a_call_are_built_ahead(name, emulated, launched, monkeypatch):
    (model, call), built = model_and_call(name), set()
    with monkeypatch.context() as patch:
        patch.setattr(guesses, "resolve", lambda spec, load: built.add(spec.title))
        jk.patch(model)
    call()
    if name not in DIFFUSION_MODELS:
        model.generate(tiny.tokens(), max_new_tokens=2)
    assert built == {kernel._spec(gpu.device_arch(), variant).title for kernel, variant in launched}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_text"])
def test_prewarm_without_transformers_has_the_usual_kernels(name, monkeypatch):
    model = tiny.language_model(name)
    needed, config = [need for plan in plans_for(model, on_gpu=True) for need in plan.kernels], model.config.to_dict()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert hashable(needed) <= hashable(select([], {"dtype": "float16"}, config))


def test_a_failed_build_is_left_to_the_call_that_needs_it(emulated, monkeypatch):
    attempts = []

    def fail(spec, load):
        attempts.append(spec)
        raise jk.CompileError("no luck")

    monkeypatch.setattr(guesses, "resolve", fail)
    assert jk.patch(tiny.language_model()).replaced and attempts


def test_ctrl_c_stops_the_builds(emulated, monkeypatch):
    started, stopped = [], []

    def build(spec, load):
        started.append(spec)
        wait_for(is_cancelled)
        stopped.append(spec)

    class Interrupted(queue.SimpleQueue):
        def get(self):
            wait_for(lambda: started)
            raise KeyboardInterrupt

    monkeypatch.setattr(jobs, "queue", SimpleNamespace(SimpleQueue=Interrupted))
    monkeypatch.setattr(guesses, "resolve", build)
    with pytest.raises(KeyboardInterrupt):
        jk.patch(tiny.language_model())
    assert len(stopped) == len(started) > 0


def test_a_model_on_the_cpu_compiles_nothing(cache):
    assert jk.patch(tiny.language_model()).replaced and not cache.exists()


if __name__ == "__main__":
    alike = {}
    with torch.no_grad():
        for family in FAMILIES:
            alike.setdefault(table_cells(family), []).append(family)
    print(*(f"| {', '.join(families)} | {cells} |" for cells, families in alike.items()), sep="\n")
