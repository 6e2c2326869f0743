"""SGLang's model runner on random weights, with and without our plugin. Each run is a process with empty caches."""

import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import generate, timing
from .model_shapes import LANGUAGE_MODELS

BATCHES = (1, 64)
STOCK, PLUGIN = "stock", "plugin"
# Swapping one of SGLang's norms for another of its own shows what logit error mere rounding gives.
OTHER_NORM = "its torch norm"
FROM_RECORD, PREWARMED = "plugin, from a record", "plugin, prewarmed"
# Those two start on a quieter machine than the first runs, so stock starts again beside them.
STOCK_AGAIN = "stock, beside those two"
_STARTED = "Qwen3-30B-A3B, 4 layers"  # also in those three ways

_FLOAT8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_DEEPSEEK = dict(
    model_type="deepseek_v3", hidden_size=7168, intermediate_size=18432, num_attention_heads=128,
    num_key_value_heads=128, q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64,
    v_head_dim=128, first_k_dense_replace=1, moe_layer_freq=1, moe_intermediate_size=2048, n_routed_experts=32,
    n_shared_experts=1, num_experts_per_tok=8, n_group=8, topk_group=4, topk_method="noaux_tc", scoring_func="sigmoid",
    norm_topk_prob=True, routed_scaling_factor=2.5, max_position_embeddings=163840, rope_theta=1e4,
    rope_scaling=dict(type="yarn", factor=40.0, mscale=1.0, mscale_all_dim=1.0, original_max_position_embeddings=4096),
)  # fmt: skip
# The class, the number of layers and the rest of the config.
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "Qwen3-0.6B": ("Qwen3", 28, LANGUAGE_MODELS["Qwen3-0.6B"]),
    "Qwen3-8B, 8 layers, float8": ("Qwen3", 8, LANGUAGE_MODELS["Qwen3-8B"] | {"quantization_config": _FLOAT8}),
    _STARTED: ("Qwen3Moe", 4, generate.MODELS["Qwen3-30B-A3B, 8 layers"]),
    "Gemma-3-4B": ("Gemma3", 34, LANGUAGE_MODELS["Gemma-3-4B"] | {"sliding_window_pattern": 6}),
    "DeepSeek-V3, 3 layers, 32 experts": ("DeepseekV3", 3, _DEEPSEEK),
}
_CACHES = ("SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "TRITON_CACHE_DIR", "JIT_KERNEL_CACHE_DIR")
_VOCABULARY, _PROMPT, _STEPS, _ROUNDS, _REPLAYS = 32000, 128, 4, 9, 50
_OPTIONS = [
    "--load-format=dummy",
    "--attention-backend=triton",
    "--disable-hybrid-swa-memory",  # as SGLang does for Gemma 3 on Hopper's default back end
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--host=127.0.0.1",
    "--context-length=4096",
    "--max-total-tokens=16384",
    "--mem-fraction-static=0.97",  # The other runs' memory counts against it.
    f"--max-running-requests={max(BATCHES)}",
    "--cuda-graph-config=" + json.dumps({"decode": {"bs": BATCHES}, "prefill": {"bs": [_PROMPT * n for n in BATCHES]}}),
]

_runner: Any = None  # of this worker


def write_model(name: str, folder: Path) -> None:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    family, layers, config = MODELS[name]
    rest = {"architectures": [f"{family}ForCausalLM"], "num_hidden_layers": layers, "vocab_size": _VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config | rest | {"dtype": "bfloat16"}))


def _randomise(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """SGLang's dummy weights are so small that attention is flat, which would hide a wrong RoPE."""
    torch.manual_seed(0)
    neutral_norm = 0 if "Gemma" in type(model).__name__ else 1
    for name, weight in model.named_parameters():
        if "scale" in name:  # of float8 blocks, which then hold the noise as it is
            weight.data.fill_(0.02)
        elif weight.itemsize == 1:
            weight.data.copy_(torch.randn(weight.shape, device=weight.device))
        elif weight.dim() == 1:
            # Rounded near 1, so that it does not matter whether Gemma's 1 is added before or after rounding.
            weight.data.normal_(1, 0.125).add_(neutral_norm - 1)
        else:
            weight.data.normal_(0, 0.02)


def _load(implementation: str, folder: Path) -> Any:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.model_loader.weight_utils.initialize_dummy_weights", _randomise, HookType.REPLACE)
    for norm in ("RMSNorm", "Gemma3RMSNorm") if implementation == OTHER_NORM else ():
        method = f"sglang.srt.layers.layernorm.{norm}.forward_cuda"
        HookRegistry.register(method, lambda module, *args, **kw: module.forward_native(*args, **kw), HookType.REPLACE)
    load_plugins()
    if unapplied := HookRegistry._hooks.keys() - HookRegistry._patched:  # which SGLang only logs
        raise RuntimeError(f"these hooks did not apply: {unapplied}")
    if implementation.startswith(PLUGIN) and not any(target.endswith("load_jit") for target in HookRegistry._hooks):
        raise RuntimeError("SGLang did not load the plugin; install jit-kernel, so that its entry point is found")

    from sglang.benchmark import model_batch
    from sglang.srt.server_args import PortArgs, prepare_server_args

    options = prepare_server_args([*_OPTIONS, f"--model-path={folder}"])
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


class _Run:
    """A process that starts to load a model at once."""

    def __init__(self, name: str, implementation: str, folder: Path, **environment: str) -> None:
        self.name, self.implementation, self.folder = name, implementation, folder
        write_model(name, folder)
        environment = {
            "SGLANG_PLUGINS": "jit_kernel" if implementation.startswith(PLUGIN) else "none",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "store").as_uri(),  # rather than listen on a port
            "JIT_KERNEL_READONLY_CACHE_DIRS": "",
            "JIT_KERNEL_RECORD": str(folder / "record"),
            **{cache: str(folder / cache) for cache in _CACHES},
        } | environment
        self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment):
            self.started = self.worker.submit(_start, implementation, folder, time.monotonic())


def _decode_times(runs: list[_Run]) -> list[list[float]]:
    """By run and batch size. The runs take turns, once all have started."""
    for each in runs:
        each.started.result()
    rounds = [
        [[each.worker.submit(_decode_microseconds, batch).result() for batch in BATCHES] for each in runs]
        for _ in range(_ROUNDS)
    ]
    return [list(map(statistics.median, zip(*times, strict=True))) for times in zip(*rounds, strict=True)]


def run() -> Iterator[tuple[str, dict[str, Any]]]:
    """Stock and the plugin start side by side for all models. The other runs follow, and are not timed in decode."""
    with contextlib.ExitStack() as stack:
        runs: dict[tuple[str, str], _Run] = {}
        records: dict[str, dict[str, Any]] = {name: {} for name in MODELS}

        def start(name: str, implementation: str, **environment: str) -> _Run:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            runs[name, implementation] = new = _Run(name, implementation, folder, **environment)
            stack.enter_context(new.worker)
            return new

        def finish(*ending: _Run) -> None:
            for each in ending:
                (seconds, logits), wanted = each.started.result(), runs[each.name, STOCK].started.result()[1]
                error = ((logits - wanted).norm() / wanted.norm()).item()
                records[each.name][each.implementation] = {"start_s": seconds, "logit_error": error}
                each.worker.shutdown(wait=False)

        timed = [start(name, implementation) for name in MODELS for implementation in (STOCK, PLUGIN)]
        times = _decode_times(timed)
        finish(*timed)
        for each, microseconds in zip(timed, times, strict=True):
            records[each.name][each.implementation]["decode_us"] = microseconds
        yield from records.items()

        recorded = runs[_STARTED, PLUGIN].folder
        no_compiles = {"JIT_KERNEL_CACHE_DIR": str(recorded / "JIT_KERNEL_CACHE_DIR"), "JIT_KERNEL_NO_COMPILE": "1"}
        finish(
            start(_STARTED, FROM_RECORD, JIT_KERNEL_PREWARM=str(recorded / "record")),
            start(_STARTED, PREWARMED, **no_compiles),
            start(_STARTED, STOCK_AGAIN),
        )
        yield from records.items()

        warm = {name: {cache: str(runs[name, STOCK].folder / cache) for cache in _CACHES} for name in MODELS}
        finish(*[start(name, OTHER_NORM, **caches) for name, caches in warm.items()])
        for record in records.values():
            del record[OTHER_NORM]["start_s"]
        yield from records.items()
