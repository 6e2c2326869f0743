"""Records one decode step of a model, by running its own forward on a shallow copy."""

import contextlib
import copy
import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import is_transient
from ..ops.decode import attention, sample
from ..patching.steps import hub, launch
from ..patching.steps.launch import Unfused
from ..torch_bridge import torch_internals
from ..torch_bridge.walk import tensors_in
from . import experts, guards
from .attention import AttentionRecording, has_latent_cache
from .stand_ins import Opaque, StandInCache
from .states.kind import EagerRope, Inputs
from .tape import NoGraph, PassingFailure, RecordedCall, Recorder, aten, memory_of

_swapping = threading.Lock()


class _StepRecording:
    def __init__(self, model: Any, cache: Any, tokens: Tensor, tensors: list[Tensor]) -> None:
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=tokens.device)
        self.inputs = inputs = Inputs(zeros(4, len(tokens)), zeros(len(tokens)), zeros(len(cache.layers), 4))
        self.recorder = Recorder(tokens.device, [*tensors, inputs.state, inputs.pads, inputs.places])
        window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)
        self.cache = StandInCache(cache, window, self.recorder, inputs)
        self.positions = inputs.state[sample.POSITIONS, :, None]
        self._attention = AttentionRecording(self.recorder, self.cache, inputs)
        self.attend = self._attention.attend
        self.twins: dict[nn.Module, nn.Module] = {}

    def twin(self, module: Any, path: str) -> Any:
        """Copies it with the same tensors, so that whatever the forward sets is set on a copy."""
        if module is None or module in self.twins:
            return self.twins.get(module)
        children = torch_internals.children_of(module).items()
        twins = {name: self.twin(child, f"{path}.{name}".lstrip(".")) for name, child in children}
        tensors = torch_internals.parameters_of(module), torch_internals.buffers_of(module)
        twin = torch_internals.twin_of(module, type(module), *tensors, twins)
        state = vars(twin)
        state.update({name: Opaque(name, self.recorder) for name in state.keys() & guards.OF_THE_PROMPT})
        if "forward" in state:  # accelerate's, since the fingerprint admits no other
            state["forward"] = MethodType(state["forward"].__func__, twin)
        if guards.is_eager_rope(module):
            state["forward"] = functools.partial(self._eager_rope, module, path)
        elif experts.has_known_experts(module):
            state["forward"] = functools.partial(self._experts, twin)
        elif has_latent_cache(module):
            state["expand_kv"] = functools.partial(self._attention.expand_kv, module)
        return self.twins.setdefault(module, twin)

    def _experts(self, twin: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        named = inspect.signature(type(twin).forward).bind(twin, *args, **kwargs).arguments
        return experts.forward(self.recorder, *named.values())

    def _eager_rope(self, module: nn.Module, path: str, x: Tensor, position_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if position_ids is not self.positions or tensors_in([args, kwargs]):
            self.recorder.refuse("its RoPE depends on the length, and on more than the positions")
        with torch_internals.unwatched():
            like = x.new_empty(x.shape)
            outputs = tuple(each.contiguous() for each in copy.deepcopy(module)(like, position_ids, *args, **kwargs))
        self.recorder.give(*outputs)
        self.inputs.ropes.append(EagerRope(path, like, args, kwargs, outputs))
        return outputs

    def run_op(self, op: Any, args: Any) -> None:
        try:
            self.recorder.add_ours(op, args)
        except (TypeError, ValueError) as error:
            raise Unfused(error) from None

    def arguments_for(self, given: Mapping[str, Any], cache_name: str) -> dict[str, Any]:
        """Any other tensor is one that the step must not need, as the marks of a prompt's pictures."""
        inputs, recorder = self.inputs, self.recorder
        found = {name: value.clone() if isinstance(value, Tensor) else value for name, value in given.items()}
        recorder.withhold(*tensors_in(found))
        found |= {"input_ids": inputs.state[sample.TOKENS, :, None], cache_name: self.cache}
        if (positions := given.get("position_ids")) is not None:
            found["position_ids"] = self.positions
            if positions.dim() == 3:
                inputs.axes = inputs.state.new_zeros(len(positions), *self.positions.shape)
                recorder.give(inputs.axes)
        if given.get("attention_mask") is not None:
            found["attention_mask"] = self.cache.padding(len(self.positions), inputs.state.device)
        return found | {name: Opaque(f"the {name}", recorder) for name, value in given.items() if value is ...}


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (ours if launch.recording() else theirs)(*args, **kwargs)


@contextlib.contextmanager
def _with_torch_functions(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Where transformers prefers a package such as causal-conv1d, the recording thread gets its torch function."""
    homes = filter(None, {sys.modules.get(kind.__module__) for module in modules for kind in type(module).__mro__})
    wrappers = filter(None, (hub.fallback_of(each) for home in homes for each in list(vars(home).values())))
    with _swapping, contextlib.ExitStack() as stack:
        for plain, cell in wrappers:
            if cell.cell_contents is not plain:
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = functools.partial(_either, plain, cell.cell_contents)
        yield


def _without_counters(calls: list[RecordedCall], inputs: Inputs) -> list[RecordedCall]:
    """A number that a step only raises costs a kernel in each layer, so the host raises it instead."""
    users = Counter(memory for call in calls for memory in call.reads | call.writes)
    slots = {memory_of(each): slot for slot, each in inputs.recurrent.items()}
    kept = []
    for call in calls:
        is_count = call.op is aten.add_.Tensor and type(call["other"]) is int and call["alpha"] is None
        slot = slots.get(memory_of(call["self"])) if is_count and users[memory_of(call["self"])] == 1 else None
        if slot and not inputs.recurrent[slot].dim():
            inputs.counters[slot] = call["other"]
        else:
            kept.append(call)
    unused = [slot for memory, slot in slots.items() if slot in inputs.counters or not users[memory]]
    inputs.recurrent = {slot: each for slot, each in inputs.recurrent.items() if slot not in unused}
    return kept


def record(
    model: Any, cache_name: str, arguments: Mapping[str, Any], tensors: list[Tensor], code: guards.CodeGuard
) -> tuple[list[RecordedCall], Tensor, Inputs]:
    """Returns the calls of `model(**arguments)`, its logits and its inputs. `tensors` are the model's own."""
    recording = _StepRecording(model, arguments[cache_name], arguments["input_ids"], tensors)
    recorder, inputs, twin = recording.recorder, recording.inputs, recording.twin(model, "")
    given = recording.arguments_for(arguments, cache_name)
    before = guards.ModelFingerprint(twin)
    try:
        with (
            _with_torch_functions(recording.twins),
            launch.recorded_by(recording),
            torch_internals.intercepting(recorder.run_aten_op),
            code.noting(recorder),
        ):
            if inputs.axes is not None:
                given["position_ids"] = recording.positions + inputs.axes
            logits = twin(**given).logits
    except (NoGraph, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if is_transient(error):
            raise PassingFailure(f"its forward could not be traced just now ({error})") from None
        raise NoGraph(recorder.refusal or f"its forward cannot be traced ({type(error).__name__}: {error})") from None
    if recorder.refusal:
        raise NoGraph(recorder.refusal)
    if guards.ModelFingerprint(twin) != before:
        raise NoGraph("its forward changes the model's own attributes")
    calls = recorder.calls_for(logits)
    recording.cache.require_complete()
    if len(inputs.attended) != sum(call.op is attention.OP for call in calls):
        raise NoGraph("the result of an attention is not used")
    inputs.kept += recorder.literals
    return _without_counters(calls, inputs), logits, inputs
