"""The fused op's error against float64, by position."""

import torch

from jit_kernel.cli.demo import exact_heads

from . import peers
from .cases import CASES
from .speed import seeded

_CASE = CASES["fused_qk_norm_rope 32/8x128"]  # the demo's shape and scalars
_TOKENS = 512


@torch.inference_mode()
def run(implementations: list[str]) -> dict[str, dict[str, float]]:
    errors: dict[str, dict[str, float]] = {}
    for last in (2**10, 2**14, 2**17, 2**20, 2**24, 2**31 - 1):
        arguments = seeded(_CASE, _TOKENS)
        arguments["position_ids"] += last - _TOKENS + 1
        exact = exact_heads(*(arguments[name] for name in ("qkv", "q_weight", "k_weight", "position_ids")))
        results = {"rounding": exact.bfloat16()}
        for name in (name for name in implementations if name in (peers.OURS, "SGLang")):
            qkv = arguments["qkv"].clone()
            peers.bind(name, _CASE, arguments | {"qkv": qkv})()
            results[name] = qkv[:, : exact.shape[1]]
        errors[str(last)] = {name: ((got - exact).norm() / exact.norm()).item() for name, got in results.items()}
    return errors
