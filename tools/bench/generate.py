"""`generate()` of whole models: after `jk.patch`, stock, with a static cache and torch.compile, and `generate_batch`.

Each case has a new process with empty caches. They compile side by side, and are then timed one at a time.
"""

import contextlib
import copy
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import jit_kernel as jk
from jit_kernel.testing.timing import copy_rate

from .model_shapes import LANGUAGE_MODELS
from .models import CACHES
from .timing import seconds

PROMPT, NEW_TOKENS = 128, 128
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768}
_SMALL = LANGUAGE_MODELS["Qwen3-0.6B"] | _QWEN | {"num_hidden_layers": 28, "tie_word_embeddings": True}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": _SMALL,
    "Qwen3-8B": LANGUAGE_MODELS["Qwen3-8B"] | _QWEN | {"num_hidden_layers": 36},
    "Qwen3-30B-A3B, 8 layers": dict(
        _QWEN, model_type="qwen3_moe", num_hidden_layers=8, hidden_size=2048, num_attention_heads=32, head_dim=128,
        num_key_value_heads=4, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
    "Llama-3.2-1B": dict(
        LANGUAGE_MODELS["Llama-3.1-8B"], num_hidden_layers=16, hidden_size=2048, intermediate_size=8192,
        vocab_size=128256, tie_word_embeddings=True, max_position_embeddings=131072,
    ),
    "Gemma-3-1B": dict(
        model_type="gemma3_text", num_hidden_layers=26, hidden_size=1152, intermediate_size=6912, vocab_size=262144,
        num_attention_heads=4, num_key_value_heads=1, head_dim=256, sliding_window=512,
    ),
    "Qwen3-0.6B with LoRA": _SMALL,
}  # fmt: skip
_TUNED = list(MODELS)[:3]
CASES = [(name, batch) for name in MODELS for batch in ((1, 16) if name in _TUNED else (1,))]
SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own settings


def new_model(name: str, device: str = "cuda", **changes: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name] | changes), dtype=torch.bfloat16)
    if "LoRA" in name:  # PEFT's defaults: rank 8, on the projections of Q and V, in float32
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    return model.eval()


def twin(model: Any) -> Any:
    """The same weights under other modules, so that no rival disturbs what another has set up."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


class Case:
    def __init__(self, name: str, batch: int, device: str = "cuda", **changes: Any) -> None:
        self.model, self.batch = new_model(name, device, **changes), batch
        self.compiled, self.batched = twin(self.model), twin(self.model)
        self.generate(2)  # which starts cuBLAS and the like for all rivals

    def prompts(self, length: int = PROMPT) -> torch.Tensor:
        return torch.randint(3, 1000, (self.batch, length), device=self.model.device)

    def generate(self, tokens: int, model: Any = None, length: int = PROMPT, **options: Any) -> None:
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
        (model or self.model).generate(input_ids=self.prompts(length), **options)

    def generate_compiled(self, tokens: int) -> None:
        self.generate(tokens, self.compiled, cache_implementation="static")

    def generate_in_batches(self, tokens: int) -> None:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        config = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
        batching = ContinuousBatchingConfig(
            num_blocks=self.batch + 8, max_batch_tokens=PROMPT * self.batch, use_cuda_graph=True
        )
        results = self.batched.generate_batch(
            self.prompts().tolist(),
            config,
            continuous_batching_config=batching,
            progress_bar=False,
            persistent_manager=True,
        )
        if [len(each.generated_tokens) for each in results.values()] != [tokens] * self.batch:
            raise RuntimeError("generate_batch did not finish")

    def weights_ms(self) -> float:
        """The time to read a step's weights at the copy rate. Of experts, as many as random routes reach."""
        config, total = self.model.config, 0.0
        for name, weight in self.model.named_parameters():
            if "experts" in name:
                total += weight.nbytes * (1 - (1 - config.num_experts_per_tok / config.num_experts) ** self.batch)
            elif "embed_tokens" not in name or config.tie_word_embeddings:
                total += weight.nbytes
        return total / copy_rate(torch.cuda.current_device()) * 1e3

    def first_token_ms(self) -> float:
        """Until a streamer has it, in a call that goes on."""
        times: list[float] = []
        streamer = type(
            "Streamer", (), {"put": lambda _, tokens: times.append(time.perf_counter()), "end": lambda _: None}
        )
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.generate(3, streamer=streamer())
        return (times[1] - start) * 1e3


def per_token_ms(generate: Callable[[int], None], tokens: int = NEW_TOKENS, repeats: int = 7) -> float:
    """A call's time beyond that of one which ends with the prefill. They take turns, since a host's speed drifts."""
    extra = [seconds(lambda: generate(tokens)) - seconds(lambda: generate(1)) for _ in range(repeats)]
    return statistics.median(extra) / (tokens - 1) * 1e3


_case: Case  # of this worker


def _start(name: str, batch: int, folder: str) -> None:
    global _case
    os.environ.update({variable: f"{folder}/{variable}" for variable in CACHES}, JIT_KERNEL_READONLY_CACHE_DIRS="")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    _case = Case(name, batch)


def _first_result_s() -> float:
    return seconds(lambda: (jk.patch(_case.model), _case.generate(NEW_TOKENS)))


def _or_none(measure: Callable[[], float]) -> float | None:
    """A rival that fails leaves a gap in the table."""
    try:
        return measure()
    except Exception:
        traceback.print_exc()
        return None


def _warm_up(with_batches: bool) -> list[float | None]:
    """The seconds of the first calls of torch.compile and `generate_batch`."""
    _first_result_s()
    calls = [_case.generate_compiled, *([_case.generate_in_batches] if with_batches else [])]
    times = [_or_none(lambda call=call: seconds(lambda: call(NEW_TOKENS))) for call in calls]
    torch.cuda.empty_cache()
    return [*times, None][:2]


def _measure(has_compiled: bool, has_batches: bool) -> dict[str, Any]:
    case = _case
    with jk.explain() as seen:
        case.generate(NEW_TOKENS, **SAMPLED)
    if seen.graph_steps != NEW_TOKENS - 1:
        raise RuntimeError(f"the steps were no graphs:\n{seen}")
    ms = {
        "patched": per_token_ms(case.generate),
        "patched, sampled": per_token_ms(lambda n: case.generate(n, **SAMPLED)),
    }
    record = {
        "ms": ms,
        "weights_ms": case.weights_ms(),
        "whole_call_ms": seconds(lambda: case.generate(NEW_TOKENS)) * 1e3,
    }
    ms["patched, transformers' loop"] = per_token_ms(lambda n: case.generate(n, max_time=1e6), repeats=1)
    first_token = []
    for graphs in (True, False):
        jk.patch(case.model, graphs=graphs)
        first_token.append(min(case.first_token_ms() for _ in range(5)))
    jk.unpatch(case.model)
    ms["stock"] = per_token_ms(lambda n: case.generate(n, length=PROMPT + 8), 16, 1)  # at lengths that are new
    if has_compiled:
        case.generate_compiled(NEW_TOKENS)
        ms["torch.compile"] = per_token_ms(case.generate_compiled, repeats=1)
    if has_batches and (batched := _or_none(lambda: per_token_ms(case.generate_in_batches, repeats=1))):
        ms["generate_batch"] = batched
    return record | {"first_token_ms": first_token}


def run() -> Iterator[tuple[str, Any]]:
    cases = [case for case in CASES if "LoRA" not in case[0] or importlib.util.find_spec("peft")]
    with contextlib.ExitStack() as stack:
        folder, context = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("forkserver")
        workers = {case: stack.enter_context(ProcessPoolExecutor(1, context)) for case in cases}
        for start in [each.submit(_start, *case, f"{folder}/{id(each)}") for case, each in workers.items()]:
            start.result()
        firsts = {(name, 1): workers[name, 1].submit(_first_result_s).result() for name in _TUNED}
        jobs = {case: each.submit(_warm_up, case[0] in _TUNED) for case, each in workers.items()}
        for case, (compile_s, batches_s) in {case: job.result() for case, job in jobs.items()}.items():
            record = workers[case].submit(_measure, bool(compile_s), bool(batches_s)).result()
            workers[case].submit(os._exit, 0)  # frees the GPU, which the thread of `generate_batch` would hold up
            yield "{}, batch {}".format(*case), record | {"first_result_s": firsts.get(case), "compile_s": compile_s}
