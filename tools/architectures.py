"""Counts the decoders of transformers that get a graph: `python -m tools.architectures [MODEL_TYPE...]`.

Each is built tiny, and its steps are compared with the stock ones, on a GPU or else under emulation.
"""

import contextlib
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.loader.jobs import default_jobs
from tests.decode.support import GREEDY, assert_like_stock, prompt, reasons
from tests.patching import tiny

_MOST_WEIGHTS = 60e6


def _outcome(name: str) -> tuple[str, str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    given = prompt(device, length=9)
    try:
        with torch.device("meta"):
            weights = transformers.AutoModelForCausalLM.from_config(tiny._config(name)).num_parameters()
        if weights > _MOST_WEIGHTS:
            return "cannot be built tiny", f"{weights} weights"
        stock = tiny.language_model(name).to(device)
        if (
            not stock.generate(**given, **GREEDY, output_logits=True, return_dict_in_generate=True)
            .logits[-1]
            .isfinite()
            .any()
        ):
            return "cannot be built tiny", "its logits are not finite"
    except Exception as error:
        return "cannot be built tiny", repr(error)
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
