"""Whole models: stock, after `jk.patch`, and under torch.compile. Each model has a new process with empty caches."""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

import jit_kernel as jk

from .model_shapes import DIFFUSION_MODELS, cast, diffusion_model, language_model
from .timing import seconds

GENERATE, PREFILL = "Qwen3-0.6B, eager generate(), per token", "Qwen3-8B, 8 layers, prefill of 1,024"
_NEW_TOKENS = 64
CACHES = ("JIT_KERNEL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def workload(name: str, device: str, tiny: bool = False) -> tuple[Any, Callable[[], Any], int]:
    """A model, a call of it, and the steps in that call."""
    if name in DIFFUSION_MODELS:
        model, make = diffusion_model(name, device=device, tiny=tiny)
        arguments = make(torch.bfloat16)
        return cast(model, torch.bfloat16), lambda: model(**arguments), 1
    layers, length = (1, 8) if tiny else (28, 8192) if name == GENERATE else (8, 1024)
    sizes = {"hidden_size": 64, "intermediate_size": 64} if tiny else {}
    model = cast(language_model(name.partition(",")[0], layers=layers, device=device, **sizes), torch.bfloat16)
    ids = torch.randint(1000, (1, length), device=device)
    if name == PREFILL:
        return model, lambda: model(ids, use_cache=False, logits_to_keep=1), 1
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False}
    # Attention may make a plan for each length, and a real call has none of its lengths in common with the last.
    prompts = itertools.count(8, _NEW_TOKENS)
    return model, lambda prompt=None: model.generate(ids[:, : prompt or next(prompts)], **options), _NEW_TOKENS


class _Rivals:
    """One model, which becomes each implementation in turn."""

    def __init__(self, name: str) -> None:
        self.model, self.call, self.steps = workload(name, "cuda")
        self.stock, self.compiled = self.model.forward, torch.compile(self.model.forward)
        torch.cuda.empty_cache()

    def become(self, implementation: str) -> None:
        """Ends with a call."""
        jk.patch(self.model, graphs=False) if implementation == "patched" else jk.unpatch(self.model)
        self.model.forward = self.compiled if implementation == "torch.compile" else self.stock
        self.call()


_rivals: _Rivals  # of this worker


def _start(name: str, folder: str) -> None:
    global _rivals
    os.environ.update({variable: f"{folder}/{variable}" for variable in CACHES}, JIT_KERNEL_READONLY_CACHE_DIRS="")
    _rivals = _Rivals(name)


def _in_new_thread(call: Callable[[], Any]) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call).result()


def _measure_generate() -> dict[str, dict[str, float]]:
    """A growing KV cache would make torch.compile recompile, which is another use than eager generation."""
    calls = {
        "stock": _rivals.call,
        "patched": _rivals.call,
        "patched, in a new thread": functools.partial(_in_new_thread, _rivals.call),
        "patched, at lengths already seen": functools.partial(_rivals.call, 8 + _NEW_TOKENS),
    }
    records = {each: {"first_call_s": seconds(functools.partial(_rivals.become, each))} for each in list(calls)[:2]}
    times: dict[str, list[float]] = {each: [] for each in calls}
    for _ in range(3):
        for each, call in calls.items():
            jk.unpatch(_rivals.model) if each == "stock" else jk.patch(_rivals.model, graphs=False)
            times[each].append(seconds(call) / _rivals.steps * 1e3)
    return {each: {"ms": statistics.median(times[each]), **records.get(each, {})} for each in times}


@torch.no_grad()
def _measure(name: str) -> dict[str, dict[str, float]]:
    if name == GENERATE:
        return _measure_generate()
    rivals = ("stock", "patched", "torch.compile")
    first_call_s = {each: seconds(functools.partial(_rivals.become, each)) for each in rivals}
    times: dict[str, list[float]] = {each: [] for each in rivals}
    for _ in range(5):
        for each in times:
            _rivals.become(each)
            times[each].append(seconds(_rivals.call, 8) / 8 * 1e3)
    return {each: {"ms": statistics.median(times[each]), "first_call_s": first_call_s[each]} for each in times}


def run() -> Iterator[tuple[str, Any]]:
    """One model at a time, since compiles side by side would compete for the cores."""
    names = (GENERATE, PREFILL, *(DIFFUSION_MODELS if importlib.util.find_spec("diffusers") else ()))
    with contextlib.ExitStack() as stack:
        folder, context = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("forkserver")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for start in [workers[name].submit(_start, name, f"{folder}/{index}") for index, name in enumerate(names)]:
            start.result()
        for name, worker in workers.items():
            yield name, worker.submit(_measure, name).result()
