"""State of a fixed size, as linear attention and convolutions have it.

A recorded step has a copy of its own, which it updates by the model's code. That is filled from the layers and written
back in place, as stock code writes it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...torch_bridge import torch_internals
from .kind import Inputs, Layers, Slot

_TABLES = ("conv_states", "recurrent_states")
_OF_ATTENTION = ("keys", "values", "cumulative_length", "_sliding_window_tensor")


def _items(layer: Any) -> Iterator[tuple[str, Any, Any]]:
    for name, value in vars(layer).items():
        if name not in _OF_ATTENTION:
            yield from ((name, *each) for each in value.items()) if type(value) is dict else [(name, None, value)]


def outline(layer: Any) -> list[Any]:
    """Changes with anything in the layer but the values in its tensors. The caller keeps those tensors alive."""
    return [(name, key, id(value) if isinstance(value, Tensor) else value) for name, key, value in _items(layer)]


def _at(layers: Layers, slot: Slot) -> Tensor:
    index, name, key = slot
    return getattr(layers[index], name) if key is None else getattr(layers[index], name)[key]


def stand_in(index: int, layer: Any, inputs: Inputs, unusable: object) -> Any:
    """Returns a copy of the layer for a recording, whose tensors become the step's own."""
    twin = object.__new__(type(layer))  # `copy` would add a cache to the class, which reads as a change of the model
    vars(twin).update({name: dict(value) if type(value) is dict else value for name, value in vars(layer).items()})
    vars(twin).update(dict.fromkeys(vars(layer).keys() & _OF_ATTENTION, unusable))
    for name, key, value in _items(layer):
        if isinstance(value, Tensor):
            own = inputs.recurrent[index, name, key] = value.clone(memory_format=torch.contiguous_format)
            (vars(twin) if key is None else getattr(twin, name))[name if key is None else key] = own
    return twin


def has_tables(layer: Any) -> bool:
    return all(type(getattr(layer, name, None)) is dict for name in _TABLES)


class Recurrent:
    can_undo = False

    def __init__(self, layers: Layers, inputs: Inputs, length: int, most_steps: int) -> None:
        self._layers, self._outlines = layers, list(map(outline, layers.values()))
        self._alive = [list(_items(layer)) for layer in layers.values()]
        by_dtype = defaultdict(list)  # since torch copies a list in one kernel only if it has one dtype
        for slot, own in inputs.recurrent.items():
            by_dtype[own.dtype].append((own, _at(layers, slot)))
        self._groups = [tuple(zip(*pairs, strict=True)) for pairs in by_dtype.values()]
        self._counters, self._amounts = [_at(layers, slot) for slot in inputs.counters], list(inputs.counters.values())
        self._shown_length, self._is_loaded = length, False

    @staticmethod
    def key(layer: Any) -> Hashable:
        if not has_tables(layer):
            return None
        return tuple(
            (name, key, (value.dtype, value.device, value.shape) if isinstance(value, Tensor) else value)
            for name, key, value in _items(layer)
        )

    def prepare(self, length: int, may_be_edited: bool) -> None:
        if not self._is_loaded or (may_be_edited and self._shown_length == length):
            for own, theirs in self._groups:
                torch_internals.copy_all(own, theirs)
            self._is_loaded = True

    def show(self, length: int) -> None:
        if steps := length - self._shown_length:
            for own, theirs in self._groups:
                torch_internals.copy_all(theirs, own)
            if self._counters:
                torch_internals.add_to_all(self._counters, [steps * each for each in self._amounts])
            self._shown_length = length

    def is_as_shown(self) -> bool:
        return list(map(outline, self._layers.values())) == self._outlines

    def release(self) -> None:
        pass
