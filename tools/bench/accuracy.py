"""The fused op's error against float64, by position."""

import torch

from . import peers
from .cases import BASE, CASES, EPS
from .speed import seeded

_CASE = CASES["fused_qk_norm_rope 32/8x128"]
_TOKENS = 512


@torch.inference_mode()
def run(implementations: list[str]) -> dict[str, dict[str, float]]:
    errors: dict[str, dict[str, float]] = {}
    for last in (2**10, 2**14, 2**17, 2**20, 2**24, 2**31 - 1):
        arguments = seeded(_CASE, _TOKENS)
        arguments["position_ids"] += last - _TOKENS + 1
        q = arguments["qkv"][:, :4096].double().view(_TOKENS, 32, 128)
        first, second = (q * (q.square().mean(-1, keepdim=True) + EPS).rsqrt() * arguments["q_weight"]).chunk(2, -1)
        rates = BASE ** -(torch.arange(64, dtype=torch.float64, device="cuda") / 64)
        turned = torch.complex(first, second) * torch.exp(1j * (arguments["position_ids"][:, None, None] * rates))
        exact = torch.cat([turned.real, turned.imag], dim=-1).flatten(1)
        results = {"rounding": exact.bfloat16()}
        for name in (name for name in implementations if name in (peers.OURS, "SGLang")):
            qkv = arguments["qkv"].clone()
            peers.bind(name, _CASE, arguments | {"qkv": qkv})()
            results[name] = qkv[:, :4096]
        errors[str(last)] = {name: ((got - exact).norm() / exact.norm()).item() for name, got in results.items()}
    return errors
