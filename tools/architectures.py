"""Compares the decoders of transformers with stock, and counts those that get a graph.

`python -m tools.architectures [MODEL_TYPE...]` builds each one tiny, on a GPU or else under emulation. With `--vary N`,
each is built N times, with seeded sizes, options and prompts.
"""

import argparse
import contextlib
import copy
import multiprocessing
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.loader.jobs import default_jobs
from tests.decode.support import GREEDY, forced, prompt, reasons
from tests.patching import tiny

_MOST_WEIGHTS, _MOST_ERROR, _STEPS = 60e6, 0.02, 3

# Sizes to try in turn, where the usual tiny ones do not fit an architecture.
_ATTENTION_LAYERS = {"attn_layer_indices": [1], "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_n_heads": 4}
_TRIES = [
    {},
    {"head_dim": 64},
    tiny.LATENT,
    _ATTENTION_LAYERS,
    {"num_hidden_layers": 4, "num_key_value_heads": 2},
    {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 2},
    {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    {"n_shared_experts": 1},
]
# Each row has settings that change together.
_CHOICES: dict[str, list[Any]] = {
    "num_attention_heads num_key_value_heads": [(2, 2), (4, 1), (4, 2), (8, 2)],
    "num_experts num_local_experts n_routed_experts": [(3, 3, 3), (8, 8, 8)],
    "num_experts_per_tok": [1, 2, 3],
    "n_shared_experts": [1, 2],
    "intermediate_size": [40, 100, 264],
    "moe_intermediate_size": [8, 20, 72],
    "sliding_window": [2, 5, 11],
    "hidden_act": ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2", "silu"],
    "rms_norm_eps": [0.3],
    "q_lora_rank": [None, 24],
    "linear_conv_kernel_dim": [2, 3],
    "linear_num_value_heads": [2, 6],
    "attn_implementation": ["eager"],
}
_FIXED_FLAGS = ("use_cache", "return_dict", "is_encoder_decoder", "add_cross_attention", "output_")


def _variation(name: str, draw: random.Random) -> dict[str, Any]:
    defaults = transformers.CONFIG_MAPPING[name]().to_dict() | {"attn_implementation": None}
    flags = (key for key, value in defaults.items() if type(value) is bool and not key.startswith(_FIXED_FLAGS))
    changes = {key: not defaults[key] for key in flags if draw.random() < 0.3}
    for keys, choices in _CHOICES.items():
        if draw.random() < 0.4:
            values = draw.choice(choices)
            chosen = zip(keys.split(), values if isinstance(values, tuple) else [values], strict=True)
            changes |= {key: value for key, value in chosen if key in defaults}
    return changes


def _tiny_model(name: str, given: dict[str, torch.Tensor], changes: dict[str, Any]) -> Any:
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(tiny._config(name, **changes)).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise OverflowError(f"{weights} weights")
    model = tiny.language_model(name, **changes).to(given["input_ids"].device)
    output = model.generate(**given, **GREEDY, output_logits=True, return_dict_in_generate=True)
    if not output.logits[-1].isfinite().any():
        raise ValueError("its logits are not finite")
    return model


def _compare(stock: Any, given: dict[str, torch.Tensor]) -> None:
    """Where stock itself strays from float32, as when rounding flips a router, a row is not judged from there on."""
    patched, options = tiny.pair(stock)[1], GREEDY | {"max_new_tokens": _STEPS}
    got = patched.generate(**given, **options, output_logits=True, return_dict_in_generate=True)
    theirs, exact = (forced(each, got.sequences, given).logits for each in (stock, copy.deepcopy(stock).float()))
    for row in range(len(got.sequences)):
        for step in range(_STEPS):
            if not tiny.error(theirs[step][row], exact[step][row]) < _MOST_ERROR / 4:
                break
            if not (error := tiny.error(got.logits[step][row], exact[step][row])) < _MOST_ERROR:
                raise AssertionError(f"the logits of step {step} and row {row} are off by {error:.3f}")
    if not torch.equal(patched.generate(**given, **options), got.sequences):
        raise AssertionError("our loop chooses other tokens")


def _outcome(case: tuple[str, int]) -> tuple[str, str]:
    (name, seed), device = case, "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    draw, errors = random.Random(f"{name} {seed}"), []
    given = prompt(device, draw.choice([1, 2, 3]), draw.choice([4, 9, 14])) if seed else prompt(device, length=9)
    for changes in _TRIES:
        try:
            changes = (_variation(name, draw) if seed else {}) | changes
            stock = _tiny_model(name, given, changes)
            break
        except Exception as error:
            errors.append(error)
            if isinstance(error, OverflowError) or len(errors) == len(_TRIES):
                return "cannot be built tiny", repr(errors[0])[:200]
    with contextlib.nullcontext() if device == "cuda" else testing.emulate(), jk.explain() as seen:
        try:
            _compare(stock, given)
        except Exception as error:
            return "DIFFER", f"after {seen.graph_steps} graph steps, with {changes}: {error!r}"
    return ("get a graph", "") if seen.graph_steps == 2 * (_STEPS - 1) else ("stay eager", reasons(seen))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--vary", type=int, default=0, metavar="N")
    args, totals = parser.parse_args(), Counter()
    cases = [(name, seed) for seed in range(1, args.vary + 1) or [0] for name in args.names]
    with ProcessPoolExecutor(default_jobs(), multiprocessing.get_context("fork")) as pool:
        for (name, seed), (outcome, detail) in zip(cases, pool.map(_outcome, cases), strict=True):
            totals[outcome] += 1
            print(f"{name}{f', seed {seed}' * bool(seed)}: {outcome} {detail}", flush=True)
    print("; ".join(f"{count} {outcome}" for outcome, count in totals.items()))
    return int("DIFFER" in totals)


if __name__ == "__main__":
    sys.exit(main())
