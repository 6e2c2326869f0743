"""Records one decode step of a model, by running its own forward on a shallow copy."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import is_transient
from ..ops.decode import attention, experts, matvec, sample
from ..ops.machinery.expect import HALVES
from ..patching.steps import gates, launch
from ..patching.steps.launch import Unfused
from ..torch_bridge import torch_internals
from ..torch_bridge.walk import tensors_in
from . import guards
from .stand_ins import Opaque, StandInCache, scale_and_softcap
from .tape import NoGraph, PassingFailure, RecordedCall, Recorder

_PLAIN_EXPERTS = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}


class EagerRope(NamedTuple):
    """A RoPE module whose frequencies depend on the length. It runs ahead of each replay, and fills `outputs`."""

    path: str
    like: Tensor  # its first argument, of which it reads the dtype and the device
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Tensor, ...]


@dataclass
class Inputs:
    """The tensors through which the host steers a recorded step."""

    state: Tensor  # as the sampler has it: tokens, statuses, positions, lengths
    pads: Tensor
    places: Tensor  # of each layer's cache
    windows: dict[int, int] = field(default_factory=dict)  # by layer, in the order in which they run
    ropes: list[EagerRope] = field(default_factory=list)
    kept: list[Tensor] = field(default_factory=list)  # what else it reads or writes, apart from the model's tensors


def has_plain_experts(module: Any) -> bool:
    """Tells by the flags with which transformers picks among its own implementations of experts."""
    state, gate = vars(module), getattr(type(module), "_apply_gate", None)
    return (
        _PLAIN_EXPERTS.items() <= state.items()
        and not (state.get("has_post_expert_norm") or state.get("_is_expert_parallel"))
        and getattr(gate, "__qualname__", None) == "_default_apply_gate"
        and guards.is_library(type(module).forward.__code__, getattr(type(module).forward, "__globals__", {}))
        and module.config._experts_implementation in (None, "auto", "eager", "batched_mm", "grouped_mm")
    )


class _StepRecording:
    def __init__(self, model: Any, cache: Any, batch: int, tensors: list[Tensor]) -> None:
        device, layers = cache.layers[0].keys.device, len(cache.layers)
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=device)
        self.inputs = inputs = Inputs(zeros(4, batch), zeros(batch), zeros(layers, 4))
        self.recorder = Recorder(device, [*tensors, inputs.state, inputs.pads, inputs.places])
        window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)
        self.cache = StandInCache(cache, window, self.recorder)
        self.positions = inputs.state[sample.POSITIONS, :, None]
        self._held = [(layer.keys.dtype, layer.keys.shape[1], layer.keys.shape[3]) for layer in cache.layers]
        self._workspaces: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        self.twins: dict[nn.Module, nn.Module] = {}

    def twin(self, module: Any, path: str) -> Any:
        """Copies it with the same tensors, so that whatever the forward sets is set on a copy."""
        if module is None or module in self.twins:
            return self.twins.get(module)
        children = torch_internals.children_of(module).items()
        twins = {name: self.twin(child, f"{path}.{name}".lstrip(".")) for name, child in children}
        tensors = torch_internals.parameters_of(module), torch_internals.buffers_of(module)
        twin = torch_internals.twin_of(module, type(module), *tensors, twins)
        if guards.is_eager_rope(module):
            vars(twin)["forward"] = functools.partial(self._eager_rope, module, path)
        elif has_plain_experts(module):
            vars(twin)["forward"] = functools.partial(self._experts, module)
        return self.twins.setdefault(module, twin)

    def _eager_rope(self, module: nn.Module, path: str, x: Tensor, position_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if position_ids is not self.positions or tensors_in([args, kwargs]):
            self.recorder.refuse("its RoPE depends on the length, and on more than the positions")
        with torch_internals.unwatched():
            like = x.new_empty(x.shape)
            outputs = tuple(each.contiguous() for each in copy.deepcopy(module)(like, position_ids, *args, **kwargs))
        self.recorder.give(*outputs)
        self.inputs.ropes.append(EagerRope(path, like, args, kwargs, outputs))
        return outputs

    def _experts(self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate, up = module.gate_up_proj.chunk(2, 1)
        with torch_internals.unwatched():  # since it may try the activation
            function = matvec.GATED_OPS.index(gates.op_for(module.act_fn).name)
        out = torch.empty_like(hidden_states)
        parts = (each.contiguous().split(matvec.MAX_TOKENS) for each in (hidden_states, top_k_index, top_k_weights))
        for x, chosen, shares, result in zip(*parts, out.split(matvec.MAX_TOKENS), strict=True):
            inner, outer = x.new_empty(*chosen.shape, gate.shape[1]), x.new_empty(*chosen.shape, x.shape[1])
            self._add(matvec.OP, input=x, out=inner, weight=gate, weight2=up, gate=function, experts=chosen)
            self._add(matvec.OP, input=inner, out=outer, weight=module.down_proj, experts=chosen)
            self._add(experts.COMBINE, parts=outer, shares=shares, out=result)
        return out

    def _add(self, op: Any, **arguments: Any) -> None:
        self.recorder.add_ours(op, op.arguments_from(**arguments))

    def run_op(self, op: Any, args: Any) -> None:
        try:
            self.recorder.add_ours(op, args)
        except (TypeError, ValueError) as error:
            raise Unfused(error) from None

    def attend(
        self, function: Callable[..., Any], module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:  # fmt: skip
        stored, inputs = self.cache.stored[-1], self.inputs
        if key is not stored.marks[0] or value is not stored.marks[1] or stored.layer in inputs.windows:
            self.recorder.refuse("its layers share keys and values")
        batch, heads, _, head_dim = query.shape
        kv_heads = stored.key.shape[1]
        if query.dtype not in HALVES or head_dim not in attention.HEAD_DIMS or stored.value.shape != stored.key.shape:
            self.recorder.refuse(f"we have no decode attention for heads of {head_dim} in {query.dtype}")
        if self._held[stored.layer] != (query.dtype, kv_heads, head_dim) or query.shape[2] != 1:
            self.recorder.refuse("its cache holds other heads than its attention reads")
        if options.get("dropout") or options.get("output_attentions"):
            self.recorder.refuse("its attention has dropout, or must give its weights")
        out = query.new_empty(batch, 1, heads, head_dim)
        q, k, v = (each[:, :, 0] for each in (query, stored.key, stored.value))
        q, k, v = (each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
        with torch_internals.unwatched():
            inputs.windows[stored.layer] = self.cache.window_of(attention_mask)
            unusable = {name: Opaque(name, self.recorder) for name in options if isinstance(options[name], Tensor)}
            scale, softcap = scale_and_softcap(function, module, heads, kv_heads, head_dim, options | unusable)
            sizes = (batch, heads, kv_heads, head_dim)
            if sizes not in self._workspaces:
                self._workspaces[sizes] = attention.workspace(*sizes, query.device)
                self.recorder.give(*self._workspaces[sizes])
                inputs.kept += self._workspaces[sizes]
            partials, arrivals = self._workspaces[sizes]
            tables = {
                "place": inputs.places[stored.layer],
                "lengths": inputs.state[sample.LENGTHS],
                "pads": inputs.pads,
            }
            call = RecordedCall.of(
                attention.OP, q=q, k=k, v=v, out=out[:, 0], partials=partials, arrivals=arrivals, scale=scale,
                softcap=softcap, **tables,
            )  # fmt: skip
        self.recorder.add(call)
        return out, None


def record(
    model: Any, cache_name: str, arguments: Mapping[str, Any], tensors: list[Tensor], code: guards.CodeGuard
) -> tuple[list[RecordedCall], Tensor, Inputs]:
    """Returns the calls of `model(**arguments)`, its logits and its inputs. `tensors` are the model's own."""
    batch = len(arguments["input_ids"])
    recording = _StepRecording(model, arguments[cache_name], batch, tensors)
    recorder, inputs, twin = recording.recorder, recording.inputs, recording.twin(model, "")
    given = {
        "input_ids": inputs.state[sample.TOKENS, :, None],
        "position_ids": recording.positions,
        cache_name: recording.cache,
    }
    if arguments.get("attention_mask") is not None:
        given["attention_mask"] = recording.cache.padding(batch, inputs.state.device)
    if arguments.get("tokenizer") is not None:
        given["tokenizer"] = Opaque("the tokenizer", recorder)
    before = guards.ModelFingerprint(twin)
    try:
        with launch.recorded_by(recording), torch_internals.intercepting(recorder.run_aten_op), code.noting(recorder):
            logits = twin(**{**arguments, **given}).logits
    except (NoGraph, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if is_transient(error):
            raise PassingFailure(f"its forward could not be recorded just now ({error})") from None
        raise NoGraph(recorder.refusal or f"its forward cannot be recorded ({type(error).__name__}: {error})") from None
    if recorder.refusal:
        raise NoGraph(recorder.refusal)
    if guards.ModelFingerprint(twin) != before:
        raise NoGraph("its forward changes the model's own attributes")
    calls = recorder.calls_for(logits)
    if not len(recording.cache) == len(recording.cache.stored) == sum(call.op is attention.OP for call in calls):
        raise NoGraph("not each layer of its cache is stored and attended to once")
    inputs.kept += recorder.literals
    return calls, logits, inputs
