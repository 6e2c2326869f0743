"""Counts the decoders of transformers that get a graph: `python -m tools.architectures [MODEL_TYPE...]`.

Each is built tiny, and its steps are compared with the stock ones, on a GPU or else under emulation.
"""

import contextlib
import multiprocessing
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
from tests.decode.support import GREEDY, assert_like_stock, prompt, reasons
from tests.patching import tiny

_MOST_WEIGHTS = 60e6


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


def _tiny_model(name: str, device: str, changes: dict[str, Any]) -> Any:
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(tiny._config(name, **changes)).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise OverflowError(f"{weights} weights")
    model = tiny.language_model(name, **changes).to(device)
    output = model.generate(**prompt(device, length=9), **GREEDY, output_logits=True, return_dict_in_generate=True)
    if not output.logits[-1].isfinite().any():
        raise ValueError("its logits are not finite")
    return model


def _outcome(name: str) -> tuple[str, str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    given, errors = prompt(device, length=9), []
    for changes in _TRIES:
        try:
            stock = _tiny_model(name, device, changes)
            break
        except Exception as error:
            errors.append(error)
            if isinstance(error, OverflowError) or len(errors) == len(_TRIES):
                return "cannot be built tiny", repr(errors[0])
    with contextlib.nullcontext() if device == "cuda" else testing.emulate(), jk.explain() as seen:
        try:
            assert_like_stock(*tiny.pair(stock), given, max_new_tokens=3)
        except Exception as error:
            return "DIFFER", f"{seen.graph_steps} graph steps, {error!r}"
    return ("get a graph", "") if seen.graph_steps == 4 else ("stay eager", reasons(seen))


def main() -> int:
    names, totals = sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), Counter()
    with ProcessPoolExecutor(default_jobs(), multiprocessing.get_context("fork")) as pool:
        for name, (outcome, detail) in zip(names, pool.map(_outcome, names), strict=True):
            totals[outcome] += 1
            print(f"{name}: {outcome} {detail[:200]}", flush=True)
    print("; ".join(f"{count} {outcome}" for outcome, count in totals.items()))
    return int("DIFFER" in totals)


if __name__ == "__main__":
    sys.exit(main())
