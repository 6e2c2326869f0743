"""SGLang's model runner on random weights, with and without our plugin. Each run is a process with empty caches."""

import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import timing
from .model_shapes import LANGUAGE_MODELS

BATCHES = (1, 64)
# Swapping one of SGLang's norms for another of its own shows what logit error mere rounding gives.
STOCK, PLUGIN, OTHER_NORM = "stock", "plugin", "its torch norm"

_FLOAT8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_8B = LANGUAGE_MODELS["Qwen3-8B"] | {"num_hidden_layers": 8}
MODELS = {
    "Qwen3-0.6B": LANGUAGE_MODELS["Qwen3-0.6B"] | {"num_hidden_layers": 28},
    "Qwen3-8B, 8 layers": _8B,
    "Qwen3-8B, 8 layers, float8": _8B | {"quantization_config": _FLOAT8},
}
_CACHES = ("SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "TRITON_CACHE_DIR", "JIT_KERNEL_CACHE_DIR")
_VOCABULARY, _PROMPT, _STEPS, _ROUNDS, _REPLAYS = 32000, 128, 4, 9, 50
_OPTIONS = {
    "load-format": "dummy",
    "attention-backend": "triton",
    "sampling-backend": "pytorch",
    "grammar-backend": "none",
    "host": "127.0.0.1",
    "context-length": 4096,
    "max-total-tokens": 16384,
    "max-running-requests": max(BATCHES),
    "cuda-graph-config": json.dumps({"decode": {"bs": BATCHES}, "prefill": {"bs": [_PROMPT * n for n in BATCHES]}}),
}

_runner: Any = None  # of this worker


def write_model(name: str, folder: Path) -> None:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    rest = {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16", "vocab_size": _VOCABULARY}
    (folder / "config.json").write_text(json.dumps(MODELS[name] | rest))


def _randomise(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """SGLang's dummy weights are so small that attention is flat, which would hide a wrong RoPE."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, device=weight.device)
        if "scale" in name:  # of float8 blocks, which then hold the noise as it is
            weight.data.fill_(0.02)
        else:
            weight.data.copy_(1 + noise / 8 if weight.dim() == 1 else noise if weight.itemsize == 1 else noise * 0.02)


def _load(implementation: str, folder: Path) -> Any:
    os.environ.update(
        SGLANG_PLUGINS="jit_kernel" if implementation == PLUGIN else "none",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=(folder / "store").as_uri(),  # rather than listen on a port
        JIT_KERNEL_READONLY_CACHE_DIRS="",
        **{name: str(folder / name) for name in _CACHES},
    )
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.model_loader.weight_utils.initialize_dummy_weights", _randomise, HookType.REPLACE)
    if implementation == OTHER_NORM:
        norm = "sglang.srt.layers.layernorm.RMSNorm.forward_cuda"
        HookRegistry.register(norm, lambda module, *args, **kw: module.forward_native(*args, **kw), HookType.REPLACE)
    load_plugins()
    if unapplied := HookRegistry._hooks.keys() - HookRegistry._patched:  # which SGLang only logs
        raise RuntimeError(f"these hooks did not apply: {unapplied}")
    if implementation == PLUGIN and not any(target.endswith("RMSNorm.forward_cuda") for target in HookRegistry._hooks):
        raise RuntimeError("SGLang did not load the plugin; install jit-kernel, so that its entry point is found")

    from sglang.benchmark import model_batch
    from sglang.srt.server_args import PortArgs, prepare_server_args

    options = prepare_server_args([f"--{name}={value}" for name, value in (_OPTIONS | {"model-path": folder}).items()])
    options.resolve_once()
    model_batch._set_envs_and_config(options)
    return model_batch._load_rank_model(options, PortArgs.init_new(options), 0, 0, set_cpu_affinity=False)[0]


def _logits(batch: int) -> Tensor:
    """Of a prefill and some decode steps. Their tokens are fixed, so that runs cannot part ways."""
    from sglang.benchmark.model_batch import prepare_synthetic_inputs_for_latency_test as requests

    ids = torch.randint(_VOCABULARY, (batch, _PROMPT + _STEPS), generator=torch.Generator().manual_seed(batch))
    _runner.clear()
    _, first, state = _runner.extend(requests(batch, _PROMPT, ids[:, :_PROMPT].tolist(), _STEPS + 1))
    steps = [first[:4].float().cpu()]
    for fed in ids[:, _PROMPT:].T.to(first.device).contiguous():
        steps.append(_runner.decode(fed, state)[1][:4].float().cpu())
    return torch.cat(steps)


def _start(implementation: str, folder: Path, since: float) -> tuple[float, Tensor]:
    """The seconds until each batch size has run once, and the logits."""
    global _runner
    _runner = _load(implementation, folder)
    logits = torch.cat([_logits(batch) for batch in BATCHES])
    return time.monotonic() - since, logits


def _decode_microseconds(batch: int) -> float:
    """Of the decode step's CUDA graph alone, since wall times vary by more than the plugin gains."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph))[1]):
        _logits(batch)
    return timing.replay_microseconds(graphs[-1], _REPLAYS)


def run() -> dict[str, Any]:
    """All start side by side, and are then timed in turns."""
    runs = [(name, each) for name in MODELS for each in (STOCK, PLUGIN, OTHER_NORM)]
    with contextlib.ExitStack() as stack:
        folders = {key: Path(stack.enter_context(tempfile.TemporaryDirectory())) for key in runs}
        for (name, _), folder in folders.items():
            write_model(name, folder)
        context, since = multiprocessing.get_context("spawn"), time.monotonic()
        workers = {key: stack.enter_context(ProcessPoolExecutor(1, context)) for key in runs}
        starts = {key: worker.submit(_start, key[1], folders[key], since) for key, worker in workers.items()}
        started = {key: start.result() for key, start in starts.items()}
        points = [(key, batch) for key in runs for batch in BATCHES]
        rounds = [
            {(key, batch): workers[key].submit(_decode_microseconds, batch).result() for key, batch in points}
            for _ in range(_ROUNDS)
        ]
    records: dict[str, Any] = {name: {} for name in MODELS}
    for (name, each), (seconds, logits) in started.items():
        wanted = started[name, STOCK][1]
        records[name][each] = {
            "start_s": seconds,
            "decode_us": [statistics.median(times[(name, each), batch] for times in rounds) for batch in BATCHES],
            "logit_error": ((logits - wanted).norm() / wanted.norm()).item(),
        }
    return records
