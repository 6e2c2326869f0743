"""Finds out what a norm, an activation or a RoPE function computes, by running it on test data on the CPU.

An answer is kept under everything that the code reads, and is looked up again at every call.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .. import reference
from ..runtime import torch_internals
from .subclass import stock_class

T = TypeVar("T")

RANKS = (2, 3, 4)  # of the inputs that a norm is tried on
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, BuiltinFunctionType)
_RMS_NORMS = [("rmsnorm", None), ("gemma_rmsnorm", None)]
_GATED_NORMS = [("gated_rmsnorm", "silu"), ("gated_rmsnorm", "sigmoid")]
_answers: dict[tuple[Any, ...], Any] = {}


class Norm(NamedTuple):
    op: str
    eps: float
    gate: str | None  # its activation
    keeps_strides: bool  # of its input, rather than give a contiguous result


def random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def agree(got: Any, wanted: Any) -> bool:
    """Row by row, within float32 rounding."""
    if isinstance(wanted, tuple):
        return isinstance(got, tuple) and len(got) == len(wanted) and all(map(agree, got, wanted))
    same_kind = isinstance(got, Tensor) and (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    return same_kind and bool(((got - wanted).norm(dim=-1) <= 1e-5 * wanted.norm(dim=-1)).all())


def remembered(key: tuple[Any, ...], find: Callable[..., T], *args: Any) -> T | None:
    """`find(*args)`, or None if the code that it tries fails."""
    try:
        return _answers[key]
    except KeyError:
        if torch_internals.is_traced():
            return None
    except TypeError:  # an attribute that can change unseen, such as a list
        return None
    try:
        with torch.no_grad():
            answer = find(*args)
    except Exception:
        answer = None
    if not any(isinstance(each, Tensor) for each in key):  # which would never be freed
        _answers[key] = answer
    return answer


def _is_constant(value: Any) -> bool:
    """False for what can change while it stays the same object."""
    if isinstance(value, functools.partial):
        return _is_constant((value.func, *value.args, *value.keywords.values()))
    if isinstance(value, FunctionType):
        return not value.__closure__ and _is_constant(value.__defaults__)
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


class _Reads:
    """What a class's forward may read: the names and floats in its code, and the attributes that trials have read."""

    def __init__(self, stock: Any, forward: Any) -> None:
        self._stock = stock
        self.names: list[str] = []
        self.floats: list[float] = []
        codes = [inspect.unwrap(forward).__code__]
        for code in codes:
            self.floats += [each for each in code.co_consts if type(each) is float]
            for name in (*code.co_names, *(each for each in code.co_consts if isinstance(each, str))):
                if self._add(name) and not hasattr(nn.Module, name) and inspect.isfunction(getattr(stock, name, None)):
                    codes.append(inspect.unwrap(getattr(stock, name)).__code__)

    @functools.cached_property
    def twin_class(self) -> Any:
        """A subclass that notes each read, also those of a property, a base class or a helper."""

        def get(twin: Any, name: str) -> Any:
            if not name.startswith("__"):
                self._add(name)
            return self._stock.__getattribute__(twin, name)

        return type(self._stock)(self._stock.__name__, (self._stock,), {"__getattribute__": get})

    def _add(self, name: str) -> bool:
        if is_new := name not in self.names:
            self.names.append(name)
        return is_new


_reads = functools.cache(_Reads)


def _of_module(module: nn.Module, find: Callable[..., T], facts: tuple[Any, ...] = ()) -> T | None:
    stock, state = stock_class(module), module.__dict__
    forward = stock.forward
    if state["_modules"] or state["_buffers"] or type(forward) is not FunctionType:
        return None
    names, of_class = _reads(stock, forward).names, stock.__dict__
    while True:
        count = len(names)
        shared = None if of_class.keys().isdisjoint(names) else tuple(map(of_class.get, names))  # which takes longer
        answer = remembered((find, stock, forward, facts, shared, *map(state.get, names)), find, module)
        if len(names) == count:  # else the trial read something that the key lacks
            return answer


def _twin(module: nn.Module, dtype: torch.dtype) -> tuple[Any, Callable[..., Any]]:
    """A copy with random parameters of both signs and many sizes, and its stock forward."""
    stock = stock_class(module)
    reads = _reads(stock, stock.forward)
    if not all(_is_constant(vars(module).get(name)) for name in reads.names):
        raise TypeError("it reads an object that can change unseen")
    twin = object.__new__(reads.twin_class)
    parameters = {
        name: None if value is None else (3 * random(*value.shape, seed=seed) ** 3).to(dtype)
        for seed, (name, value) in enumerate(vars(module)["_parameters"].items(), 1)
    }
    vars(twin).update(vars(module), _parameters=parameters)
    state = dict(vars(twin))

    def forward(*args: Tensor) -> Any:
        result = stock.forward(twin, *args)
        if vars(twin).keys() != state.keys() or any(vars(twin)[name] is not value for name, value in state.items()):
            raise TypeError("it keeps a record of its calls")
        return result

    return twin, forward


def _norm_candidates(stock: Any, twin: Any, gated: bool) -> Iterator[tuple[str, float, str | None, Callable[..., Any]]]:
    weight, bias = map(vars(twin)["_parameters"].get, ("weight", "bias"))
    reads = _reads(stock, stock.forward)
    for eps in [value for value in map(vars(twin).get, reads.names) if type(value) is float] + reads.floats:
        if not 0 < eps < 0.1:
            continue
        if not gated:
            yield "layernorm", eps, None, functools.partial(reference.layernorm, weight=weight, bias=bias, eps=eps)
        for op, gate in _GATED_NORMS if gated else _RMS_NORMS:
            options = {"activation": gate} if gate else {}
            if bias is None:
                yield op, eps, gate, functools.partial(getattr(reference, op), weight=weight, eps=eps, **options)


def _find_norm(module: nn.Module, gated: bool = False) -> Norm | None:
    twin, forward = _twin(module, torch.float32)
    parameters = {name: value for name, value in vars(twin)["_parameters"].items() if value is not None}
    if not parameters.keys() <= {"weight", "bias"} or any(value.dim() != 1 for value in parameters.values()):
        return None
    shape = vars(twin).get("normalized_shape")
    widths = [len(parameters["weight"])] if "weight" in parameters else list(shape) if shape else [64, 96]
    # Rows from far below the root of any eps to beyond any clamp.
    sizes = torch.logspace(-8, 4, 12, dtype=torch.float32, device="cpu")[:, None]
    rows = [(random(12, width) + 0.5) * sizes for width in widths]
    inputs = [x.view(*leading, -1) for x in rows for leading in ((12,), (3, 4), (2, 3, 2))]
    calls = [(x, 3 * random(*x.shape, seed=1))[: 1 + gated] for x in inputs]
    results = [forward(*(each.clone() for each in call)) for call in calls]
    for op, eps, gate, ours in _norm_candidates(stock_class(module), twin, gated):
        if all(agree(result, ours(*call)) for result, call in zip(results, calls, strict=True)):
            before = [each.bfloat16().transpose(0, 1) for each in calls[1]]
            result = _twin(module, torch.bfloat16)[1](*(after := [each.clone() for each in before]))
            fits = all(map(torch.equal, before, after)) and result.dtype == torch.bfloat16
            return Norm(op, eps, gate, not result.is_contiguous()) if fits else None
    return None


_find_gated_norm = functools.partial(_find_norm, gated=True)


def norm(module: Any, gated: bool = False) -> Norm | None:
    """What it is when called with one tensor, or with `gated` two."""
    if not isinstance(module, nn.Module):
        return None
    parameters = module._parameters
    weight, bias = parameters.get("weight"), parameters.get("bias")
    facts = (len(parameters), None if weight is None else weight.shape, None if bias is None else bias.shape)
    return _of_module(module, _find_gated_norm if gated else _find_norm, facts)


def _find_activation(activation: Any) -> str | None:
    function = _twin(activation, torch.float32)[1] if isinstance(activation, nn.Module) else activation
    x = torch.linspace(-1, 1, 256, dtype=torch.float32, device="cpu") * torch.tensor([[3.0], [30], [3e4]], device="cpu")
    result = function(given := x.clone())
    ops = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul") if torch.equal(given, x) else ()
    return next((op for op in ops if agree(result, getattr(reference, op)(x, up=torch.ones_like(x)))), None)


def activation(activation: Any) -> str | None:
    """The gated op that has this activation."""
    if isinstance(activation, nn.Module):
        return None if vars(activation)["_parameters"] else _of_module(activation, _find_activation)
    if not _is_constant(activation):  # a method, say, whose object may change
        return None
    return remembered((_find_activation, activation), _find_activation, activation)
