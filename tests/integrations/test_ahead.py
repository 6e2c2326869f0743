"""`patch` compiles the kernels that the first call needs."""

import queue
from types import SimpleNamespace

import pytest
import torch

import jit_kernel as jk
from jit_kernel.once import is_cancelled
from jit_kernel.ops.builtin_kernel import BuiltinKernel
from jit_kernel.runtime import gpu
from jit_kernel.warmup import jobs, prewarm
from tools.bench.model_shapes import DIFFUSION_MODELS, cast, diffusion_model

pytest.importorskip("transformers", reason="needs transformers")

from ..core.support import wait_for
from . import tiny


def model_and_call(name):
    if name not in DIFFUSION_MODELS:
        model = tiny.language_model(name)
        return model, lambda: model.generate(tiny.tokens(1), min_new_tokens=2, max_new_tokens=2)
    pytest.importorskip("diffusers", reason="needs diffusers")
    model, arguments = diffusion_model(name, device="cpu", tiny=True)
    return cast(model, torch.float16), lambda: model(**arguments(torch.float16))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", *DIFFUSION_MODELS])
def test_it_guesses_the_kernels_of_the_first_call(name, emulated, monkeypatch):
    (model, call), built, used, launcher = model_and_call(name), set(), set(), BuiltinKernel.launcher

    def noted(kernel, name, fields, device, variant):
        used.add(kernel._spec(gpu.device_arch(device), variant).title)
        return launcher(kernel, name, fields, device, variant)

    with monkeypatch.context() as patch:
        patch.setattr(prewarm, "resolve", lambda spec, load: built.add(spec.title))
        jk.patch(model)
    monkeypatch.setattr(BuiltinKernel, "launcher", noted)
    call()
    assert len(built) >= 4 and len(built - used) <= 1
    assert all(name == "Wan" and "float32" in title for title in used - built)  # its head works in float32


def test_a_failed_build_is_left_to_the_call_that_needs_it(emulated, monkeypatch):
    attempts = []

    def fail(spec, load):
        attempts.append(spec)
        raise jk.CompileError("no luck")

    monkeypatch.setattr(prewarm, "resolve", fail)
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
    monkeypatch.setattr(prewarm, "resolve", build)
    with pytest.raises(KeyboardInterrupt):
        jk.patch(tiny.language_model())
    assert len(stopped) == len(started) > 0


def test_a_model_on_the_cpu_compiles_nothing(cache):
    assert jk.patch(tiny.language_model()).replaced and not cache.exists()
