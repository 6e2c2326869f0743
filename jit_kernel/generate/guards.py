"""All that a recorded step took for granted, so that any change to it is noticed."""

import contextlib
import dataclasses
import gc
import itertools
import operator
import re
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..torch_bridge import torch_internals
from .tape import NoGraph, Recorder

# Their code has no effect that a step would miss. Anyone else's must run at every step.
_LIBRARIES = {"transformers", "peft", "torch", "jit_kernel", "huggingface_hub", "kernels", *sys.stdlib_module_names}
_LIBRARIES.add("bitsandbytes")  # of whose ops the recorder takes only some
_OF_ACCELERATE = "accelerate.utils.operations"  # which has the wrapper that `prepare` puts around a forward
# transformers leaves the first once hidden states were asked for, and the second after gradient checkpointing.
_HARMLESS_HOOKS = re.compile(
    r"transformers\.utils\.output_capturing .*|transformers\.modeling_utils .*\.make_inputs_require_grads"
)
# What a prefill leaves in a module. A recording gets a stand-in that cannot be used.
OF_THE_PROMPT = frozenset({"rope_deltas"})
_OUR_FOLDER = f"{Path(__file__).parents[1]}/"
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_TENSORS = (Tensor, nn.Parameter)
_HEAP_TYPE = 1 << 9  # the flag of a class that Python code can change
_FOR_TRAINING = {"_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"}
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"generation_config"} | _FOR_TRAINING | OF_THE_PROMPT


def is_library(code: CodeType, scope: Mapping[str, Any]) -> bool:
    home = str(scope.get("__name__")).partition(".")[0]
    return (
        home in _LIBRARIES
        or scope.get("__name__") == _OF_ACCELERATE
        or home.startswith("namedtuple_")
        or code.co_filename.startswith(_OUR_FOLDER)
    )


def _is_stock_function(value: Any, owner: type) -> bool:
    """Whether it is the function that its class was written with, inside no wrapper but a library's."""
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    while isinstance(value, FunctionType) and is_library(value.__code__, value.__globals__):
        if not hasattr(value, "__wrapped__"):
            return value.__qualname__.startswith(f"{owner.__qualname__}.")
        value = value.__wrapped__
    return False


def replaced_method(owner: object, names: tuple[str, ...] | None = None) -> str | None:
    """Names a method that someone has replaced on an object for which we stand in, or on its class.

    With `names`, only those methods count.
    """
    classes = [kind for kind in type(owner).__mro__ if kind.__module__.startswith("transformers.")]
    for kind in classes:
        members = vars(kind)
        for name in names or members:
            value = members.get(name)
            if not (callable(value) or isinstance(value, (property, classmethod))) or isinstance(value, type):
                continue
            if name in getattr(owner, "__dict__", ()) or not _is_stock_function(value, kind):
                return f"{kind.__name__}.{name}"
    return None


def is_eager_rope(module: nn.Module) -> bool:
    kind = str(vars(module).get("rope_type"))
    return "dynamic" in kind or "longrope" in kind


class ModelFingerprint:
    """A model's structure, its attributes and the addresses of its tensors. `values` keeps none of them alive."""

    def __init__(self, model: nn.Module) -> None:
        self.values: list[Any] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.containers: list[Any] = []  # each dict, list and set that `values` was read from
        self._seen: set[int] = set()
        self._add_module(model)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelFingerprint) and self.values == other.values

    def _add_module(self, module: nn.Module) -> None:
        state, values = vars(module), self.values
        self.modules.append(module)
        values += type(module), id(type(module))
        if "_hf_hook" in state:
            raise NoGraph(
                "accelerate moves its tensors between devices, as for a device_map over several or offloading"
            )
        if torch_internals.is_watched(module) and (why := _why_watched(module)):
            raise NoGraph(why)
        if "rope_type" in state and is_eager_rope(module):
            return
        self.containers += torch_internals.tables_of(module)
        for name in state.keys() - _BOOKKEEPING:
            values.append(name)
            self._add(state[name])
        for held in (torch_internals.parameters_of(module), torch_internals.buffers_of(module)):
            for name, tensor in held.items():
                values.append(name)
                self._add(tensor)
        for name, child in torch_internals.children_of(module).items():
            values.append(name)
            if child is None:
                values.append(None)
            else:
                self._add_module(child)
        values.append(...)

    def _add(self, value: Any) -> None:
        values, kind = self.values, type(value)
        if kind in _SCALARS:
            values.append(value)
        elif kind in _TENSORS and value.layout == torch.strided:
            self.tensors.append(value)
            values += value.data_ptr(), value.dtype, value.shape, value.stride()
        elif (kind.__module__, kind.__name__) == ("bitsandbytes.nn.modules", "Params4bit"):
            self._add(value.as_subclass(Tensor))
            self._add(value.quant_state)
        elif isinstance(value, Tensor):
            raise NoGraph(f"it has weights of the class {kind.__name__}")
        elif isinstance(value, (dict, list, tuple, set, frozenset)):
            values.append(len(value))
            if not isinstance(value, (tuple, frozenset)):
                self.containers.append(value)
            for item in itertools.chain(value, value.values() if isinstance(value, dict) else ()):
                self._add(item)
        elif isinstance(value, MethodType):
            values += value.__func__, id(value.__self__)
        elif id(value) in self._seen:
            values.append(id(value))
        elif hasattr(value, "__dict__") and (
            isinstance(value, transformers.PreTrainedConfig)
            or dataclasses.is_dataclass(kind)
            or kind.__name__ == "QuantState"
        ):
            self._seen.add(id(value))
            self._add(vars(value))
        else:
            values += id(value), weakref.ref(value) if kind.__weakrefoffset__ else kind


def _is_accelerates(forward: Any, module: nn.Module) -> bool:
    """Whether it is the class's own forward under autocast, with its results in float32."""
    if not (isinstance(forward, MethodType) and forward.__self__ is module):
        return False
    converts = getattr(forward, "__wrapped__", None)
    casts = getattr(converts, "model_forward", None)
    homes = [getattr(each, "__globals__", {}).get("__name__") for each in (forward, casts)]
    return homes == [_OF_ACCELERATE, "torch.amp.autocast_mode"] and casts.__wrapped__ is type(module).forward  # type: ignore[union-attr]


def _why_watched(module: nn.Module) -> str | None:
    names = (
        f"{getattr(each, '__module__', '')} {getattr(each, '__qualname__', '')}"
        for each in torch_internals.hooks_of(module)
    )
    if not all(map(_HARMLESS_HOOKS.fullmatch, names)):
        return f"{type(module).__name__} has a hook"
    forward = vars(module).get("forward")
    is_ours = getattr(getattr(forward, "func", None), "__module__", "").startswith(__package__)
    if (forward and not (is_ours or _is_accelerates(forward, module))) or torch_internals.is_compiled(module):
        return f"{type(module).__name__} is compiled, or has a replaced forward"
    return None


class Watch:
    """Tells in a fraction of a millisecond whether a new fingerprint could differ. It keeps the model's parts alive."""

    def __init__(self, model: ModelFingerprint) -> None:
        containers = [*model.containers, *torch_internals.global_hook_tables()]
        self._empty = [each for each in containers if not each]  # which are most, and quicker to check apart
        self._containers = [each for each in containers if each]
        self._copies = [
            next(kind for kind in (dict, list, set) if isinstance(each, kind))(each) for each in self._containers
        ]
        self._modules, self._tensors = model.modules, model.tensors
        self._addresses, self._kinds = self._read_addresses(), self._read_kinds()

    def _read_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))

    def _read_kinds(self) -> list[Any]:
        readers = (operator.attrgetter("dtype"), Tensor.size, Tensor.stride)
        return [list(map(id, map(type, self._modules))), *(list(map(read, self._tensors)) for read in readers)]

    def has_same_memory(self) -> bool:
        return self._read_addresses() == self._addresses

    def is_unchanged(self) -> bool:
        """Equality tries identity first. Where that fails, an equal value does as well as the old one."""
        try:
            return not any(self._empty) and self._containers == self._copies and self._read_kinds() == self._kinds
        except (RuntimeError, TypeError, ValueError):  # a tensor was replaced, and two cannot be compared so
            return False


def _names_in(waiting: list[Any]) -> set[str]:
    """Returns every name in these functions and code objects, and in the functions that they wrap."""
    names: set[str] = set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, (staticmethod, classmethod, property)):
            waiting.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType):
            waiting += value.__code__, vars(value).get("__wrapped__")
        elif isinstance(value, CodeType):
            waiting += (each for each in value.co_consts if isinstance(each, CodeType))
            names.update(each for each in (*value.co_names, *value.co_consts) if isinstance(each, str))
    return names


def _is_outside_the_step(frame: FrameType) -> bool:
    """A library's warning goes to the program's own log handlers, and its late import to the program's finders."""
    callers = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
    return any(name in ("logging", "importlib._bootstrap") for name in callers)


class CodeGuard:
    """The functions that a recording could reach: those of the model's classes, and of each Python module that ran."""

    def __init__(self, modules: list[nn.Module], stood_in_for: list[object]) -> None:
        kinds = (Tensor, *map(type, modules), *map(type, stood_in_for))
        classes = {id(kind): kind for each in kinds for kind in each.__mro__}.values()
        homes = [torch, nn.functional, *(sys.modules.get(kind.__module__) for kind in classes)]
        registries = (
            transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS,
            transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS,
        )
        self._tables: list[Any] = [vars(kind) for kind in classes if kind.__flags__ & _HEAP_TYPE]
        self._tables += (table for each in registries for table in (each._global_mapping, each._local_mapping))
        self._copies = list(map(dict, self._tables))
        self._scopes = {id(vars(home)): vars(home) for home in homes if home}
        self._functions: list[tuple[dict[str, Any], Any, Any]] = []  # a scope, a getter, and what that gave

    @contextlib.contextmanager
    def noting(self, recorder: Recorder) -> Iterator[None]:
        """Refuses a function that is no library's before it starts."""
        is_collecting = False

        # A collection runs anyone's callbacks and finalizers, between these two.
        def before_others(phase: str, info: object) -> None:
            nonlocal is_collecting
            is_collecting = True

        def after_others(phase: str, info: object) -> None:
            nonlocal is_collecting
            is_collecting = phase == "start"

        def on_call(frame: FrameType, event: str, argument: object) -> None:
            scope = frame.f_globals
            if is_collecting:
                return
            codes[id(frame.f_code)] = frame.f_code
            if id(scope) in allowed:
                return
            if is_library(frame.f_code, scope):
                allowed[id(scope)] = scope
            elif not _is_outside_the_step(frame):
                recorder.refuse(f"a step runs {scope.get('__name__')}.{frame.f_code.co_name}")

        allowed: dict[int, dict[str, Any]] = {}
        codes: dict[int, CodeType] = {}
        tracer = sys.gettrace()
        gc.callbacks[:] = [before_others, *gc.callbacks, after_others]
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            gc.callbacks.remove(before_others)
            gc.callbacks.remove(after_others)
            self._note_functions(allowed, codes.values())

    def _note_functions(self, scopes: dict[int, dict[str, Any]], codes: Iterable[CodeType]) -> None:
        # A fusion stands in for code of the model's own modules, so all of it counts, whether or not it ran.
        # Of the thousands of other functions, only those count that some of this code names.
        own = {key: scope for key, scope in self._scopes.items() if scope["__name__"].partition(".")[0] != "torch"}
        named = _names_in([*codes, *(value for scope in (*self._tables, *own.values()) for value in scope.values())])
        for key, scope in (self._scopes | scopes).items():
            values = {name: value for name, value in list(scope.items()) if key in own or name in named}
            names = [name for name, value in values.items() if callable(value) and not isinstance(value, nn.Module)]
            if names:
                getter = operator.itemgetter(*names)
                self._functions.append((scope, getter, getter(scope)))

    def is_unchanged(self) -> bool:
        try:
            return self._tables == self._copies and all(get(scope) == was for scope, get, was in self._functions)
        except (KeyError, RuntimeError, TypeError, ValueError):  # one is gone, or cannot be compared with its successor
            return False
