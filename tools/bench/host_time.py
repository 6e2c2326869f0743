"""The host time of one layer or block, with so few tokens that the GPU waits for the host."""

import copy
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

import jit_kernel as jk

from . import baseline, timing
from .model_shapes import cast, diffusion_model, language_model
from .processes import in_new_process

_LAYERS = 8
TOKENS = {"Qwen3-0.6B layer, 16 tokens": 16, "Qwen3-0.6B layer, 1 token": 1, "Flux double block, 21 tokens": None}


def workload(name: str, device: str) -> tuple[Any, Callable[[Any], Any], Callable[[Any], None]]:
    """A model, a function that calls it, and one that takes its layers away."""
    if tokens := TOKENS[name]:
        model, ids = (
            language_model("Qwen3-0.6B", layers=_LAYERS, device=device),
            torch.ones(1, tokens, device=device).long(),
        )
        return (
            model,
            lambda model: model(ids, use_cache=False),
            lambda model: model.model.layers.__delitem__(slice(None)),
        )
    model, make = diffusion_model("Flux", device=device, tiny=True)
    model.transformer_blocks.extend(copy.deepcopy(model.transformer_blocks[0]) for _ in range(_LAYERS - 2))
    arguments = make(torch.bfloat16)
    return model, lambda model: model(**arguments), lambda model: model.transformer_blocks.__delitem__(slice(None))


@torch.no_grad()
def _measure(name: str) -> dict[str, float]:
    model, call, empty = workload(name, "cuda")
    rivals = {"stock": lambda model: None, "patched": jk.patch}
    rivals |= {baseline.NAME: baseline.package().patch} if baseline.is_installed() else {}
    calls = {}
    for rival, prepare in rivals.items():
        prepare(whole := cast(copy.deepcopy(model), torch.bfloat16))
        empty(bare := copy.deepcopy(whole))
        calls |= {rival: functools.partial(call, whole), f"{rival} bare": functools.partial(call, bare)}
    for each in calls.values():
        each()
    times = timing.host_microseconds(calls, repeats=3)
    return {rival: (times[rival] - times[f"{rival} bare"]) / _LAYERS for rival in rivals}


def run() -> Iterator[tuple[str, dict[str, float]]]:
    for name, tokens in TOKENS.items():
        if tokens or importlib.util.find_spec("diffusers"):
            yield name, in_new_process(_measure, name)
