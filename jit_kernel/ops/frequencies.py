"""RoPE frequencies in float64, in radians per position."""

import torch
from torch import Tensor


def frequencies(
    base: float,
    rotary_dim: int,
    factor: float = 1.0,
    low: float = 0.0,
    high: float = 0.0,
    device: torch.device | str = "cpu",
) -> Tensor:
    """`base ** (-2i / rotary_dim)`, with YaRN's ramp from pair `low` to pair `high` if `factor` is not 1."""
    pair = torch.arange(rotary_dim // 2, dtype=torch.float64, device=device)
    plain = float(base) ** (pair * -2 / rotary_dim)
    if factor == 1:
        return plain
    mix = ((pair - low) / ((high + 0.001 if low == high else high) - low)).clamp(0, 1)
    return plain * (1 - mix) + plain / factor * mix
