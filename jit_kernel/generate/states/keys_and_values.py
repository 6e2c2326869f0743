"""The keys and values of attention. They move into memory with spare slots, of which the layers keep views."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..tape import NoGraph
from .kind import ENDLESS, Inputs, Layers

_LEAST_SPARE = 256  # slots


class KeysAndValues:
    can_undo = True

    def __init__(self, layers: Layers, inputs: Inputs, length: int, most_steps: int) -> None:
        self._layers, self._windows, self._places = layers, inputs.windows, inputs.places
        self._full_at, self._end = length, length + most_steps
        self.memory: dict[int, Tensor] = {}  # [batch, heads, slots, a key and then its value]
        self._firsts: dict[int, int] = {}  # the token in a layer's first slot
        self._views = self._held()
        for index, layer in layers.items():
            window = self._windows[index]
            if getattr(layer, "sliding_window", ENDLESS) not in (ENDLESS, window) or window < 2:
                raise NoGraph("its cache and its masks have different windows")
            if layer.get_seq_length() != length or layer.keys.shape[2] < min(length, window - 1):
                raise NoGraph("the layers of its cache are not all filled alike")

    @staticmethod
    def key(layer: Any) -> Hashable:
        if getattr(layer, "keys", None) is None or not layer.keys.numel():
            return None
        keys, values = layer.keys, layer.values
        if keys.dim() != 4 or (keys.shape[:-1], keys.dtype) != (values.shape[:-1], values.dtype):
            raise NoGraph("its cache holds keys and values that differ in more than their size")
        return layer.is_sliding, keys.dtype, keys.device, *keys.shape[:2], keys.shape[3], values.shape[3]

    def prepare(self, length: int, may_be_edited: bool) -> None:
        if length < self._full_at:
            return
        self.show(length)
        self._views = []  # so that a layer's old memory goes as soon as it is copied
        spare = min(max(_LEAST_SPARE, length // 8), max(self._end - length, 1))
        places = [(0, 0, 0, 0)] * len(self._places)
        for index, layer in self._layers.items():
            (batch, heads, held, key_dim), value_dim = layer.keys.shape, layer.values.shape[3]
            memory = layer.keys.new_empty(batch, heads, held + spare, key_dim + value_dim)
            keys, values = memory.narrow(2, 0, held).split_with_sizes((key_dim, value_dim), 3)
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
            self.memory[index], self._firsts[index] = memory, length - held
            places[index] = memory.data_ptr(), held + spare, length - held, self._windows[index]
        self._places.copy_(torch.tensor(places, device="cpu"))
        self._full_at, self._views = length + spare, self._held()

    def show(self, length: int) -> None:
        """With a streamer it runs at each step."""
        for index, memory in self.memory.items():
            layer, end = self._layers[index], length - self._firsts[index]
            start = max(0, end - getattr(layer, "sliding_window", ENDLESS) + 1)
            (batch, heads, _, width), strides, key_dim = memory.shape, memory.stride(), layer.keys.shape[3]
            layer.keys = memory.as_strided((batch, heads, end - start, key_dim), strides, start * width)
            layer.values = memory.as_strided(
                (batch, heads, end - start, width - key_dim), strides, start * width + key_dim
            )
            if layer.is_sliding:
                layer.cumulative_length = length
        self._views = self._held()

    def _held(self) -> list[Tensor]:
        return [each for layer in self._layers.values() for each in (layer.keys, layer.values)]

    def is_as_shown(self) -> bool:
        return all(map(operator.is_, self._held(), self._views))

    def release(self) -> None:
        """The caller may keep the cache, so it gets dense tensors with no spare slots."""
        self._views = []
        for index in list(self.memory):
            layer, memory = self._layers[index], self.memory.pop(index).untyped_storage()
            for name in ("keys", "values"):
                if isinstance(held := getattr(layer, name), Tensor) and held.untyped_storage() is memory:
                    setattr(layer, name, held.clone(memory_format=torch.contiguous_format))
