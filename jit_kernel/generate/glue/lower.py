"""Spells one of torch's ops as statements. Each result is rounded to its dtype, as torch rounds it."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tape import RecordedCall, aten, memory_of
from .statements import C_TYPES, MemoryView, Statement, dense_strides

Statements = Iterator[Statement]
Operand = Tensor | MemoryView | bool | int | float

_MOST_TERMS = 16  # of a sum that is written out
_MOST_RANKED = 1024  # values of a row
_SIGMOID = "(1 / (1 + expf(-{0})))"
_OF_FLOATS = {
    **{name: f"{name}f({{0}})" for name in ("exp", "log", "log1p", "sin", "cos", "tanh", "erf", "sqrt", "rsqrt")},
    "sigmoid": _SIGMOID,
    "silu": f"{{0}} * {_SIGMOID}",
    "reciprocal": "1 / {0}",
    "relu": "larger({0}, 0)",
    "abs": "fabsf({0})",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "div": "{0} / {1}",
}
_OF_NUMBERS = {"add": "{0} + {1}", "sub": "{0} - {1}", "rsub": "{1} - {0}", "mul": "{0} * {1}", "neg": "-{0}"}
_OF_BOOLS = {"bitwise_not": "!{0}", "logical_not": "!{0}", "bitwise_and": "{0} && {1}", "bitwise_or": "{0} || {1}"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_POWERS = {2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "sqrtf({0})", -0.5: "rsqrtf({0})", -1: "1 / {0}"}
_GELUS = {
    None: "0.5f * {0} * (1 + erff({0} * 0.7071067811865476f))",
    "tanh": "0.5f * {0} * (1 + tanhf(0.7978845608028654f * ({0} + 0.044715f * {0} * {0} * {0})))",
}


class _NotLowered(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotLowered


def _access(x: Tensor | MemoryView) -> MemoryView:
    if isinstance(x, MemoryView):
        return x
    _require(x.dtype in C_TYPES and x.numel() and not x.is_neg())
    return MemoryView.of(memory_of(x), x.dtype, x.shape, int(x.storage_offset()), x.stride())


def _expanded(x: Tensor | MemoryView, sizes: Sequence[int]) -> MemoryView:
    x = _access(x)
    missing = len(sizes) - len(x.sizes)
    _require(missing >= 0 and all(own in (1, size) for own, size in zip(x.sizes, sizes[missing:], strict=True)))
    return MemoryView.of(x.memory, x.dtype, sizes, x.whole.offset, (0,) * missing + x.whole.strides)


def _scratch(sizes: Sequence[int], dtype: torch.dtype = torch.float32) -> MemoryView:
    return MemoryView.of(object(), dtype, sizes, 0, dense_strides(sizes))


def _literal(value: bool | int | float, as_float: bool) -> str:
    _require(isinstance(value, (bool, int, float)) and (as_float or not isinstance(value, float)))
    if not as_float:
        return f"jk::i64({int(value) % 2**64}ull)"
    _require(abs(value) <= torch.finfo(torch.float32).max or not math.isfinite(value))
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]}u)"


def _map(out: Tensor | MemoryView, code: str, *operands: Operand, as_float: bool | None = None) -> Statement:
    """The operands are floats if `out` is, unless `as_float` says otherwise."""
    out = _access(out)
    as_float = out.dtype.is_floating_point if as_float is None else as_float
    accesses, words = list[MemoryView](), list[str]()
    for each in operands:
        if isinstance(each, (Tensor, MemoryView)):
            _require(as_float or not each.dtype.is_floating_point)
            words.append(f"{'float' if as_float else ''}({{{len(accesses)}}})")
            accesses.append(_expanded(each, out.sizes))
        else:
            words.append(_literal(each, as_float))
    return Statement(out.sizes, code.format(*words), out, tuple(accesses))


def _copy(out: Tensor | MemoryView, source: Operand) -> Statement:
    is_float = isinstance(source, float) or (
        isinstance(source, (Tensor, MemoryView)) and source.dtype.is_floating_point
    )
    return _map(out, "{0}", source, as_float=is_float or None)


def _out(call: RecordedCall) -> Tensor:
    return call.results[0] if call.results else call["self"] if call["out"] is None else call["out"]


def _pointwise(call: RecordedCall, name: str) -> Statements:
    out, operands = _out(call), [each for each in (call["self"], call["other"]) if each is not None]
    _require(call["alpha"] in (None, 1) and call["rounding_mode"] is None)
    if name in _COMPARISONS:
        dtype = torch.result_type(*operands)
        _require(all(each.dtype == dtype for each in operands if isinstance(each, Tensor)))
        operands = [
            each if isinstance(each, Tensor) else torch.tensor(each, dtype=dtype, device="cpu").item()
            for each in operands
        ]
        yield _map(out, f"{{0}} {_COMPARISONS[name]} {{1}}", *operands, as_float=dtype.is_floating_point)
    elif name in _OF_BOOLS:
        _require(all(isinstance(each, Tensor) and each.dtype == torch.bool for each in (out, *operands)))
        yield _map(out, _OF_BOOLS[name], *operands)
    else:
        _require(out.is_floating_point() or (name in _OF_NUMBERS and out.dtype == torch.int64))
        yield _map(out, (_OF_FLOATS | _OF_NUMBERS)[name], *operands)


def _with_options(call: RecordedCall, name: str) -> Statements:
    """Functions of floats whose formula depends on their arguments."""
    out, x = _out(call), call["self"]
    _require(out.is_floating_point() and isinstance(x, Tensor))
    if name == "pow":
        _require(not isinstance(call["exponent"], Tensor))
        yield _map(out, _POWERS.get(call["exponent"], "powf({0}, {1})"), x, call["exponent"])
    elif name == "gelu":
        yield _map(out, _GELUS["tanh" if call["approximate"] == "tanh" else None], x)
    elif name == "softplus":
        _require(call["beta"] in (None, 1))
        yield _map(
            out, "{0} > {1} ? {0} : log1pf(expf({0}))", x, 20 if call["threshold"] is None else call["threshold"]
        )
    elif name == "addcmul":
        _require(call["value"] in (None, 1))
        yield _map(out, "{0} + {1} * {2}", x, call["tensor1"], call["tensor2"])
    else:
        low, high = (
            default if call[end] is None else call[end] for end, default in (("min", -math.inf), ("max", math.inf))
        )
        yield _map(out, "smaller(larger({0}, {1}), {2})", x, low, high)


def _choice(call: RecordedCall, name: str) -> Statements:
    names = ("condition", "self", "other") if name == "where" else ("mask", "value", "self")
    yield _map(_out(call), "{0} ? {1} : {2}", *(call[each] for each in names))


def _copies(call: RecordedCall, name: str) -> Statements:
    given = {"copy": call["src"], "fill": call["value"], "zero": 0, "zeros": 0, "zeros_like": 0, "new_zeros": 0}
    yield _copy(_out(call), given.get(name, call["s"] if name == "scalar_tensor" else call["self"]))


def _joined(call: RecordedCall, name: str) -> Statements:
    out, dim, start = _out(call), call["dim"] or 0, 0
    for part in (each.unsqueeze(dim) if name == "stack" else each for each in call["tensors"] if each.numel()):
        yield _copy(out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


def _look_up(out: MemoryView, index: MemoryView, table: MemoryView, dim: int) -> Statement:
    """`table` has the dimensions of `out`, apart from `dim`."""
    strides, sizes = list(table.whole.strides), (*out.sizes, table.sizes[dim])
    step, strides[dim] = strides[dim], 0
    rows = MemoryView.of(table.memory, table.dtype, sizes, table.whole.offset, (*strides, step))
    return Statement(out.sizes, "{0}", out, (_expanded(index, out.sizes),), rows)


def _lookups(call: RecordedCall, name: str) -> Statements:
    out = _out(call)
    if name == "gather":
        _require(out.dim() and out.dim() == call["self"].dim())
        yield _look_up(_access(out), _access(call["index"]), _access(call["self"]), call["dim"])
    else:
        _require(out.dim() >= 2)
        table = call["weight"][(None,) * (out.dim() - 2)]
        yield _look_up(_access(out), _access(call["indices"].unsqueeze(-1)), _access(table), -2)


def _scatter(call: RecordedCall, name: str) -> Statements:
    """One value, into a few places of each row."""
    out, index = _out(call), call["index"]
    _require(call["src"] is None and call["reduce"] is None and out.dim() and call["dim"] in (-1, out.dim() - 1))
    _require(index.shape[:-1] == out.shape[:-1] and index.shape[-1] <= _MOST_TERMS and out.shape[-1] < 2**24)
    column = MemoryView.of(None, torch.int64, out.shape, 0, (0,) * (out.dim() - 1) + (1,))
    places = index.split(1, -1)
    is_chosen = " || ".join(f"{{{3 + at}}} == {{2}}" for at in range(len(places)))
    yield _map(out, f"{is_chosen} ? {{0}} : {{1}}", call["value"], call["self"], column, *places)


def _sum_of_products(out: Tensor, pairs: Sequence[tuple[Tensor, Tensor]], first: Operand = 0) -> Statement:
    _require(out.is_floating_point() and len(pairs) <= _MOST_TERMS)
    terms = "".join(f" + {{{2 * at + 1}}} * {{{2 * at + 2}}}" for at in range(len(pairs)))
    return _map(out, f"{{0}}{terms}", first, *(each for pair in pairs for each in pair))


def _products(call: RecordedCall, name: str) -> Statements:
    """Those with few terms: the outer product of RoPE's angles, and a convolution of each channel by itself."""
    out = _out(call)
    if name == "bmm":
        _require(call["self"].shape[2] <= _MOST_TERMS)
        yield _sum_of_products(out, list(zip(call["self"].split(1, 2), call["mat2"].split(1, 1), strict=True)))
        return
    x, weight, bias = call["input"], call["weight"], call["bias"]
    is_plain = (call["stride"], call["padding"], call["dilation"]) == ([1], [0], [1]) and not call["transposed"]
    _require(is_plain and x.dim() == 3 and x.shape[1] == call["groups"] == len(weight))
    taps = [(x.narrow(2, at, out.shape[2]), weight[:, :, at]) for at in range(weight.shape[2])]
    yield _sum_of_products(out, taps, 0 if bias is None else bias[:, None])


def _by_rows(function: str, rows: MemoryView, out: MemoryView) -> Statement:
    return Statement(rows.sizes[:-1], function, out, (rows,), by_rows=True)


def _rows(call: RecordedCall, name: str) -> Statements:
    """Ops along the last dimension."""
    x, out = call["self"], _out(call)
    dim = -1 if name == "topk" and call["dim"] is None else call["dim"]
    _require(x.dim() and x.is_floating_point() and dim in (-1, [-1], x.dim() - 1, [x.dim() - 1]))
    _require(call["dtype"] in (None, x.dtype, torch.float32))
    rows, each_row = _scratch(x.shape), (*x.shape[:-1], 1)
    yield _copy(rows, x)
    if name == "topk":
        _require(call["largest"] is not False and x.shape[-1] <= _MOST_RANKED)
        yield _by_rows("top_of_rows", rows, places := _scratch(out.shape, torch.int64))
        yield _look_up(_access(out), places, rows, -1)
        yield _copy(call.results[1], places)
    elif name == "_softmax":
        yield _by_rows("max_rows", rows, top := _scratch(each_row))
        yield _map(weights := _scratch(x.shape), "expf({0} - {1})", rows, top)
        yield _by_rows("sum_rows", weights, total := _scratch(each_row))
        yield _map(out, "{0} / {1}", weights, total)
    else:
        yield _by_rows("max_rows" if name == "amax" else "sum_rows", rows, total := _scratch(each_row))
        yield _map(
            out if call["keepdim"] else out.unsqueeze(-1), "{0} / {1}", total, x.shape[-1] if name == "mean" else 1
        )


_LOWERINGS: dict[str, Callable[[RecordedCall, str], Statements]] = {
    **dict.fromkeys([*_OF_FLOATS, *_OF_NUMBERS, *_OF_BOOLS, *_COMPARISONS], _pointwise),
    **dict.fromkeys(["pow", "gelu", "softplus", "addcmul", "clamp", "clamp_min", "clamp_max"], _with_options),
    **dict.fromkeys(["where", "masked_fill"], _choice),
    **dict.fromkeys(["_to_copy", "clone", "copy", "fill", "scalar_tensor"], _copies),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], _copies),
    **dict.fromkeys(["cat", "stack"], _joined),
    **dict.fromkeys(["embedding", "gather"], _lookups),
    **dict.fromkeys(["bmm", "convolution"], _products),
    **dict.fromkeys(["sum", "mean", "amax", "_softmax", "topk"], _rows),
    "scatter": _scatter,
}


def lower(call: RecordedCall, device: torch.device) -> list[Statement] | None:
    """Returns None for a call that cannot be a part of a generated kernel."""
    op: Any = call.op
    name = op.overloadpacket.__name__.removesuffix("_")
    is_known = name in _LOWERINGS and op.namespace == aten.name and (call.results or name != "topk")
    if not is_known or any(each is not None and each.device != device for each in (*call.reads, *call.writes)):
        return None
    try:
        return list(_LOWERINGS[name](call, name))
    except _NotLowered:
        return None
