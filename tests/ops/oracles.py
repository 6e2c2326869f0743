"""What each op should give, in float64 on the CPU. Shares no code with the package.

Each takes the op's arguments and returns the new value of every argument that is written.
"""

import math

import torch


def _norm(x, gain, eps):
    return x * gain / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 / x.shape[-1] + eps).sqrt()


def _turn(heads, turn, is_neox):
    """Multiply pairs, as complex numbers, by `turn` [..., pairs]."""
    pairs = torch.arange(turn.shape[-1])
    real, imaginary = (pairs, pairs + len(pairs)) if is_neox else (2 * pairs, 2 * pairs + 1)
    product = torch.complex(heads[..., real], heads[..., imaginary]) * turn[..., None, :]
    result = heads.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def _heads(x, leading, dim):
    return x.double().reshape(*leading, math.prod(x.shape[len(leading) :]) // dim, dim)


def _table(cos_sin_cache):
    return torch.complex(*cos_sin_cache.double().chunk(2, dim=1))


def fused_qk_norm_rope(
    qkv, num_heads_q, num_heads_k, head_dim, eps, q_weight, k_weight, base, is_neox, position_ids, factor, low, high,
    attention_factor, rotary_dim, **_,
):  # fmt: skip
    size, rates = rotary_dim or head_dim, []
    for i in range(size // 2):
        mix = min(max((i - low) / (high - low or 0.001), 0), 1) if factor != 1 else 0
        rates.append(base ** (-2 * i / size) * (1 - mix + mix / factor))
    angle = position_ids.double()[:, None] * torch.tensor(rates, dtype=torch.float64)
    turn = attention_factor * torch.complex(angle.cos(), angle.sin())
    heads = _heads(qkv, qkv.shape[:1], head_dim)
    for part, weight in ((slice(num_heads_q), q_weight), (slice(num_heads_q, num_heads_q + num_heads_k), k_weight)):
        heads[:, part] = _turn(_norm(heads[:, part], weight.double(), eps), turn, is_neox)
    return {"qkv": heads.flatten(1)}


def _stored(cache, heads, slots, scale):
    rows = cache.double().reshape(-1, *heads.shape[-2:]).clone()
    if cache.dtype == torch.float8_e4m3fn:
        heads = (heads / (1 if scale is None else scale.double().reshape(-1, 1))).clamp(-448, 448)
    for slot, token in zip(slots.flatten().tolist(), heads.flatten(0, -3), strict=True):
        if 0 <= slot < len(rows):
            rows[slot] = token
    return rows.reshape(cache.shape)


def qk_norm_rope(
    q, k, positions, cos_sin_cache, head_dim=None, is_neox=True, norm=True, eps=1e-6, q_weight=None, k_weight=None,
    weight_offset=0, axis_map=None, v=None, k_cache=None, v_cache=None, slots=None, k_scale=None, v_scale=None, **_,
):  # fmt: skip
    table, dim = _table(cos_sin_cache), head_dim or q.shape[-1]
    if axis_map is None:
        turn = table[positions.long()]
    else:
        turn = torch.stack([table[positions[axis].long(), pair] for pair, axis in enumerate(axis_map.tolist())], -1)
    result = {}
    for name, part, weight in (("q", q, q_weight), ("k", k, k_weight)):
        heads = _heads(part, turn.shape[:-1], dim)
        if norm:
            heads = _norm(heads, 1 if weight is None else weight.double() + weight_offset, eps)
        heads = _turn(heads, turn, is_neox)
        result[name] = heads.reshape(part.shape)
    if v is not None:
        result["k_cache"] = _stored(k_cache, heads, slots, k_scale)
        result["v_cache"] = _stored(v_cache, _heads(v, turn.shape[:-1], dim), slots, v_scale)
    return result


def rmsnorm(input, weight, eps, offset=0, **_):
    return {"out": _norm(input.double(), weight.double() + offset, eps)}


def gemma_rmsnorm(**arguments):
    return rmsnorm(offset=1, **arguments)


def fused_add_rmsnorm(input, residual, weight, eps, offset=0, **_):
    total = input.double() + residual.double()
    return {"residual": total, "input": _norm(total, weight.double() + offset, eps)}


def gemma_fused_add_rmsnorm(**arguments):
    return fused_add_rmsnorm(offset=1, **arguments)


def rmsnorm_quant(input, weight, scale, eps, **_):
    y = _norm(input.double(), weight.double(), eps)
    if scale is not None:
        return {"out": (y / scale.item()).clamp(-448, 448)}
    scales = y.abs().max(dim=-1, keepdim=True).values / 448
    return {"out": y / scales, "scale_out": scales}


def fused_add_rmsnorm_quant(input, residual, **arguments):
    total = input.double() + residual.double()
    return {"residual": total, **rmsnorm_quant(total, **arguments)}


def _gated(input, activation):
    gate, up = input.double().chunk(2, dim=-1)
    return {"out": activation(gate) * up}


def silu_and_mul(input, **_):
    return _gated(input, lambda x: x / (1 + (-x).exp()))


def gelu_and_mul(input, **_):
    return _gated(input, lambda x: x * torch.special.ndtr(x))


def gelu_tanh_and_mul(input, **_):
    return _gated(input, lambda x: torch.nn.functional.gelu(x, approximate="tanh"))


def gelu_quick(input, **_):
    return {"out": input.double() / (1 + (-1.702 * input.double()).exp())}


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, **_):
    turn = _table(cos_sin_cache)[positions.long()]
    return {
        name: _turn(_heads(part, positions.shape, head_size), turn, is_neox).reshape(part.shape)
        for name, part in (("query", query), ("key", key))
        if part is not None
    }


def apply_rotary_embedding(x, cos, sin, **_):
    turn = torch.complex(cos.double(), sin.double())
    return {"out": _turn(x.double(), turn[:, ::2] if turn.shape[1] == x.shape[-1] else turn, is_neox=False)}


def apply_rotary_emb(x, cos, sin, **_):
    tokens, dim = x.shape[1], x.shape[3]
    cos, sin = (table.double().reshape(-1, 1, dim)[:tokens] for table in (cos, sin))
    sign = torch.where(torch.arange(dim) < dim // 2, -1, 1)
    return {"out": x.double() * cos + x.double().roll(dim // 2, dims=-1) * sign * sin}


def _joined(left, right):
    return torch.cat([left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8)], -1).view(left.dtype)


def concat_mla_k(k_nope, k_rope, **_):
    return {"k": _joined(k_nope, k_rope.expand(-1, k_nope.shape[1], -1))}


def concat_mla_absorb_q(a, b, **_):
    return {"out": _joined(a, b)}


def copy_to_gpu_no_ce(input, **_):
    return {"output": input.clone()}
