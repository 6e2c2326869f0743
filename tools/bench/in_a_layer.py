"""What an op adds to a decode step, where it follows a matrix product and each layer has weights of its own.

Replayed back to back, a kernel finds its weights in L2 and overlaps with itself. Here it does neither.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import peers, speed, timing
from .cases import CASES, Arguments, randn

TOKENS = (1, 64)
_LAYERS, _ROUNDS, _REPLAYS = 32, 21, 4
_MATRIX_VALUES = 16 << 20  # two such matrices fill the L2 cache

LAYER_CASES = [
    "fused_qk_norm_rope 32/8x128",
    "qk_norm_rope 32/8x128 + KV store",
    "mla_norm_rope_store 16 heads",
    "rotary_embedding 32/8x128",
    "rmsnorm 4096",
    *(f"fused_add_rmsnorm {width}" for width in (1024, 4096, 7168)),
    "fused_add_rmsnorm_quant 7168 in groups of 128",
    "gated_rmsnorm 32x128",
    "silu_and_mul 14336",
    "silu_and_mul_quant 14336 in groups of 128",
    "quantize_fp8 7168 in groups of 128",
]


def projection(arguments: Arguments, tokens: int) -> Tensor:
    """All of the buffer that the op's first input is a part of, as a matrix product would write it."""
    first = next(value for value in arguments.values() if isinstance(value, Tensor) and value.is_floating_point())
    return first.new_empty(0).set_(first.untyped_storage()).view(tokens, -1)


def _graph(calls: list[Callable[[], Any]]) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    return graph


def _microseconds(graph: torch.cuda.CUDAGraph) -> float:
    return timing.replay_microseconds(graph, _REPLAYS) / _LAYERS


def _measure(name: str, tokens: int, implementations: list[str]) -> dict[str, float]:
    case = CASES[name]
    wanted = speed.expected(case, tokens)
    rivals = [each for each in implementations if speed.objection(each, case, tokens, wanted) is None]
    layers = [case.make(tokens) for _ in range(_LAYERS)]
    width = projection(layers[0], tokens).shape[1]
    x = randn(tokens, inner := _MATRIX_VALUES // width // 256 * 256)
    products = [
        functools.partial(torch.mm, x, (randn(width, inner) * inner**-0.5).T, out=projection(layer, tokens))
        for layer in layers
    ]
    alone, steps = _graph(products), list(zip(products, layers, strict=True))
    graphs = {
        each: _graph([call for product, layer in steps for call in (product, peers.bind(each, case, layer))])
        for each in rivals
    }
    rounds = [
        {each: _microseconds(graph) - _microseconds(alone) for each, graph in graphs.items()} for _ in range(_ROUNDS)
    ]
    return {each: statistics.median(times[each] for times in rounds) for each in rivals}


def run(names: list[str], implementations: list[str]) -> Iterator[tuple[str, dict[str, dict[str, float]]]]:
    rivals = [each for each in implementations if not each.startswith("torch")]
    for name in filter(names.__contains__, LAYER_CASES):
        with torch.inference_mode():
            record = {str(tokens): _measure(name, tokens, rivals) for tokens in TOKENS}
        yield name, record
