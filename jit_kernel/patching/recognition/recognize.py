"""Finds out what a norm, an activation or a RoPE function computes.

Its bytecode must show that it is pure (purity.py), and it must agree with our op in a trial on the CPU (trial.py).
An answer is kept under everything that the code reads, and is looked up again at every call.
"""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import reference
from ...ops.machinery.expect import FLOATS, HALVES
from ...torch_bridge import torch_internals
from ...torch_bridge.torch_internals import is_any_autocast_enabled, leaf_parameters, parameters_of
from ..subclass import stock_class
from . import trial
from .purity import Impure, Reads
from .trial import agree, random

T = TypeVar("T")

RANKS = (2, 3, 4)  # of the inputs that a norm is tried on
_RMS_NORMS = [("rmsnorm", None), ("gemma_rmsnorm", None)]
_GATED_NORMS = [("gated_rmsnorm", "silu"), ("gated_rmsnorm", "sigmoid")]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu_and_mul": functional.silu,
    "gelu_and_mul": functional.gelu,
    "gelu_tanh_and_mul": functools.partial(functional.gelu, approximate="tanh"),
}
_MOST_TRIALS = 8  # of code that reads a value which keeps changing

_answers: dict[tuple[Any, ...], tuple[Any, Reads, int]] = {}


class Norm(NamedTuple):
    op: str
    eps: float
    gate: str | None  # its activation
    keeps_strides: bool  # of its input, rather than give a contiguous result


def _remembered(key: tuple[Any, ...], find: Callable[..., T], *args: Any, owner: type = object) -> T | None:
    """`find(reads, *args)`, which adds to `reads` the code that it tries. None if that code fails."""
    if is_any_autocast_enabled():
        key = (*key, "autocast", torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))
    try:
        answer, reads, trials = _answers[key]
        if reads.are_unchanged():
            return answer
    except KeyError:
        trials = 0
    except TypeError:  # an attribute that can change unseen, such as a list
        return None
    if trials == _MOST_TRIALS or torch_internals.is_traced() or torch_internals.has_function_mode():
        return None
    reads = Reads(owner)
    try:
        with torch.no_grad():
            answer = find(reads, *args)
    except Exception:
        answer = None
    if not any(isinstance(each, Tensor) for each in key):  # which would never be freed
        _answers[key] = answer, reads, trials + 1
    return answer


def _try_function(reads: Reads, find: Callable[..., T], function: Any, *args: Any) -> T:
    reads.add(function)
    return find(functools.partial(trial.run, function), *args)


def of_function(find: Callable[..., T], function: Any, *args: Any) -> T | None:
    """`find(function, *args)`, if the function is pure."""
    return _remembered((find, function, *args), _try_function, find, function, *args)


def _try_local_function(reads: Reads, find: Callable[..., T], function: FunctionType) -> T:
    reads.add_function(function, is_fresh=True)
    return find(functools.partial(trial.run, function))


def of_local_function(find: Callable[..., T], function: FunctionType) -> T | None:
    """The same for a function that is made anew in each call."""
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return None
    return _remembered((find, function.__code__), _try_local_function, find, function)


# By class and forward, the attributes that any of its instances' trials have been seen to depend on.
_names: dict[tuple[type, Any], list[str]] = {}


def _try_module(reads: Reads, find: Callable[..., T], module: nn.Module, names: list[str], options: Any) -> T:
    try:
        reads.add_function(stock_class(module).forward)
        for name in reads.names:  # which grows, where an attribute is a function
            reads.add(vars(module).get(name))
    finally:
        names += [name for name in reads.names if name not in names]
    return find(module, reads.floats, *options)


def _of_module(module: nn.Module, find: Callable[..., T], facts: object, *options: Any) -> T | None:
    """`find(module, floats, *options)`, where `floats` are those that its code reads. `facts` are of its parameters."""
    stock, state = stock_class(module), module.__dict__
    forward = stock.forward
    if type(forward) is not FunctionType:
        return None
    names = _names.get((stock, forward)) or _names.setdefault((stock, forward), [])
    while True:
        count = len(names)
        key = (find, stock, forward, len(stock.__dict__), facts, options, *map(state.get, names))
        answer = _remembered(key, _try_module, find, module, names, options, owner=stock)
        if len(names) == count:  # else the key lacked something that the code reads
            return answer


def _twin(module: nn.Module, dtype: torch.dtype, **children: Any) -> tuple[dict[str, Any], Callable[..., Any]]:
    """Random parameters of both signs and many sizes, and the stock forward of a copy that has them."""
    stock = stock_class(module)
    parameters = {
        name: None if value is None else (3 * random(*value.shape, seed=seed) ** 3).to(dtype)
        for seed, (name, value) in enumerate(parameters_of(module).items(), 1)
    }
    vars(twin := torch_internals.twin_of(module, stock, parameters)).update(children)

    def forward(*args: Tensor) -> Any:
        held = [*args, *(each for each in parameters.values() if each is not None)]
        before = [each.clone() for each in held]
        result = trial.run(stock.forward, twin, *args)
        if not all(map(torch.equal, before, held)):
            raise Impure("it works in place")
        return result

    return parameters, forward


def _norm_candidates(floats: list[float], gated: bool) -> Iterator[tuple[str, float, str | None]]:
    for eps in dict.fromkeys(value for value in floats if 0 < value < 0.1):
        yield from ((op, eps, gate) for op, gate in (_GATED_NORMS if gated else [("layernorm", None), *_RMS_NORMS]))


def _our_norm(op: str, eps: float, gate: str | None, parameters: dict[str, Any], args: Any) -> Tensor | None:
    options = {"activation": gate} if gate else {}
    if (bias := parameters.get("bias")) is not None:
        if op != "layernorm":
            return None
        options["bias"] = bias
    return getattr(reference, op)(*args, weight=parameters.get("weight"), eps=eps, **options)


def _find_norm(module: nn.Module, floats: list[float], gated: bool = False) -> Norm | None:
    parameters, forward = _twin(module, torch.float32)
    given = {name: value for name, value in parameters.items() if value is not None}
    if not given.keys() <= {"weight", "bias"} or any(value.dim() != 1 for value in given.values()):
        return None
    shape = vars(module).get("normalized_shape")
    widths = [len(given["weight"])] if "weight" in given else list(shape) if shape else [64, 96]

    def calls(sizes: Tensor | float) -> list[tuple[Tensor, ...]]:
        rows = [(random(12, width) + 0.5) * sizes for width in widths]
        inputs = [x.view(*leading, -1) for x in rows for leading in ((12,), (3, 4), (2, 3, 2))]
        return [(x, 3 * random(*x.shape, seed=1))[: 1 + gated] for x in inputs]

    # Rows from far below the root of any eps.
    tried = calls(torch.logspace(-8, 4, 12, dtype=torch.float32, device="cpu")[:, None])
    results = [forward(*call) for call in tried]
    for kind in _norm_candidates(floats, gated):
        ours = [_our_norm(*kind, parameters, call) for call in tried]
        if ours[0] is not None and all(map(agree, results, ours)):
            for dtype in HALVES:
                parameters, forward = _twin(module, dtype)
                call = [each.to(dtype).transpose(0, 1) for each in calls(1.0)[1]]
                if not agree(result := forward(*call), _our_norm(*kind, parameters, call)):
                    return None
            return Norm(*kind, not result.is_contiguous())
    return None


def norm(module: Any, gated: bool = False) -> tuple[Norm, Tensor | None, Tensor | None] | None:
    """What it is when called with one tensor, or with `gated` two; and its weight and bias."""
    if (parameters := leaf_parameters(module)) is None:
        return None
    weight, bias = parameters.get("weight"), parameters.get("bias")
    facts = (len(parameters), None if weight is None else weight.shape, None if bias is None else bias.shape)
    return (kind, weight, bias) if (kind := _of_module(module, _find_norm, facts, gated)) else None


def find_gated_op(function: Callable[[Tensor, Tensor], Any], *, has_up: bool = True) -> str | None:
    """The op that gives `function(gate, up)`. Without `has_up` that ignores its second argument."""
    gate = torch.linspace(-1, 1, 256, dtype=torch.float32, device="cpu") * torch.tensor([[3.0], [30]], device="cpu")
    up = random(*gate.shape) if has_up else torch.ones_like(gate)
    for op in _ACTIVATIONS:
        for before in ([gate.to(dtype), up.to(dtype)] for dtype in FLOATS):
            got = function(*(given := [each.clone() for each in before]))
            if not (
                agree(got, getattr(reference, op)(before[0], up=before[1])) and all(map(torch.equal, given, before))
            ):
                break
        else:
            return op
    return None


def _find_activation(function: Callable[..., Any]) -> str | None:
    return find_gated_op(lambda gate, up: function(gate), has_up=False)


def _find_activation_module(module: nn.Module, floats: list[float]) -> str | None:
    return _find_activation(_twin(module, torch.float32)[1])


def activation(activation: Any) -> str | None:
    """The gated op that has this activation."""
    if isinstance(activation, nn.Module):
        return _of_module(activation, _find_activation_module, None) if leaf_parameters(activation) == {} else None
    if hasattr(activation, "__func__"):  # a method, which as a key would keep its object alive
        return None
    return of_function(_find_activation, activation)


def _find_halves(module: nn.Module, floats: list[float], child: str, op: str) -> bool:
    forward = _twin(module, torch.float32, **{child: _ACTIVATIONS[op]})[1]
    return find_gated_op(lambda gate, up: forward(torch.cat([gate, up], -1))) == op


def gates_halves(module: nn.Module, child: str, op: str) -> bool:
    """Whether it is `op` of its input's two halves, given that its only child is that op's activation."""
    return not torch_internals.has_tensors(module) and bool(_of_module(module, _find_halves, None, child, op))
