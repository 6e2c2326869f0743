"""What the ops' oracles share, in float64 on the CPU. It shares no code with the package."""

import math

import torch


def norm(x, gain, eps):
    return x * gain / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 / x.shape[-1] + eps).sqrt()


def turn(heads, turn, is_neox):
    """Multiply pairs, as complex numbers, by `turn` [..., pairs]."""
    pairs = torch.arange(turn.shape[-1])
    real, imaginary = (pairs, pairs + len(pairs)) if is_neox else (2 * pairs, 2 * pairs + 1)
    product = torch.complex(heads[..., real], heads[..., imaginary]) * turn[..., None, :]
    result = heads.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def heads(x, leading, dim):
    return x.double().reshape(*leading, math.prod(x.shape[len(leading) :]) // dim, dim)


def table(cos_sin_cache):
    return torch.complex(*cos_sin_cache.double().chunk(2, dim=1))
