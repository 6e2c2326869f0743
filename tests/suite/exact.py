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


def gain(weight, offset=0):
    return 1 if weight is None else weight.double() + offset


def modulate(y, scale, shift):
    return y + (0 if scale is None else y * scale.double()) + (0 if shift is None else shift.double())


def after_add(oracle, input, residual, gate=None, out=None, residual_out=None, **arguments):
    """A norm's oracle, applied to the gated sum."""
    total = residual.double() + input.double() * gain(gate)
    normed = oracle(total, **arguments)["out"]
    return {"residual" if residual_out is None else "residual_out": total, "input" if out is None else "out": normed}


def quantize(x, scale=None, scale_out=None, group_size=None, **_):
    if scale is not None:
        return {"out": (x / scale.item()).clamp(-448, 448)}
    size = group_size or x.shape[-1]
    scales = stored = (x.abs().unfold(-1, size, size).max(-1).values / 448).clamp(min=1e-12)
    if scale_out.dtype == torch.int32:
        exponents = scales.log2().ceil()
        scales, codes = 2**exponents, torch.zeros((*scale_out.shape[:-1], 4 * scale_out.shape[-1]), dtype=torch.uint8)
        codes[..., : scales.shape[-1]] = (exponents + 127).to(torch.uint8)
        stored = codes.view(torch.int32)
    return {"out": x / scales.repeat_interleave(size, -1), "scale_out": stored}


def stored(cache, heads, slots, scale):
    rows = cache.double().reshape(-1, *heads.shape[-2:]).clone()
    if cache.dtype == torch.float8_e4m3fn:
        heads = (heads / (1 if scale is None else scale.double().reshape(-1, 1))).clamp(-448, 448)
    for slot, token in zip(slots.flatten().tolist(), heads.flatten(0, -3), strict=True):
        if 0 <= slot < len(rows):
            rows[slot] = token
    return rows.reshape(cache.shape)
