"""All that `patch` knows of diffusers: the lines that it fuses in Flux, Qwen-Image and Wan, and their RoPEs.

Attention itself is not touched, so each of the library's back ends stays in use.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.expect import FLOATS
from ..ops.model_rope import rotate
from . import fused, recognize
from .rules import Rule
from .subclass import stock_class
from .trial import agree, random

VERSIONS = ((0, 36), (1, 0))  # from, and up to

_FLUX = [
    Rule(
        "QK norm + RoPE",
        """
        Q = NORM1(Q)
        K = NORM2(K)
        if HASTEXT:
            Q2 = Q2.unflatten(-1, HEADS)
            K2 = K2.unflatten(-1, HEADS)
            V2 = V2.unflatten(-1, HEADS)
            Q2 = NORM3(Q2)
            K2 = NORM4(K2)
            Q = torch.cat([Q2, Q], dim=1)
            K = torch.cat([K2, K], dim=1)
            V = torch.cat([V2, V], dim=1)
        if R is not None:
            Q = F(Q, R, sequence_dim=1)
            K = F(K, R, sequence_dim=1)
        """,
        """
        if HASTEXT:
            Q, K = ours.flux_rope(
                F, R, (NORM3, NORM4, Q2.unflatten(-1, HEADS), K2.unflatten(-1, HEADS)), (NORM1, NORM2, Q, K)
            )
            V = torch.cat([V2.unflatten(-1, HEADS), V], dim=1)
        else:
            Q, K = ours.flux_rope(F, R, (NORM1, NORM2, Q, K))
        """,
    ),
    Rule(
        "gated add + norm + modulation",
        """
        A = GATE * A
        H = H + A
        N = NORM(H)
        N = N * (1 + SCALE) + SHIFT
        """,
        "N, H = fused.add_norm(NORM, H, A, GATE, SCALE, SHIFT)",
    ),
    Rule(
        "activation + concat",
        """
        M = ACT(INPUT)
        O = O or {}
        A = self.attn(hidden_states=N, image_rotary_emb=R, **O)
        H = torch.cat([A, M], dim=2)
        """,
        """
        H = INPUT
        O = O or {}
        A = self.attn(hidden_states=N, image_rotary_emb=R, **O)
        H = fused.joined(A, ACT, H)
        """,
    ),
    Rule("norm + modulation", "NORM(X) * (1 + SCALE) + SHIFT", "fused.modulated(NORM, X, SCALE, SHIFT)"),
    Rule(
        "norm + modulation",
        "NORM(X) * (1 + SCALE)[:, None, :] + SHIFT[:, None, :]",
        "fused.modulated(NORM, X, SCALE[:, None, :], SHIFT[:, None, :])",
    ),
    Rule("gated add", "A = GATE * A\nH = H + A", "H = fused.gated_add(H, GATE, A)"),
    Rule("gated add", "H = GATE * ADDEND\nH = R + H", "H = fused.gated_add(R, GATE, ADDEND)"),
]

_QWEN_ROPE = """
    if NORM1 is not None:
        Q = NORM1(Q)
    if NORM2 is not None:
        K = NORM2(K)
    if NORM3 is not None:
        Q2 = NORM3(Q2)
    if NORM4 is not None:
        K2 = NORM4(K2)
    if R is not None:
        T, T2 = R
        {choice}
        Q = F(Q, T, {options})
        K = F(K, T, {options})
        Q2 = F(Q2, T2, {options})
        K2 = F(K2, T2, {options})
    Q3 = torch.cat([Q2, Q], dim=1)
    K3 = torch.cat([K2, K], dim=1)
"""
_QWEN_FUSED = "Q3, K3 = ours.qwen_rope({function}, R, (NORM3, NORM4, Q2, K2), (NORM1, NORM2, Q, K), {options})"
_BY_DEVICE = "ROPE_PER_DEVICE.get(Q.device.type, DEFAULT)"  # as in diffusers 0.41

_QWEN_IMAGE = [
    Rule(
        "QK norm + RoPE",
        _QWEN_ROPE.format(choice="", options="use_real=False"),
        _QWEN_FUSED.format(function="F", options="use_real=False"),
    ),
    Rule(
        "QK norm + RoPE",
        _QWEN_ROPE.format(choice=f"F = {_BY_DEVICE}", options=""),
        _QWEN_FUSED.format(function=_BY_DEVICE, options=""),
    ),
    Rule(
        "gated add + norm + modulation",
        """
        H = H + G * A
        H2 = H2 + G2 * A2
        N = NORM1(H)
        M, G3 = self._modulate(N, P, I)
        O = MLP(M)
        H = H + G3 * O
        N2 = NORM2(H2)
        M2, G4 = self._modulate(N2, P2)
        """,
        """
        M, G3, H = ours.qwen_modulate(self, NORM1, P, I, H, G, A)
        O = MLP(M)
        H = fused.gated_add(H, G3, O)
        M2, G4, H2 = ours.qwen_modulate(self, NORM2, P2, None, H2, G2, A2)
        """,
    ),
    Rule(
        "norm + modulation",
        "N = NORM(H)\nM, G = self._modulate(N, P, I)",
        "M, G = ours.qwen_modulate(self, NORM, P, I, H)[:2]",
    ),
    Rule(
        "norm + modulation",
        "N = NORM(H)\nM, G = self._modulate(N, P)",
        "M, G = ours.qwen_modulate(self, NORM, P, None, H)[:2]",
    ),
]

_WAN = [
    Rule(
        "QK norm + RoPE",
        """
        Q = NORM1(Q)
        K = NORM2(K)
        Q = Q.unflatten(2, HEADS)
        K = K.unflatten(2, HEADS)
        V = V.unflatten(2, HEADS)
        if R is not None:
            DEF
            Q = F(Q, *R)
            K = F(K, *R)
        """,
        """
        V = V.unflatten(2, HEADS)
        if R is None:
            Q, K = NORM1(Q).unflatten(2, HEADS), NORM2(K).unflatten(2, HEADS)
        else:
            DEF
            Q, K = ours.wan_rope(F, R, HEADS, NORM1, NORM2, Q, K)
        """,
    ),
    Rule(
        "gated add + norm",
        "H = (H.float() + A * G).type_as(H)\nN = NORM(H.float()).type_as(H)",
        "N, H = fused.add_norm(NORM, H, A, G, in_float32=True)",
    ),
    Rule(
        "add + norm + modulation",
        "H = H + A\nN = (NORM(H.float()) * (1 + S) + T).type_as(H)",
        "N, H = fused.add_norm(NORM, H, A, None, S, T, in_float32=True)",
    ),
    Rule(
        "norm + modulation",
        "(NORM(H.float()) * (1 + S) + T).type_as(H)",
        "fused.modulated(NORM, H, S, T, in_float32=True)",
    ),
    Rule("gated add", "(H.float() + A.float() * G).type_as(H)", "fused.gated_add(H, G, A, in_float32=True)"),
]

RULES = [*_FLUX, *_QWEN_IMAGE, *_WAN, Rule("gated add", "H = H + GATE * A", "H = fused.gated_add(H, GATE, A)")]

Stream = tuple[Any, Any, Any, Any]  # the norms of Q and of K, then Q and K as [batch, tokens, heads, head_dim]


Angles = tuple[Tensor, Tensor]  # cosines and sines, [tokens, columns]


def _turns_pairs(turn: Callable[[Tensor, Tensor, Tensor], Tensor], *, by_value: bool = False) -> bool:
    """Whether `turn(x, cos, sin)` rotates neighbouring values, and keeps the dtype."""
    cos, sin = random(2, 5, 64 if by_value else 32, seed=1)
    for x in (random(2, 5, 3, 64).to(dtype) for dtype in FLOATS):
        wanted = rotate(x, cos[None], sin[None], False, by_value).to(x.dtype)
        if not (agree(turn(given := x.clone(), cos, sin), wanted) and torch.equal(given, x)):
            return False
    return True


def _try_joint(
    streams: tuple[Stream, ...], angles: list[Angles], *, by_value: bool = False, across_heads: bool = False
) -> tuple[Tensor, Tensor] | None:
    """The streams' Q and K, each straight into its part of the joint sequence."""
    for (*_, q, k), (cos, _) in zip(streams, angles, strict=True):
        if not fused.takes_heads(q, k) or cos.shape != (q.shape[1], q.shape[3] if by_value else q.shape[3] // 2):
            return None
    lengths = [q.shape[1] for *_, q, _ in streams]
    joint = [x.new_empty((len(x), sum(lengths), *x.shape[2:])) for x in streams[0][2:]]
    for stream, (cos, sin), *outputs in zip(streams, angles, *(x.split(lengths, 1) for x in joint), strict=True):
        (q, k), (q_out, k_out) = stream[2:], outputs
        if not fused.try_rope(stream[:2], q, k, cos[None], sin[None], q_out, k_out, False, by_value, across_heads):
            return None
    return joint[0], joint[1]


def _normed(stream: Stream) -> list[Any]:
    return [x if norm is None else norm(x) for norm, x in zip(stream[:2], stream[2:], strict=True)]


def _is_flux_rope(function: Callable[..., Tensor]) -> bool:
    return _turns_pairs(lambda x, *angles: function(x, angles, sequence_dim=1), by_value=True)


def flux_rope(function: Callable[..., Tensor], angles: Any, *streams: Stream) -> Any:
    lengths = [q.shape[1] for *_, q, _ in streams]
    fits = isinstance(angles, (tuple, list)) and len(angles) == 2
    fits = fits and all(type(each) is Tensor and each.shape[:-1] == (sum(lengths),) for each in angles)
    if fits and recognize.of_function(_is_flux_rope, function):
        parts = list(zip(angles[0].split(lengths), angles[1].split(lengths), strict=True))
        if found := _try_joint(streams, parts, by_value=True):
            return found
    joint = [torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in zip(*map(_normed, streams), strict=True)]
    return joint if angles is None else [function(x, angles, sequence_dim=1) for x in joint]


def _is_qwen_rope(function: Callable[..., Tensor], *options: tuple[str, bool]) -> bool:
    return _turns_pairs(lambda x, cos, sin: function(x, torch.complex(cos, sin), **dict(options)))


def qwen_rope(function: Callable[..., Tensor], angles: Any, text: Stream, image: Stream, **options: bool) -> Any:
    turns: Any = (None, None) if angles is None else angles[::-1]
    is_complex = all(type(each) is Tensor and each.dtype == torch.complex64 for each in turns)
    if is_complex and recognize.of_function(_is_qwen_rope, function, *options.items()):
        tables: Any = [torch.stack([each.real, each.imag]).unbind() for each in turns]
        if found := _try_joint((text, image), tables):
            return found
    parts = [
        [x if angles is None else function(x, turn, **options) for x in _normed(stream)]
        for stream, turn in zip((text, image), turns, strict=True)
    ]
    return [torch.cat(each, 1) for each in zip(*parts, strict=True)]


def _is_modulation(method: Callable[..., Any]) -> bool:
    for x, parameters in ((random(2, 5, 64).to(dtype), random(2, 192, seed=1).to(dtype)) for dtype in FLOATS):
        shift, scale, gate = parameters[:, None].chunk(3, -1)
        if not agree(method(None, x.clone(), parameters.clone(), None), (x * (1 + scale) + shift, gate)):
            return False
    return True


def qwen_modulate(
    block: Any, norm: Any, parameters: Any, index: Any, hidden: Any, gate: Any = None, addend: Any = None
) -> tuple[Any, Any, Any]:
    """The modulated norm of `hidden + gate * addend`, the next gate, and that sum."""
    method = stock_class(block)._modulate
    is_usual = index is None and "_modulate" not in vars(block) and parameters.dim() == 2
    if is_usual and recognize.of_function(_is_modulation, method):
        shift, scale, next_gate = parameters[:, None].chunk(3, -1)
        if addend is None:
            return fused.modulated(norm, hidden, scale, shift), next_gate, hidden
        normed, total = fused.add_norm(norm, hidden, addend, gate, scale, shift)
        return normed, next_gate, total
    normed, total = (norm(hidden), hidden) if addend is None else fused.add_norm(norm, hidden, addend, gate)
    return *block._modulate(normed, parameters, *[index] * (index is not None)), total


def _is_wan_rope(function: Callable[..., Tensor]) -> bool:
    def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """With other numbers in the columns that it should not read."""
        wide_cos, wide_sin = torch.stack([cos, cos + 1], -1), torch.stack([sin + 1, sin], -1)
        return function(x, wide_cos.view(1, 5, 1, 64), wide_sin.view(1, 5, 1, 64))

    return _turns_pairs(turn)


def wan_rope(function: Any, angles: Any, heads: tuple[int, int], q_norm: Any, k_norm: Any, q: Any, k: Any) -> Any:
    fits = all(
        type(each) is Tensor and each.dtype != torch.float64 and each.shape[:3] == (1, q.shape[1], 1) for each in angles
    )
    if fits and recognize.of_local_function(_is_wan_rope, function):
        table: Any = torch.stack([angles[0][0, :, 0, ::2], angles[1][0, :, 0, 1::2]]).unbind()
        stream = (q_norm, k_norm, q.unflatten(2, heads), k.unflatten(2, heads))
        if found := _try_joint((stream,), [table], across_heads=True):
            return found
    return [function(x.unflatten(2, heads), *angles) for x in (q_norm(q), k_norm(k))]
