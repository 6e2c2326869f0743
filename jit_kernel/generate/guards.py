"""All that a recorded step took for granted, so that any change to it is noticed."""

import contextlib
import dataclasses
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping
from operator import is_
from pathlib import Path
from types import CodeType, FrameType, MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..torch_bridge import torch_internals
from .tape import NoGraph, Recorder

# Their code has no effect that a step would miss. Anyone else's must run at every step.
_LIBRARIES = {"transformers", "peft", "torch", "jit_kernel", "huggingface_hub", "kernels", *sys.stdlib_module_names}
_OUR_FOLDER = f"{Path(__file__).parents[1]}/"
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_TENSORS = (Tensor, nn.Parameter)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"generation_config"}


def is_library(code: CodeType, scope: Mapping[str, Any]) -> bool:
    home = str(scope.get("__name__")).partition(".")[0]
    return home in _LIBRARIES or home.startswith("namedtuple_") or code.co_filename.startswith(_OUR_FOLDER)


def _is_in_signal_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts."""
    while frame.f_back:
        values = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
        if any(value is frame.f_back for value in values):
            return True
        frame = frame.f_back
    return False


def is_eager_rope(module: nn.Module) -> bool:
    kind = str(vars(module).get("rope_type"))
    return "dynamic" in kind or "longrope" in kind


class Fingerprint:
    """A model's structure, its attributes and the addresses of its tensors. `values` keeps none of them alive."""

    def __init__(self, model: nn.Module) -> None:
        self.values: list[Any] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self._seen: set[int] = set()
        self._add_module(model)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self.values == other.values

    def _add_module(self, module: nn.Module) -> None:
        state, values = vars(module), self.values
        self.modules.append(module)
        values += type(module), id(type(module))
        if torch_internals.is_watched(module) and (why := _why_watched(module)):
            raise NoGraph(why)
        if "rope_type" in state and is_eager_rope(module):
            return
        for name in state.keys() - _BOOKKEEPING:
            values.append(name)
            values.append(value) if type(value := state[name]) in _SCALARS else self._add(value)
        for held in (torch_internals.parameters_of(module), torch_internals.buffers_of(module)):
            for name, tensor in held.items():
                values.append(name)
                self._add(tensor)
        for name, child in torch_internals.children_of(module).items():
            values.append(name)
            values.append(None) if child is None else self._add_module(child)
        values.append(...)

    def _add(self, value: Any) -> None:
        values, kind = self.values, type(value)
        if kind in _SCALARS:
            values.append(value)
        elif kind in _TENSORS and value.layout == torch.strided:
            self.tensors.append(value)
            values += value.data_ptr(), value.dtype, value.shape, value.stride()
        elif isinstance(value, Tensor):
            raise NoGraph(f"it has weights of the class {kind.__name__}")
        elif isinstance(value, (dict, list, tuple, set, frozenset)):
            values.append(len(value))
            for item in itertools.chain(value, value.values() if isinstance(value, dict) else ()):
                self._add(item)
        elif isinstance(value, MethodType):
            values += value.__func__, id(value.__self__)
        elif id(value) in self._seen:
            values.append(id(value))
        elif isinstance(value, transformers.PreTrainedConfig) or (
            dataclasses.is_dataclass(kind) and hasattr(value, "__dict__")
        ):
            self._seen.add(id(value))
            self._add(vars(value))
        else:
            values += id(value), weakref.ref(value) if kind.__weakrefoffset__ else kind


def _why_watched(module: nn.Module) -> str | None:
    """transformers leaves a hook of its own on each layer once hidden states were asked for."""
    hooks = torch_internals.hooks_of(module)
    if not all(getattr(hook, "__module__", None) == "transformers.utils.output_capturing" for hook in hooks):
        return f"{type(module).__name__} has a hook"
    forward = vars(module).get("forward")
    is_ours = getattr(getattr(forward, "func", None), "__module__", "").startswith(__package__)
    if (forward and not is_ours) or torch_internals.is_compiled(module):
        return f"{type(module).__name__} is compiled, or has a replaced forward"
    return None


class Entries:
    """The values in some dicts, by identity."""

    def __init__(self, dicts: list[Mapping[str, Any]]) -> None:
        self._dicts = dicts
        self._values = self._now()

    def _now(self) -> list[Any]:
        return list(itertools.chain.from_iterable([each.values() for each in self._dicts]))

    def are_unchanged(self) -> bool:
        return len(now := self._now()) == len(self._values) and all(map(is_, now, self._values))


class Code:
    """The functions that a recording could reach: those of the model's classes, and of each Python module that ran."""

    def __init__(self, modules: list[nn.Module]) -> None:
        classes = {id(kind): kind for each in (Tensor, *map(type, modules)) for kind in each.__mro__}.values()
        homes = [torch, nn.functional, *(sys.modules.get(kind.__module__) for kind in classes)]
        self._classes = Entries([vars(kind) for kind in classes])
        registries = (
            transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS,
            transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS,
        )
        self._tables = Entries([table for each in registries for table in (each._global_mapping, each._local_mapping)])
        self._scopes = {id(vars(home)): vars(home) for home in homes if home}
        self._holders: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._functions: list[Any] = []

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
            if id(scope := frame.f_globals) in allowed or is_collecting:
                return
            if is_library(frame.f_code, scope):
                allowed[id(scope)] = scope
            elif not _is_in_signal_handler(frame):
                recorder.refuse(f"a step runs {scope.get('__name__')}.{frame.f_code.co_name}")

        allowed: dict[int, dict[str, Any]] = {}
        tracer = sys.gettrace()
        gc.callbacks[:] = [before_others, *gc.callbacks, after_others]
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            gc.callbacks.remove(before_others)
            gc.callbacks.remove(after_others)
            self._note_functions(allowed)

    def _note_functions(self, scopes: dict[int, dict[str, Any]]) -> None:
        for scope in (self._scopes | scopes).values():
            for name, value in list(scope.items()):
                if callable(value) and not isinstance(value, nn.Module):
                    self._holders.append(scope)
                    self._names.append(name)
                    self._functions.append(value)

    def is_unchanged(self) -> bool:
        now = map(dict.get, self._holders, self._names)
        return self._classes.are_unchanged() and self._tables.are_unchanged() and all(map(is_, now, self._functions))
