"""Whole transformers models, stock and with our ops."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from examples.model_shapes import SHAPES, random_model
from examples.patch_transformers import CACHE_KEYWORD, patch

_LAYERS, _CONTEXT = 12, 1024  # the context fits Gemma's sliding window, so no layer needs a mask


class _FullCache:
    """A KV cache that always has room for one more token, so that a step can be replayed."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, k: Tensor, v: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self.layers[layer] = tuple(new.repeat(1, 1, _CONTEXT, 1) for new in (k, v))
        for cache, new in zip(self.layers[layer], (k, v), strict=True):
            cache[:, :, -1:] = new
        return self.layers[layer]


def _step(model: Any, tokens: int) -> Callable[[], Tensor]:
    """The model's forward pass, less the mask building that a graph cannot capture."""
    body, ids = model.model, torch.randint(1000, (1, tokens), device="cuda")
    positions = torch.arange(_CONTEXT - tokens, _CONTEXT, device="cuda")[None]
    cache = _FullCache() if tokens == 1 else None
    kinds = [(kind,) for kind in model.config.layer_types] if "gemma" in model.config.model_type else [()] * _LAYERS

    def step() -> Tensor:
        hidden = body.embed_tokens(ids)
        angles = {kind: body.rotary_emb(hidden, positions, *kind) for kind in set(kinds)}
        for layer, kind in zip(body.layers, kinds, strict=True):
            hidden = layer(hidden, position_embeddings=angles[kind], attention_mask=None, **{CACHE_KEYWORD: cache})
        return model.lm_head(body.norm(hidden)[:, -1])

    return step


def _milliseconds(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


@torch.no_grad()
def run() -> dict[str, Any]:
    records: dict[str, Any] = {}
    for name in SHAPES:
        model = random_model(name, layers=_LAYERS, device="cuda").bfloat16()
        record = records[f"{name}, {_LAYERS} layers"] = {}
        for form in ("stock", "patched"):
            for label, tokens in ((f"prefill {_CONTEXT}", _CONTEXT), ("decode", 1)):
                step = _step(model, tokens)
                record.setdefault(f"{label}, eager", {})[form] = _milliseconds(step)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    step()
                record.setdefault(f"{label}, graph", {})[form] = _milliseconds(graph.replay)
            if form == "stock":
                patch(model)
    return records
