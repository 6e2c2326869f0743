"""The RoPEs of diffusers' models, and the helper methods of their blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.machinery.expect import FLOATS
from ...ops.machinery.op import OPS
from ...ops.model_rope import rotate
from .. import explain
from ..recognition import recognize
from ..recognition.trial import agree, random
from ..steps import gates, norms
from ..steps.launch import Unfused, require_dtype
from ..steps.rope import Rope, norm_arguments, require_heads, turn
from ..subclass import stock_class

Function = Callable[..., Tensor]
Stream = tuple[Any, Any, Any, Any]  # the norms of Q and of K, then Q and K as [batch, tokens, heads, head_dim]
Angles = tuple[Tensor, Tensor]  # cosines and sines, [batch or 1, tokens, columns]

_BY_VALUE, _BY_PAIR = Rope(False, True, 0), Rope(False, False, 0)


def _turns_pairs(function: Function, *, by_value: bool = False, batch: int = 1) -> bool:
    """Whether `function(x, cos, sin)` rotates neighbouring values, and keeps the dtype."""
    cos, sin = random(2, batch, 5, 64 if by_value else 32, seed=1)
    for x in (random(2, 5, 3, 64).to(dtype) for dtype in FLOATS):
        wanted = rotate(x, cos, sin, False, by_value).to(x.dtype)
        if not (agree(function(given := x.clone(), cos, sin), wanted) and torch.equal(given, x)):
            return False
    return True


def is_flux_rope(function: Function) -> bool:
    return _turns_pairs(lambda x, cos, sin: function(x, (cos[0], sin[0]), sequence_dim=1), by_value=True)


def is_qwen_rope(function: Function, *options: tuple[str, bool]) -> bool:
    return _turns_pairs(lambda x, cos, sin: function(x, torch.complex(cos, sin)[0], **dict(options)))


def is_z_image_rope(function: Function) -> bool:
    return _turns_pairs(lambda x, cos, sin: function(x, torch.complex(cos, sin)), batch=2)


def is_wan_rope(function: Function) -> bool:
    def with_wide_angles(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """They have other numbers in the columns that it should not read."""
        wide_cos, wide_sin = torch.stack([cos, cos + 1], -1), torch.stack([sin + 1, sin], -1)
        return function(x, wide_cos.view(1, 5, 1, 64), wide_sin.view(1, 5, 1, 64))

    return _turns_pairs(with_wide_angles)


def require_rope(is_ours: object) -> None:
    if not is_ours:
        raise Unfused("the model has an unsupported RoPE")


def _lengths(streams: Sequence[Stream]) -> list[int]:
    for _, _, q, k in streams:
        if not (type(q) is type(k) is Tensor and q.dim() == k.dim() == 4):
            raise Unfused("Q and K are no plain tensors of 4 dimensions")
        require_heads(q.dtype, q.shape[3])
    return [stream[2].shape[1] for stream in streams]


def _into(stream: Stream, angles: Angles | None, q_out: Tensor, k_out: Tensor, rope: Rope, across_heads: bool) -> None:
    q_norm, k_norm, q, k = stream
    normed = None if q_norm is None and k_norm is None else norm_arguments(q_norm, k_norm, q, k, q.dtype)
    if angles is not None:
        if angles[0].shape[2] * (1 if rope.by_value else 2) != q.shape[3]:
            raise Unfused("the angles are not as wide as a head")
        turn(rope, normed, q, k, *angles, q_out, k_out, across_heads)
    elif normed is not None:
        norms.into(q_out, norms.operands(q_norm), q)
        norms.into(k_out, norms.operands(k_norm), k)
    else:
        raise Unfused("there is neither a norm nor a RoPE")


def _joint(
    streams: Sequence[Stream],
    lengths: list[int],
    angles: Sequence[Angles | None],
    rope: Rope,
    across_heads: bool = False,
) -> tuple[Tensor, Tensor]:
    """The streams' Q and K, each straight into its part of the joint sequence. One with no angles is only normed."""
    q, k = streams[0][2:]
    (batch, _, *q_sizes), tokens = q.shape, sum(lengths)
    q_out, k_out = q.new_empty(batch, tokens, *q_sizes), k.new_empty(batch, tokens, *k.shape[2:])
    parts = (
        zip(q_out.split_with_sizes(lengths, 1), k_out.split_with_sizes(lengths, 1), strict=True)
        if lengths[1:]
        else [(q_out, k_out)]
    )
    for stream, of_stream, outputs in zip(streams, angles, parts, strict=True):
        _into(stream, of_stream, *outputs, rope, across_heads)
    return q_out, k_out


def _normed(stream: Stream) -> list[Any]:
    return [x if norm is None else norm(x) for norm, x in zip(stream[:2], stream[2:], strict=True)]


def _cat(streams: Sequence[Sequence[Any]]) -> list[Any]:
    return [torch.cat(parts, 1) if parts[1:] else parts[0] for parts in zip(*streams, strict=True)]


def _real_angles(function: Function, angles: Any, tokens: int) -> Angles:
    require_rope(recognize.of_function(is_flux_rope, function))
    cos, sin = angles if isinstance(angles, (tuple, list)) and len(angles) == 2 else (None, None)
    if not (type(cos) is type(sin) is Tensor and cos.shape[:-1] == sin.shape[:-1] == (tokens,)):
        raise Unfused("the angles do not have a row for each token")
    return cos.unsqueeze(0), sin.unsqueeze(0)


def flux_rope(function: Function, angles: Any, *streams: Stream) -> Any:
    try:
        lengths = _lengths(streams)
        cos, sin = _real_angles(function, angles, sum(lengths))
        if not lengths[1:]:
            return _joint(streams, lengths, [(cos, sin)], _BY_VALUE)
        parts = list(zip(cos.split_with_sizes(lengths, 1), sin.split_with_sizes(lengths, 1), strict=True))
        return _joint(streams, lengths, parts, _BY_VALUE)
    except Unfused as why:
        explain.fell_back(why)
    joint = _cat(list(map(_normed, streams)))
    return joint if angles is None else [function(x, angles, sequence_dim=1) for x in joint]


def hunyuan_rope(function: Function, angles: Any, video: Stream, text: Stream | int | None) -> Any:
    """The text follows the video, and has no RoPE. An int is the length of a text that `video` ends with."""
    try:
        streams = [video, text] if isinstance(text, tuple) else [video]
        lengths = _lengths(streams)
        if isinstance(text, int):
            if not 0 < text < lengths[0] or video[3].shape[1] != lengths[0]:
                raise Unfused("the video or the text is empty")
            lengths = [lengths[0] - text, text]
            parts = zip(video[2].split_with_sizes(lengths, 1), video[3].split_with_sizes(lengths, 1), strict=True)
            streams = [(video[0], video[1], q, k) for q, k in parts]
        return _joint(streams, lengths, [_real_angles(function, angles, lengths[0]), None][: len(streams)], _BY_VALUE)
    except Unfused as why:
        explain.fell_back(why)
    both = _normed(video)
    if angles is not None and isinstance(text, int):
        both = [torch.cat([function(x[:, :-text], angles, sequence_dim=1), x[:, -text:]], 1) for x in both]
    elif angles is not None:
        both = [function(x, angles, sequence_dim=1) for x in both]
    return _cat([both, _normed(text)]) if isinstance(text, tuple) else both


def _complex_angles(turns: Any, rank: int) -> Angles:
    if not (type(turns) is Tensor and turns.dtype == torch.complex64 and turns.dim() == rank and not turns.is_conj()):
        raise Unfused("the angles are no complex64 table")
    cos, sin = torch.view_as_real(turns if rank == 3 else turns.unsqueeze(0)).movedim(3, 0).contiguous().unbind()
    return cos, sin


def qwen_rope(function: Function, angles: Any, text: Stream, image: Stream, **options: bool) -> Any:
    turns: Any = (None, None) if angles is None else angles[::-1]
    try:
        require_rope(recognize.of_function(is_qwen_rope, function, *options.items()))
        return _joint((text, image), _lengths((text, image)), [_complex_angles(each, 2) for each in turns], _BY_PAIR)
    except Unfused as why:
        explain.fell_back(why)
    return _cat(
        [
            [x if angles is None else function(x, of_stream, **options) for x in _normed(stream)]
            for stream, of_stream in zip((text, image), turns, strict=True)
        ]
    )


def z_image_rope(function: Any, angles: Any, stream: Stream) -> Any:
    try:
        require_rope(recognize.of_local_function(is_z_image_rope, function))
        return _joint([stream], _lengths([stream]), [_complex_angles(angles, 3)], _BY_PAIR)
    except Unfused as why:
        explain.fell_back(why)
    return [x if angles is None else function(x, angles) for x in _normed(stream)]


def wan_norms(heads: tuple[int, int], q_norm: Any, k_norm: Any, q: Any, k: Any) -> Any:
    return q_norm(q).unflatten(2, heads), k_norm(k).unflatten(2, heads)


def wan_rope(function: Any, angles: Any, heads: tuple[int, int], q_norm: Any, k_norm: Any, q: Any, k: Any) -> Any:
    try:
        require_rope(recognize.of_local_function(is_wan_rope, function))
        lengths = _lengths([stream := (q_norm, k_norm, q.unflatten(2, heads), k.unflatten(2, heads))])
        gates.require_tensors(*angles)
        if len(angles) != 2 or any(each.dim() != 4 or each.shape[:3] != (1, *lengths, 1) for each in angles):
            raise Unfused("the angles do not have a row for each token")
        require_dtype(angles[0].dtype, angles[1])
        cos, sin = torch.stack([angles[0][:, :, 0, ::2], angles[1][:, :, 0, 1::2]]).unbind()
        return _joint([stream], lengths, [(cos, sin)], _BY_PAIR, True)
    except Unfused as why:
        explain.fell_back(why)
    return [function(x, *angles) for x in wan_norms(heads, q_norm, k_norm, q, k)]


def _of_method(find: Callable[..., Any], block: Any, name: str) -> Any:
    """What `find` makes of a method that does not use its object."""
    found = None if name in vars(block) else recognize.of_function(find, getattr(stock_class(block), name))
    if not found:
        raise Unfused(f"{type(block).__name__}.{name} is unsupported")
    return found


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
    try:
        if index is not None or parameters.dim() != 2:
            raise Unfused("each token has a modulation of its own")
        _of_method(_is_modulation, block, "_modulate")
    except Unfused as why:
        explain.fell_back(why)
        normed, total = (norm(hidden), hidden) if addend is None else norms.add_norm(norm, hidden, addend, gate)
        indices = () if index is None else (index,)
        return *block._modulate(normed, parameters, *indices), total
    shift, scale, next_gate = parameters[:, None].chunk(3, -1)
    if addend is None:
        return norms.modulated(norm, hidden, scale, shift), next_gate, hidden
    normed, total = norms.add_norm(norm, hidden, addend, gate, scale, shift)
    return normed, next_gate, total


def _find_gating(method: Function) -> str | None:
    return recognize.find_gated_op(lambda gate, up: method(None, gate, up))


def gating_op(block: Any) -> Any:
    return OPS[_of_method(_find_gating, block, "_forward_silu_gating")]


def z_image_gated(block: Any, gate: Any, up: Any) -> Any:
    try:
        return gates.by_op(gating_op(block), gate, up)
    except Unfused as why:
        explain.fell_back(why)
    return block._forward_silu_gating(gate, up)
