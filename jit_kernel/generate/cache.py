"""A cache of transformers, while recorded steps update it in place."""

from collections.abc import Hashable
from typing import Any

from transformers import cache_utils

from .guards import replaced_method
from .states.keys_and_values import KeysAndValues
from .states.kind import Inputs, Layers, LayerStates
from .states.recurrent import Recurrent
from .tape import NoGraph

_KINDS: tuple[type[LayerStates], ...] = (KeysAndValues, Recurrent)
_KNOWN_LAYERS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)


def require_plain(cache: Any) -> None:
    if type(cache) is not cache_utils.DynamicCache:
        raise NoGraph(f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise NoGraph("its cache is an offloaded one")
    for layer in cache.layers:
        name = type(layer).__name__
        if name not in _KNOWN_LAYERS or type(layer) is not getattr(cache_utils, name, None):
            raise NoGraph(f"its cache has a {name}")
        if getattr(layer, "record_past", False):
            raise NoGraph("its cache is to be rolled back")
    # Layers that look alike need one look between them.
    for each in (cache, *{(type(layer), *vars(layer)): layer for layer in cache.layers}.values()):
        if method := replaced_method(each):
            raise NoGraph(f"{method} is replaced")


def layers_with(kind: type[LayerStates], cache: Any) -> Layers:
    return {index: layer for index, layer in enumerate(cache.layers) if kind.key(layer) is not None}


def key_of(cache: Any) -> Hashable:
    """Returns all of a cache that a recorded step takes as fixed."""
    require_plain(cache)
    if not any(layers_with(kind, cache) for kind in _KINDS):
        raise NoGraph("its cache is empty")
    return tuple(kind.key(layer) for layer in cache.layers for kind in _KINDS)


def length_of(cache: Any) -> int:
    """Returns 0 if no layer attends, since nothing then depends on it."""
    attending = (each for each in cache.layers if isinstance(each, cache_utils.DynamicLayer))
    return next(filter(None, (layer.get_seq_length() for layer in attending)), 0)


class HeldCache:
    def __init__(self, cache: Any, inputs: Inputs, most_steps: int) -> None:
        self.stock, self.length = cache, length_of(cache)
        found = {kind: layers_with(kind, cache) for kind in _KINDS}
        self._states = {kind: kind(layers, inputs, self.length, most_steps) for kind, layers in found.items() if layers}
        self.can_undo = all(kind.can_undo for kind in self._states)
        self._was, self._shown_length = self._outline(), self.length

    def memory_of_layer(self, index: int) -> Any:
        return self._states[KeysAndValues].memory[index]  # type: ignore[attr-defined]

    def prepare(self, may_be_edited: bool) -> None:
        for each in self._states.values():
            each.prepare(self.length, may_be_edited)

    def reload(self) -> None:
        """Takes back a first step, before anything of it was shown."""
        self.prepare(may_be_edited=True)

    def show(self) -> None:
        """Makes the stock cache hold what stock code would have left in it."""
        for each in self._states.values():
            each.show(self.length)
        self._was, self._shown_length = self._outline(), self.length

    def _outline(self) -> list[Any]:
        """Lists the layers and the attributes that they have, among which a replaced method would show."""
        return [len(vars(self.stock)), *self.stock.layers, *(len(vars(layer)) for layer in self.stock.layers)]

    def is_view_of(self, cache: Any) -> bool:
        """Whether that is the stock cache, and nothing has changed it since `show`."""
        is_same = cache is self.stock and self._outline() == self._was
        return is_same and all(each.is_as_shown() for each in self._states.values())

    def release(self) -> None:
        if self._shown_length != self.length:
            self.show()
        for each in self._states.values():
            each.release()
