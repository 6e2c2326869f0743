"""Whole models: stock, after `jk.patch`, and under torch.compile. Each is timed in a new process with empty caches."""

import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import jit_kernel as jk

from .model_shapes import DIFFUSION_MODELS, cast, diffusion_model, language_model

GENERATE, PREFILL = "Qwen3-0.6B, generate(), per token", "Qwen3-8B, 8 layers, prefill of 1,024"
_NEW_TOKENS = 32
_CACHES = ("JIT_KERNEL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def workload(name: str, device: str, tiny: bool = False) -> tuple[Any, Callable[[], Any], int]:
    """A model, a call of it, and the steps in that call."""
    if name in DIFFUSION_MODELS:
        model, make = diffusion_model(name, device=device, tiny=tiny)
        arguments = make(torch.bfloat16)
        return cast(model, torch.bfloat16), lambda: model(**arguments), 1
    layers, length = (1, 8) if tiny else (28, 16) if name == GENERATE else (8, 1024)
    sizes = {"hidden_size": 64, "intermediate_size": 64} if tiny else {}
    model = cast(language_model(name.partition(",")[0], layers=layers, device=device, **sizes), torch.bfloat16)
    ids = torch.randint(1000, (1, length), device=device)
    if name == PREFILL:
        return model, lambda: model(ids, use_cache=False, logits_to_keep=1), 1
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False}
    return model, lambda: model.generate(ids, **options), _NEW_TOKENS


def _seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def _measure(name: str, folder: str) -> dict[str, dict[str, float]]:
    os.environ.update({variable: f"{folder}/{variable}" for variable in _CACHES})
    model, call, steps = workload(name, "cuda")
    stock_forward, compiled = model.forward, torch.compile(model.forward)

    def become(implementation: str) -> None:
        jk.patch(model) if implementation == "patched" else jk.unpatch(model)
        model.forward = compiled if implementation == "torch.compile" else stock_forward

    # A growing KV cache would make torch.compile recompile, which is another use than eager generation.
    rivals = ["stock", "patched", *["torch.compile"] * (name != GENERATE)]
    first = {each: _seconds(lambda each=each: (become(each), call())) for each in rivals}
    times: dict[str, list[float]] = {each: [] for each in rivals}
    for _ in range(3):
        for each in rivals:
            become(each)
            call()
            times[each] += [_seconds(call) / steps * 1e3 for _ in range(1 if steps > 1 else 5)]
    return {each: {"ms": statistics.median(times[each]), "first_call_s": first[each]} for each in rivals}


def run() -> dict[str, Any]:
    records = {}
    for name in (GENERATE, PREFILL, *(DIFFUSION_MODELS if importlib.util.find_spec("diffusers") else ())):
        context = multiprocessing.get_context("forkserver")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as worker:
            records[name] = worker.submit(_measure, name, folder).result()
    return records
