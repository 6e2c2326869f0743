"""A cache of transformers, while recorded steps append to it in place."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from .guards import replaced_method
from .stand_ins import ENDLESS
from .tape import NoGraph

_LEAST_SPARE = 256  # slots


def require_plain(cache: Any) -> None:
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        raise NoGraph(
            f"its cache is {'an offloaded one' if getattr(cache, 'offloading', False) else f'a {type(cache).__name__}'}"
        )
    for layer in cache.layers:
        if type(layer) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            raise NoGraph(f"its cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise NoGraph("its cache is to be rolled back")
    # Layers that look alike need one look between them.
    for each in (cache, *{(type(layer), *vars(layer)): layer for layer in cache.layers}.values()):
        if name := replaced_method(each):
            raise NoGraph(f"{name} is replaced")


def require_filled(cache: Any) -> None:
    require_plain(cache)
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if len(lengths) != 1 or 0 in lengths:
        raise NoGraph("the layers of its cache are not all filled alike")
    if any(layer.keys.dim() != 4 or layer.keys.shape != layer.values.shape for layer in cache.layers):
        raise NoGraph("its cache holds keys and values of different shapes")


class GrowingCache:
    """Moves each layer's keys and values into memory with spare slots, and leaves the layer views of that."""

    def __init__(self, cache: Any, windows: Mapping[int, int], places: Tensor, most_steps: int) -> None:
        self.stock, self.length = cache, cache.get_seq_length()
        self._windows, self._places, self._end = windows, places, self.length + most_steps
        self.memory: dict[int, Tensor] = {}
        self._firsts: dict[int, int] = {}  # the token in a layer's first slot
        self._views, self._was = self._held(), self._outline()
        self._full_at = self._shown_length = self.length
        for index, layer in enumerate(cache.layers):
            if getattr(layer, "sliding_window", ENDLESS) not in (ENDLESS, windows[index]) or windows[index] < 2:
                raise NoGraph("its cache and its masks have different windows")
            if layer.keys.shape[2] < min(self.length, windows[index] - 1):
                raise NoGraph("its cache lacks tokens of the window")

    def make_room(self) -> None:
        """Makes room for one more token."""
        if self.length < self._full_at:
            return
        self.update_views()
        self._views = []  # so that a layer's old memory goes as soon as it is copied
        spare, places = min(max(_LEAST_SPARE, self.length // 8), max(self._end - self.length, 1)), []
        for index, layer in enumerate(self.stock.layers):
            batch, heads, held, head_dim = layer.keys.shape
            memory = layer.keys.new_empty(2, batch, heads, held + spare, head_dim)
            keys, values = memory.narrow(3, 0, held).unbind()
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
            self.memory[index], self._firsts[index] = memory, self.length - held
            places.append((memory.data_ptr(), held + spare, self.length - held, self._windows[index]))
        self._places.copy_(torch.tensor(places, device="cpu"))
        self._full_at, self._views = self.length + spare, self._held()

    def update_views(self) -> None:
        """Makes the stock cache hold what stock code would have left in it. With a streamer it runs at each step."""
        for index, memory in self.memory.items():
            layer, end = self.stock.layers[index], self.length - self._firsts[index]
            start = max(0, end - getattr(layer, "sliding_window", ENDLESS) + 1)
            _, batch, heads, _, head_dim = memory.shape
            to_values, *strides = memory.stride()
            shape = (
                batch,
                heads,
                end - start,
                head_dim,
            )
            layer.keys = memory.as_strided(shape, strides, start * head_dim)
            layer.values = memory.as_strided(shape, strides, start * head_dim + to_values)
            if layer.is_sliding:
                layer.cumulative_length = self.length
        self._views, self._was, self._shown_length = self._held(), self._outline(), self.length

    def _outline(self) -> list[Any]:
        """Lists the layers and the attributes that they have, among which a replaced method would show."""
        return [len(vars(self.stock)), *self.stock.layers, *(len(vars(layer)) for layer in self.stock.layers)]

    def _held(self) -> list[Tensor]:
        return [each for layer in self.stock.layers for each in (layer.keys, layer.values)]

    def is_view_of(self, cache: Any) -> bool:
        """Whether that is the stock cache, and nothing has changed it since `update_views`."""
        return (
            cache is self.stock and all(map(operator.is_, self._held(), self._views)) and self._outline() == self._was
        )

    def release(self) -> None:
        """The caller may keep the cache, so it gets dense tensors with no spare slots."""
        if self._shown_length != self.length:
            self.update_views()
        self._views = []
        for index in list(self.memory):
            layer = self.stock.layers[index]
            if layer.keys.untyped_storage() is self.memory.pop(index).untyped_storage():
                layer.keys, layer.values = (
                    each.clone(memory_format=torch.contiguous_format) for each in (layer.keys, layer.values)
                )
