"""`generate()` of today's model families, at batch 1 and 16: `python -m tools.bench.families [NAME...]`.

Each family has a new process with empty caches. They warm up side by side, and are then timed one at a time.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import jit_kernel as jk

from .generate import per_token_ms, twin
from .models import CACHES
from .timing import seconds

PROMPT, NEW_TOKENS = 32, 65
_AXES = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
_HYBRID = {"linear_num_key_heads": 16, "num_key_value_heads": 2}
_HYBRID |= {"rope_parameters": _AXES | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}}
_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
FAMILIES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": dict(
        _HYBRID, model_type="qwen3_5_text", num_hidden_layers=24, hidden_size=1024, intermediate_size=3584,
        num_attention_heads=8, linear_num_value_heads=16, tie_word_embeddings=True,
    ),
    "Qwen3.6-35B-A3B, 4 layers": dict(
        _HYBRID, model_type="qwen3_5_moe_text", num_hidden_layers=4, hidden_size=2048, num_attention_heads=16,
        linear_num_value_heads=32, num_experts=256, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    ),
    "Qwen3-VL-2B": dict(
        model_type="qwen3_vl", tie_word_embeddings=True,
        vision_config={"depth": 1, "out_hidden_size": 2048, "deepstack_visual_indexes": [0]},
        text_config=dict(
            _QWEN3, num_hidden_layers=28, hidden_size=2048, intermediate_size=6144, num_attention_heads=16,
            rope_parameters=_AXES | {"mrope_section": [24, 20, 20]},
        ),
    ),
    "Gemma 4 E2B": dict(
        model_type="gemma4_text", num_hidden_layers=35, hidden_size=1536, intermediate_size=6144, num_attention_heads=8,
        num_key_value_heads=1, num_kv_shared_layers=20, use_double_wide_mlp=True, final_logit_softcapping=30.0,
        layer_types=[*["sliding_attention"] * 4, "full_attention"] * 7,
    ),
    "gpt-oss-20b, 4 layers": dict(model_type="gpt_oss", num_hidden_layers=4, num_local_experts=32),
    "GLM-4.7-Flash, 4 layers": dict(model_type="glm4_moe_lite", num_hidden_layers=4),
    "Qwen3-4B in NF4, 12 layers": dict(
        _QWEN3, model_type="qwen3", num_hidden_layers=12, hidden_size=2560, intermediate_size=9728,
        num_attention_heads=32, tie_word_embeddings=True,
    ),
}  # fmt: skip


def _quantise(model: Any) -> None:
    import bitsandbytes

    for owner in list(model.model.layers.modules()):
        for name, old in [each for each in owner.named_children() if type(each[1]) is torch.nn.Linear]:
            new = bitsandbytes.nn.Linear4bit(
                *old.weight.shape[::-1], False, torch.bfloat16, False, "nf4", device="meta"
            )
            new.weight = bitsandbytes.nn.Params4bit(old.weight.data, compress_statistics=False, quant_type="nf4").cuda()
            setattr(owner, name, new)


def new_model(name: str, **changes: Any) -> Any:
    import transformers

    sizes = FAMILIES[name] | changes
    auto = transformers.AutoModelForImageTextToText if "text_config" in sizes else transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        model = auto.from_config(transformers.AutoConfig.for_model(**sizes), dtype=torch.bfloat16).eval()
    if "NF4" in name:
        _quantise(model)
    return model


_model: Any  # of this worker
_stock: Any  # its twin, which is never patched


def generate(tokens: int, batch: int = 1, length: int = PROMPT, model: Any = None) -> None:
    ids = torch.randint(5, 490, (batch, length), device=_model.device)
    (model or _model).generate(ids, max_new_tokens=tokens, do_sample=False, eos_token_id=None, pad_token_id=0)


def _first_token_ms(length: int) -> list[float]:
    """Ours and stock's. They take turns, since a host's speed drifts."""
    rounds = [[seconds(lambda m=each: generate(1, 1, length, m)) for each in (_model, _stock)] for _ in range(7)]
    return [statistics.median(times) * 1e3 for times in zip(*rounds, strict=True)]


def start(name: str, folder: str) -> None:
    global _model, _stock
    os.environ.update({variable: f"{folder}/{variable}" for variable in CACHES}, JIT_KERNEL_READONLY_CACHE_DIRS="")
    _model = new_model(name)
    _stock = twin(_model)
    generate(2), generate(1, length=512)  # which start cuBLAS and the like


def _before_patch() -> dict[str, Any]:
    return {"stock_ms": per_token_ms(generate, 5, 1)}


def first_result_s() -> float:
    return seconds(lambda: (jk.patch(_model), generate(NEW_TOKENS)))


def _warm_up() -> None:
    with jk.explain() as seen:
        generate(3, 16), generate(1, length=512)
    if not seen.graph_steps:
        raise RuntimeError(f"the steps were no graphs:\n{seen}")


def _patched() -> dict[str, Any]:
    ms = {batch: per_token_ms(lambda n, batch=batch: generate(n, batch), NEW_TOKENS, 5) for batch in (1, 16)}
    ours, stock = zip(*map(_first_token_ms, (32, 512)), strict=True)
    return {"ms": ms[1], "ms_at_16": ms[16], "first_token_ms": ours, "stock_first_token_ms": stock}


def run(names: Sequence[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """Only the first family's first result has the machine to itself."""
    names = [each for each in FAMILIES if not names or any(part in each for part in names)]
    names = [each for each in names if "NF4" not in each or importlib.util.find_spec("bitsandbytes")]
    with contextlib.ExitStack() as stack:
        folder, context = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("forkserver")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in names]
        for job in [
            each.submit(start, name, f"{folder}/{id(each)}") for name, each in zip(names, workers, strict=True)
        ]:
            job.result()
        records = [each.submit(_before_patch).result() for each in workers]
        records[0]["first_result_s"] = workers[0].submit(first_result_s).result()
        for job in [each.submit(task) for each in workers for task in (first_result_s, _warm_up)]:
            job.result()
        for name, worker, record in zip(names, workers, records, strict=True):
            yield name, record | worker.submit(_patched).result()


if __name__ == "__main__":
    for result in run(sys.argv[1:]):
        print(*result, flush=True)
