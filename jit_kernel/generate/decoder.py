"""Takes the decode steps of one `generate()` call: by a recorded step where that is surely right, or else eagerly."""

import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..errors import JitKernelError
from ..kernels.guesses import build_guesses
from ..ops.decode import attention, sample
from ..ops.machinery.op import Op
from ..patching import explain
from ..torch_bridge import gpu
from ..torch_bridge.walk import tensors_in
from . import guards
from .apart import run_apart
from .cache import HeldCache, key_of, length_of
from .fuse import fuse
from .glue.runs import with_generated_kernels
from .graph import Capturer, Graph
from .record import record
from .states.kind import Inputs
from .tape import NoGraph, PassingFailure, RecordedCall, aten, memory_of, replay

log = logging.getLogger("jit_kernel")

CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
MOST_STEPS = 16  # that a model keeps, each for one batch size
MOST_RECURRENT_STEPS = 2  # since each has a copy of the state
_LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather, aten.take)
_PLAIN = (NoneType, EllipsisType, bool, int, float, str)
_PER_TOKEN = ("input_ids", "position_ids", "attention_mask", CACHE_NAME)


def stay_eager(why: object) -> None:
    explain.fell_back(f"no graph, since {why}")
    log.info("generate() takes its steps eagerly, since %s", why)


def _may_look_up_positions(call: RecordedCall, state: Tensor) -> bool:
    """Whether it indexes a table by anything but the tokens."""
    if isinstance(call.op, Op) or call.op.overloadpacket not in _LOOKUPS:
        return False
    indices = call["indices"]
    is_of_state = isinstance(indices, Tensor) and memory_of(indices) is memory_of(state)
    return not (is_of_state and indices.data_ptr() == state[sample.TOKENS].data_ptr())


class RecordedStep:
    """On a GPU it drops its calls once they are captured, so that it keeps no weight alive."""

    def __init__(self, calls: Sequence[RecordedCall], logits: Tensor, inputs: Inputs, code: guards.CodeGuard) -> None:
        self.inputs, self.code, self.logits = inputs, code, logits
        self.looks_up_positions = any(_may_look_up_positions(call, inputs.state) for call in calls)
        states = set(map(memory_of, inputs.recurrent.values()))
        varying = tensors_in([inputs.state, inputs.axes, [rope.outputs for rope in inputs.ropes]])
        calls = fuse(calls, logits, states)
        self._calls = with_generated_kernels(
            calls, {memory_of(logits), *states}, {*map(memory_of, varying), *states}, logits
        )
        recorded = [call for call in self._calls if isinstance(call, RecordedCall)]
        ours = [(call.op, list(call.arguments.values())) for call in recorded if isinstance(call.op, Op)]
        build_guesses(((op.kernel, op.variant_of(args)) for op, args in ours), gpu.device_index(logits.device))
        self.ops = Counter(op.name for op, _ in ours) + Counter(glue=len(self._calls) - len(recorded))
        self._uses_cublas = any(not isinstance(call.op, Op) and "mm" in call.op.name() for call in recorded)
        self._recorded_logits = logits
        self._graph: Graph | None = None

    @property
    def awaits_capture(self) -> bool:
        return self.logits.is_cuda and not self._graph

    def _replay(self, cache: HeldCache) -> Tensor:
        layers = iter(self.inputs.attended)

        def launch(op: Op, arguments: Mapping[str, Any]) -> None:
            bound = {"cache": cache.memory_of_layer(next(layers))} if op is attention.OP else {}
            op.routes[False](*{**arguments, **bound}.values())

        with torch.inference_mode(False), torch.no_grad():
            return replay(self._calls, self._recorded_logits, self.inputs.recurrent.values(), launch)

    def _capture(self, cache: HeldCache, kept: "Kept") -> Graph:
        """The step runs once before it is captured. It stores the same keys again later, but its state must go back."""
        device = self.logits.get_device()
        if not (kept.capturer and kept.capturer.device == device):
            kept.capturer = Capturer(device)
        capture = functools.partial(kept.capturer.capture, lambda: self._replay(cache), self._uses_cublas)
        graph, self.logits = run_apart(capture, self.logits.device)
        self._calls, self._recorded_logits = [], self.logits
        cache.reload()
        return graph

    def run(self, cache: HeldCache, kept: "Kept") -> None:
        """It also raises the cache's length, in such a way that an interrupt cannot part the two."""
        if self.logits.is_cuda:
            self._graph = self._graph or self._capture(cache, kept)
            launch = self._graph.launcher()
            cache.length += 1
            if status := launch():
                raise RuntimeError(f"a decode step failed to launch, with CUDA error {status}")
        else:  # under emulation
            self.logits = self._replay(cache)
            cache.length += 1


class Refusal(NamedTuple):
    why: str
    code: guards.CodeGuard


class Kept:
    """Holds what a model keeps between calls. It holds no part of the model."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.fingerprint: list[Any] = []
        self.steps: dict[Any, RecordedStep | Refusal] = {}
        self.capturer: Capturer | None = None


KEPT: weakref.WeakKeyDictionary[nn.Module, Kept] = weakref.WeakKeyDictionary()


def _left_padding(mask: Any, batch: int, length: int) -> list[int]:
    if mask is None:
        return [0] * batch
    if type(mask) is not Tensor or mask.shape != (batch, length):
        raise NoGraph("its attention mask does not have a column for each token")
    is_seen = mask != 0
    *pads, holes = torch.cat([length - is_seen.sum(1), (is_seen[:, :-1] > is_seen[:, 1:]).sum()[None]]).tolist()
    if holes or length in pads:
        raise NoGraph("the padding is not all on the left")
    return pads


def _without_leftovers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Puts `...` for what generate() leaves among a step's arguments. A recording cannot use those.

    They are the tokenizer and, in some versions, the marks of the prompt's pictures, which then grow at each step.
    """
    leftovers = [] if arguments.get("tokenizer") is None else ["tokenizer"]
    marks = arguments.get("mm_token_type_ids")
    if isinstance(marks, Tensor) and marks.shape[-1] > 1:
        leftovers.append("mm_token_type_ids")
    return {**arguments, **dict.fromkeys(leftovers, ...)}


def _key_of(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns all of a call that its recorded step takes as fixed."""
    tokens, positions = arguments.get("input_ids"), arguments.get("position_ids")
    layers = key_of(arguments[CACHE_NAME])
    has_tokens = type(tokens) is Tensor and tokens.shape[1:] == (1,)
    has_positions = type(positions) is Tensor and positions.dim() in (2, 3) and positions.shape[-1] == 1
    if not (tokens is not None and has_tokens and (has_positions or positions is None)):
        raise NoGraph("a step does not take one token and one position for each row")
    options = {name: value for name, value in arguments.items() if name not in _PER_TOKEN}
    for name, value in options.items():
        if type(value) is Tensor:  # which the step must not read
            options[name] = value.shape, value.dtype
        elif not isinstance(value, _PLAIN) or (value and name.startswith("output_")):
            raise NoGraph(f"a step takes {name}")
    shapes = len(tokens), None if positions is None else positions.shape[:-2], arguments.get("attention_mask") is None
    return shapes, frozenset(options.items()), layers, gpu.index_of(tokens)


class Decoder:
    """Call it like the model. While it `is_replaying`, `advance` takes the next step from `state` alone."""

    def __init__(self, model: Any, kept: Kept, most_steps: int, expects_changes: bool) -> None:
        """`expects_changes` is for a loop that runs the user's code between steps."""
        self._model, self._kept, self._most_steps, self._expects_changes = model, kept, most_steps, expects_changes
        self._step: RecordedStep | None = None
        self._cache: HeldCache | None = None
        self._key: Any = None
        self._is_given_up = False
        self._pads: list[int] = []
        self._outline: dict[str, Any] = {}
        self._watch: guards.Watch | None = None
        self._weights: list[Any] = []  # alive for the whole call, whatever happens to the model

    @property
    def is_replaying(self) -> bool:
        return self._cache is not None

    def may_run_ahead(self, position: int, most_positions: int | None, is_cache_kept: bool) -> bool:
        """Whether a step that may be unwanted is harmless: it leaves no trace, and it indexes past no table."""
        step = self._step
        if self._cache is None or step is None or step.inputs.ropes or self._expects_changes:
            return False
        if is_cache_kept and not self._cache.can_undo:
            return False
        return not step.looks_up_positions or (most_positions is not None and position < most_positions)

    @property
    def state(self) -> Tensor:
        assert self._step
        return self._step.inputs.state

    def __call__(self, **arguments: Any) -> Any:
        logits = None if self._is_given_up else self._attempt(functools.partial(self._first_or_next, arguments))
        if logits is None:
            return self._model(**arguments)
        assert self._cache
        self._cache.show()
        outputs: dict[str, Any] = {"logits": logits, CACHE_NAME: self._cache.stock}
        return CausalLMOutputWithPast(**outputs)

    def advance(self) -> Tensor | None:
        """Returns the logits, or None if the steps are eager from here on."""
        return self._attempt(self._run_checked)

    def show_cache(self) -> None:
        """Brings the stock cache up to date, before the user's code can look at it."""
        if self._cache and self._expects_changes:
            self._cache.show()

    def undo(self) -> None:
        assert self._cache
        self._cache.length -= 1

    def close(self) -> None:
        if self._step and self._step.awaits_capture and self._kept.steps.get(self._key) is self._step:
            del self._kept.steps[self._key]  # since it holds weights
        if cache := self._cache:
            self._cache = None
            cache.release()
            if self.state.is_cuda:  # the next call may use the graph from another stream
                torch.cuda.current_stream(self.state.device).synchronize()

    def _attempt(self, run: Callable[[], Tensor]) -> Tensor | None:
        try:
            logits = run()
            if explain.watching and self._step:
                explain.replayed(self._step.ops)
            return logits
        except torch.OutOfMemoryError:
            stay_eager("the GPU ran out of memory for it")
            self._kept.steps, self._kept.capturer = {}, None
        except (NoGraph, JitKernelError) as error:
            stay_eager(error)
        self._is_given_up = True
        self.close()
        self._step = None
        return None

    def _first_or_next(self, arguments: Mapping[str, Any]) -> Tensor:
        arguments = _without_leftovers(arguments)
        stock, tokens = arguments.get(CACHE_NAME), arguments.get("input_ids")
        if stock is None or not isinstance(tokens, Tensor):
            raise NoGraph("a step takes no cache, or no tokens")
        length = length_of(stock)
        pads = _left_padding(arguments.get("attention_mask") if length else None, len(tokens), length + 1)
        cache = self._cache or self._begin(arguments)
        assert self._step
        if not cache.is_view_of(stock) or _outline(arguments) != self._outline:
            raise NoGraph("the cache or the inputs changed between two steps")
        if pads != self._pads:
            self._step.inputs.pads.copy_(torch.tensor(pads, device="cpu"))
            self._pads = pads
        self.state[sample.TOKENS] = tokens[:, 0]
        if (positions := arguments.get("position_ids")) is not None:
            if self._step.inputs.axes is not None:
                self._step.inputs.axes.copy_(positions - positions[0])
                positions = positions[0]
            self.state[sample.POSITIONS] = positions[:, 0]
        self.state[sample.LENGTHS] = cache.length
        return self._run_checked()

    def _run_checked(self) -> Tensor:
        """If the user's code has run since the last step, the whole model is checked while the GPU takes this one."""
        watch, step, cache = self._watch, self._step, self._cache
        assert step and cache
        if not watch:
            return self._run()
        if not cache.is_view_of(cache.stock):
            raise NoGraph("the cache changed between two steps")
        if watch.has_same_memory():
            logits = self._run() if cache.can_undo and not step.inputs.ropes else None  # an eager RoPE has state too
            if watch.is_unchanged() and step.code.is_unchanged():
                return self._run() if logits is None else logits
            if logits is not None:
                self.undo()
        raise NoGraph("the model changed between two steps")

    def _begin(self, arguments: Mapping[str, Any]) -> HeldCache:
        key, kept = _key_of(arguments), self._kept
        model = guards.ModelFingerprint(self._model)
        key += tuple(each.training for each in model.modules)  # so that a trainer's switches record nothing anew
        self._weights = [each.untyped_storage() for each in model.tensors]
        if model.values != kept.fingerprint:
            kept.fingerprint, kept.steps, kept.capturer = model.values, {}, None
        step = kept.steps.pop(key, None)
        if step is None or not step.code.is_unchanged():
            step = self._record(arguments, model)
        most = MOST_RECURRENT_STEPS if isinstance(step, RecordedStep) and step.inputs.recurrent else MOST_STEPS
        kept.steps = dict([*kept.steps.items(), (key, step)][-most:])
        if isinstance(step, Refusal):
            raise NoGraph(step.why)
        self._step, self._key, self._outline = step, key, _outline(arguments)
        self._watch = guards.Watch(model) if self._expects_changes else None
        self._cache = HeldCache(arguments[CACHE_NAME], step.inputs, self._most_steps)
        return self._cache

    def _record(self, arguments: Mapping[str, Any], model: guards.ModelFingerprint) -> RecordedStep | Refusal:
        cache = arguments[CACHE_NAME]
        code = guards.CodeGuard(model.modules, [cache, *cache.layers])

        def record_and_fuse() -> RecordedStep:
            return RecordedStep(*record(self._model, CACHE_NAME, arguments, model.tensors, code), code)

        try:
            return run_apart(record_and_fuse, arguments["input_ids"].device)
        except PassingFailure:
            raise
        except NoGraph as why:
            return Refusal(str(why), code)

    def _run(self) -> Tensor:
        step, cache = self._step, self._cache
        assert step and cache
        cache.prepare(self._expects_changes)
        for rope in step.inputs.ropes:
            angles = self._model.get_submodule(rope.path)(
                rope.like, self.state[sample.POSITIONS, :, None], *rope.args, **rope.kwargs
            )
            for output, each in zip(rope.outputs, angles, strict=True):
                output.copy_(each)
        try:
            step.run(cache, self._kept)
        except (NoGraph, RuntimeError, ValueError) as error:
            if isinstance(error, (torch.OutOfMemoryError, JitKernelError, PassingFailure)) or not step.awaits_capture:
                raise
            self._kept.steps[self._key] = refusal = Refusal(f"its capture failed ({error})", step.code)
            raise NoGraph(refusal.why) from None
        return step.logits


def _outline(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what must stay the same from step to step."""
    shapes = {name: value.shape for name, value in arguments.items() if isinstance(value, Tensor)}
    return {**arguments, **shapes, "attention_mask": arguments.get("attention_mask") is None}
