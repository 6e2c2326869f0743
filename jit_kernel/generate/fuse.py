"""Rules that fuse a recorded step's calls. Each looks back from one call at those that made its operands."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import reference  # noqa: F401  (which declares all ops)
from ..ops import model_rope
from ..ops.decode import attention, delta_rule, matvec
from ..ops.machinery.op import OPS, Op
from .tape import RecordedCall, aten, memory_of, needed

_NORMS: dict[Any, bool] = {OPS["rmsnorm"]: False, OPS["gemma_rmsnorm"]: True}  # whether it adds one to its weight
_ADD_NORMS: dict[Any, Op] = {
    OPS["fused_add_rmsnorm"]: OPS["rmsnorm"],
    OPS["gemma_fused_add_rmsnorm"]: OPS["gemma_rmsnorm"],
}
_GATES = [OPS[name] for name in matvec.GATED_OPS]


class _Step:
    def __init__(self, calls: Sequence[RecordedCall], output: Tensor, states: Set[UntypedStorage]) -> None:
        # None stands for what comes before the step, or after it.
        self.writers: dict[UntypedStorage, list[RecordedCall | None]] = defaultdict(
            list, {each: [None] for each in states}
        )
        self.readers: dict[UntypedStorage, list[RecordedCall | None]] = defaultdict(list, {memory_of(output): [None]})
        for call in calls:
            for memory in call.writes:
                self.writers[memory].append(call)
            for memory in call.reads:
                self.readers[memory].append(call)

    def is_constant(self, tensor: Tensor | None) -> bool:
        return tensor is None or not self.writers[memory_of(tensor)]

    def maker(self, tensor: Any, *ops: Any, is_shared: bool = False) -> RecordedCall | None:
        """The one call that writes it, if that is one of `ops`, and its operands hold their values to the end.

        Unless it `is_shared`, only one call reads it.
        """
        if not isinstance(tensor, Tensor) or len(writers := self.writers[memory_of(tensor)]) != 1:
            return None
        if (call := writers[0]) is None:
            return None
        is_settled = all(len(self.writers[memory]) <= 1 for memory in call.reads)
        return (
            call if call.op in ops and is_settled and (is_shared or len(self.readers[memory_of(tensor)]) == 1) else None
        )


def _is_all_of(part: Tensor, whole: Tensor) -> bool:
    """Whether both are dense over the same values."""
    places = [(memory_of(each), each.storage_offset(), each.numel(), each.dtype) for each in (part, whole)]
    return places[0] == places[1] and part.is_contiguous() and whole.is_contiguous()


def _are_alike(first: Tensor, *others: Any) -> bool:
    """Whether the others are dense tensors with its shape and dtype."""
    return all(
        isinstance(each, Tensor) and (each.shape, each.dtype) == (first.shape, first.dtype) and each.is_contiguous()
        for each in others
    )


def _if_valid(*calls: RecordedCall) -> Sequence[RecordedCall] | None:
    for call in calls:
        assert isinstance(call.op, Op)
        try:
            call.op.checked(list(call.arguments.values()))
        except (TypeError, ValueError):
            return None
    return calls


def _is_aligned(*tensors: Tensor) -> bool:
    return all(each.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in each.stride()[:-1]) for each in tensors)


def _is_plain_product(call: RecordedCall) -> bool:
    return call.op is matvec.OP and all(call[name] is None for name in ("weight2", "gate", "residual", "experts"))


def _before_widening(step: _Step, x: Tensor) -> Tensor:
    maker = step.maker(x, aten._to_copy.default, is_shared=True)
    is_same = maker and _is_all_of(x, maker.results[0]) and maker["self"].is_contiguous()
    return maker["self"].view(x.shape) if maker and is_same else x


def _product(step: _Step, call: RecordedCall) -> Sequence[RecordedCall] | None:
    if call.op is aten.mm.default:
        x, bias = call["self"], None
    elif call.op is aten.addmm.default and call.arguments.keys() == {"self", "mat1", "mat2"}:
        x, bias = call["mat1"], call["self"]
    else:
        return None
    weight = call["mat2"].t()
    if weight.dtype == torch.float32 and bias is None:  # as routers have it
        x, weight = _before_widening(step, x), _before_widening(step, weight)
    if not (step.is_constant(weight) and _is_aligned(x, weight)):
        return None
    return _if_valid(RecordedCall.of(matvec.OP, input=x, out=call.results[0], weight=weight, bias=bias))


def _with_residual(step: _Step, x: Any, residual: Any, total: Tensor) -> RecordedCall | None:
    maker = step.maker(x, matvec.OP)
    if not (maker and _is_plain_product(maker)):
        return None
    if not (_are_alike(x, residual, total) and _is_all_of(x, maker["out"])):
        return None
    return maker.but(out=total.view_as(maker["out"]), residual=residual.view_as(maker["out"]))


def _residual(step: _Step, call: RecordedCall) -> Sequence[RecordedCall] | None:
    if call.op is aten.add.Tensor and call["alpha"] is None:
        for x, residual in ((call["other"], call["self"]), (call["self"], call["other"])):
            if fused := _with_residual(step, x, residual, call.results[0]):
                return _if_valid(fused)
    is_add_norm = call.op in _ADD_NORMS and all(call[name] is None for name in ("gate", "scale", "shift"))
    total = call["residual_out"]
    if is_add_norm and (fused := _with_residual(step, call["input"], call["residual"], total)):
        alone = RecordedCall.of(
            _ADD_NORMS[call.op], input=total, weight=call["weight"], eps=call["eps"], out=call["out"]
        )
        return _if_valid(fused, alone)
    return None


def _gate(step: _Step, call: RecordedCall) -> Sequence[RecordedCall] | None:
    if call.op not in _GATES or call["up"] is None or not call["out"].is_contiguous():
        return None
    gate, up = call["input"], call["up"]
    first, second = step.maker(gate, matvec.OP), step.maker(up, matvec.OP)
    if not (first and second and _is_plain_product(first) and _is_plain_product(second)):
        return None
    if first is second:  # the halves of one product
        layers = [_columns(first, each) for each in (gate, up)]
    elif _is_all_of(first["input"], second["input"]):
        layers = [_columns(first, gate), _columns(second, up)]
    else:
        return None
    if not (layers[0] and layers[1]):
        return None
    (weight, bias), (weight2, bias2) = layers[0], layers[1]
    out = call["out"].view(len(first["input"]), -1)
    return _if_valid(
        first.but(out=out, weight=weight, bias=bias, weight2=weight2, bias2=bias2, gate=_GATES.index(call.op))
    )


def _gate_of_any(step: _Step, call: RecordedCall) -> Sequence[RecordedCall] | None:
    """A product's activation times any other tensor, as for Gemma's inputs to each layer."""
    activation = step.maker(call["self"], aten.gelu.default, aten.silu.default) if call.op is aten.mul.Tensor else None
    product = activation and step.maker(activation["self"], matvec.OP)
    if not (activation and product and _is_plain_product(product) and _is_all_of(activation["self"], product["out"])):
        return None
    up, out = call["other"], call.results[0]
    if not (_is_all_of(call["self"], activation.results[0]) and _are_alike(call["self"], up, out)):
        return None
    name = (
        "silu" if activation.op is aten.silu.default else "gelu_tanh" if activation["approximate"] == "tanh" else "gelu"
    )
    gate = matvec.GATED_OPS.index(f"{name}_and_mul")
    return _if_valid(product.but(out=out.view_as(product["out"]), up=up.view_as(product["out"]), gate=gate))


def _columns(product: RecordedCall, part: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias that give `part`, if that is a range of the product's columns."""
    out, width = product["out"], part.shape[-1]
    start, rows = part.storage_offset() - out.storage_offset(), part.squeeze()
    wanted = out[:, start : start + width].squeeze()
    if start < 0 or (rows.shape, rows.stride(), rows.dtype) != (wanted.shape, wanted.stride(), wanted.dtype):
        return None
    return product["weight"][start : start + width], None if product["bias"] is None else product["bias"][
        start : start + width
    ]


def _norm_before(step: _Step, call: RecordedCall) -> Sequence[RecordedCall] | None:
    maker = step.maker(call["input"], *_NORMS, is_shared=True) if call.op is matvec.OP else None
    if not maker or maker["weight"] is None or maker["scale"] is not None or maker["shift"] is not None:
        return None
    x, normed = maker["input"], call["input"]
    if not all(reader and reader.op is matvec.OP for reader in step.readers[memory_of(normed)]):
        return None
    if normed.dtype == torch.float16 and len(normed) > 1:  # the input times the gain could overflow
        return None
    is_whole = x.is_contiguous() and _is_all_of(normed, maker["out"]) and normed.shape[-1] == x.shape[-1]
    if not (is_whole and step.is_constant(maker["weight"]) and _is_aligned(x, maker["weight"])):
        return None
    return _if_valid(
        call.but(input=x.view_as(normed), gain=maker["weight"], eps=maker["eps"], adds_one=_NORMS[maker.op])
    )


def _rope_before(step: _Step, call: RecordedCall) -> Sequence[RecordedCall] | None:
    rope = step.maker(call["q"], model_rope.OP) if call.op is attention.OP else None
    if not rope or not rope["is_neox"] or rope["across_heads"]:
        return None
    head_dim, names = call["q"].shape[2], ("q",) if rope["k"] is None else ("q", "k")
    if step.maker(call[names[-1]], model_rope.OP) is not rope:
        return None
    for name in names:
        out = rope[f"{name}_out"]
        if out.shape[1] != 1 or call[name].shape != out[:, 0].shape or not _is_all_of(call[name], out):
            return None
    if rope["cos"].shape[2] != (head_dim if rope["by_value"] else head_dim // 2):
        return None
    if not (step.is_constant(rope["q_weight"]) and step.is_constant(rope["k_weight"])):
        return None
    options = {name: rope[name] for name in ("norm", "eps", "q_weight", "k_weight", "weight_offset")}
    fused = call.but(**{name: rope[name][:, 0] for name in (*names, "cos", "sin")}, turns_key="k" in names, **options)
    return [fused] if _if_valid(fused.but(cache=torch.empty(1, device=call["q"].device))) else None


def _with_state_and_norm(step: _Step, calls: Sequence[RecordedCall]) -> Iterator[RecordedCall]:
    """The delta rule writes its state in place, where a copy follows it, and then takes in a gated norm."""
    waiting = list(reversed(calls))
    while waiting:
        call = waiting.pop()
        if call.op is delta_rule.OP and waiting and waiting[-1].op is aten.copy_.default:
            state, new, (target, source) = (
                call["state"],
                call["new_state"],
                (waiting[-1][each] for each in ("self", "src")),
            )
            is_copied_back = state is not None and _is_all_of(state, target) and _is_all_of(new, source)
            if is_copied_back and step.readers[memory_of(new)] == waiting[-1:] == step.writers[memory_of(state)][1:]:
                call = call.but(new_state=state, in_step=True)
                waiting.pop()
        if call.op is delta_rule.OP and waiting and (fused := _with_gated_norm(step, call, waiting[-1])):
            [call] = fused
            waiting.pop()
        yield call


def _with_gated_norm(step: _Step, call: RecordedCall, norm: RecordedCall) -> Sequence[RecordedCall] | None:
    out = call["out"]
    if norm.op is not OPS["gated_rmsnorm"] or step.readers[memory_of(out)] != [norm]:
        return None
    are_heads = _is_all_of(norm["input"], out) and norm["input"].shape[-1] == out.shape[-1]
    if not (
        are_heads and norm["gate"].is_contiguous() and norm["out"].is_contiguous() and step.is_constant(norm["weight"])
    ):
        return None
    options = {"gain": norm["weight"], "eps": norm["eps"], "is_sigmoid": norm["sigmoid"]}
    return _if_valid(call.but(out=norm["out"].view_as(out), gate=norm["gate"].view_as(out), **options))


def _join_siblings(step: _Step, calls: Sequence[RecordedCall]) -> Iterator[RecordedCall]:
    """Up to four products of one input, such as Q, K and V, run in the place of the first."""
    groups: dict[RecordedCall, list[RecordedCall]] = {}
    open_group: dict[Any, list[RecordedCall]] = {}
    for call in calls:
        x, key = call["input"], None
        if (
            _is_plain_product(call)
            and all(len(step.writers[each]) <= 1 for each in call.reads | call.writes)
            and step.is_constant(call["bias"])
        ):
            key = (
                x.data_ptr(),
                x.shape,
                x.stride(),
                None if call["gain"] is None else call["gain"].data_ptr(),
                call["eps"],
                call["adds_one"],
            )
        if 0 < len(open_group.get(key, ())) < matvec.MAX_LAYERS:
            open_group[key].append(call)
        else:
            groups[call] = [call]
            open_group |= {key: groups[call]} if key else {}
    for first, *others in groups.values():
        layers = {
            f"{name}{number}": other[name]
            for number, other in enumerate(others, 2)
            for name in ("out", "weight", "bias")
        }
        yield first.but(**layers) if layers else first


def _each(
    rule: Callable[[_Step, RecordedCall], Sequence[RecordedCall] | None],
) -> Callable[[_Step, Sequence[RecordedCall]], Iterator[RecordedCall]]:
    return lambda step, calls: (new for call in calls for new in rule(step, call) or [call])


def _read_weights_early(step: _Step, call: RecordedCall) -> Sequence[RecordedCall] | None:
    is_safe = call.op is matvec.OP and all(
        step.is_constant(call[name]) for name in ("weight", "weight2", "weight3", "weight4", "gain")
    )
    return [call.but(in_step=True)] if is_safe else None


_PASSES = [
    *map(_each, (_product, _residual, _gate, _gate_of_any, _norm_before, _rope_before)),
    _with_state_and_norm,
    _join_siblings,
    _each(_read_weights_early),
]


def fuse(calls: Sequence[RecordedCall], output: Tensor, states: Set[UntypedStorage]) -> list[RecordedCall]:
    """A rule replaces only the last call of what it fuses. The others go once nothing reads their results."""
    for each in _PASSES:
        calls = needed(list(each(_Step(calls, output, states), calls)), {memory_of(output), *states})
    return list(calls)
