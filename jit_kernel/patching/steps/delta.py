"""transformers' two functions of the gated delta rule, for one token and for many."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ...ops.decode import delta_rule
from ...torch_bridge import gpu, torch_internals
from .. import explain
from ..recognition.trial import agree, random
from . import hub
from .gates import require_tensors
from .launch import Unfused, run

# A block takes a head's tokens one by one. Past this many for each SM, fla's products of whole chunks are faster.
_MOST_BESIDE_FLA = 1024
_SMS = 128
# transformers passes a layer's options on, and its torch functions ignore these.
_IGNORED = (
    "use_cache",
    "position_ids",
    "logits_to_keep",
    "return_dict",
    "is_causal",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "mm_token_type_ids",
)
_NO_NORM = delta_rule.OP.arguments_from()[delta_rule.OP.parameters.index("gate") :]


@functools.lru_cache(16)
def _is_known(function: FunctionType, _code: object, _globals: tuple[Any, ...]) -> bool:
    with torch_internals.unwatched():
        return function.__globals__["__name__"].startswith("transformers.models.") and _is_delta_rule(function)


def _is_delta_rule(function: FunctionType) -> bool:
    q, k, v = (random(2, 3, 2, 16, seed=seed).half() for seed in range(3))
    decay, beta = -random(2, 3, 2, seed=3).abs(), random(2, 3, 2, seed=4).sigmoid().half()
    for state, normalises in ((None, True), (random(2, 2, 16, 16, seed=5), False)):
        wanted = torch.empty_like(v), random(2, 2, 16, 16)
        delta_rule.OP.run_reference(q, k, v, decay, beta, state, *wanted, normalises, *_NO_NORM)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": normalises}
        out, last = function(q, k, v, g=decay, beta=beta, **options)
        if not (agree(out, wanted[0]) and last.dtype == torch.float32 and agree(last.half(), wanted[1].half())):
            return False
    return True


def require_known(function: Any) -> bool:
    """Returns whether another package stands in for it."""
    function = hub.without_module(function)
    plain, running = hub.fallback_of(function) or (function, None)
    if type(plain) is FunctionType:
        named = [each for each in map(plain.__globals__.get, plain.__code__.co_names) if type(each) is FunctionType]
        if _is_known(plain, plain.__code__, tuple(named)):
            return running is not None and running.cell_contents is not plain
    raise Unfused("its delta rule is not the one that we know")


def _ours(
    function: Any, query: Any, key: Any, value: Any, *more: Any, g: Any = None, beta: Any = None,
    initial_state: Any = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, **others: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    require_tensors(query, key, value, g, beta)
    if more or any(others.get(name) is not None for name in others if name not in _IGNORED):
        raise Unfused("the delta rule has further arguments, such as the lengths of packed sequences")
    if gpu.index_of(value) is None or not key.dim() == value.dim() == 4:
        raise Unfused("the delta rule is not on a GPU")
    batch, tokens, heads, value_dim = value.shape
    if require_known(function) and tokens > 1 and tokens * -(-batch * heads // _SMS) > _MOST_BESIDE_FLA:
        raise Unfused("fla is faster for a long prompt")
    out = value.new_empty(value.shape)
    state = value.new_empty(batch, heads, key.shape[3], value_dim, dtype=torch.float32) if output_final_state else None
    run(delta_rule.OP, query, key, value, g, beta, initial_state, out, state, use_qk_l2norm_in_kernel, *_NO_NORM)
    return out, state


def rule(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) >= 3:
                return _ours(function, *args, **kwargs)
        except Unfused as why:
            explain.fell_back(why)
        return function(*args, **kwargs)

    return call
