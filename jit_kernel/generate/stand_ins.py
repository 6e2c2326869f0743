"""What a model is given in place of its cache and its attention while a step is recorded.

Python is frozen in a graph, so none of these tells the model's code how long the text is.
"""

import sys
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor

from .cache import layers_with
from .states import recurrent
from .states.keys_and_values import KeysAndValues
from .states.kind import ENDLESS, Inputs
from .tape import NoGraph, Recorder


class Opaque:
    """Can be passed on, but not used."""

    def __init__(self, what: str, recorder: Recorder) -> None:
        self._what, self._recorder = what, recorder

    def __getattr__(self, *_: object) -> NoReturn:
        self._recorder.refuse(f"the model's own code uses {self._what}")

    __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = __index__ = __getitem__ = __add__ = __radd__ = __getattr__


class Stored(NamedTuple):
    """What a step adds to a layer of the cache."""

    layer: int
    key: Tensor
    value: Tensor


class Cached(Opaque):
    """All keys of a layer, or with `part` 1 all its values. With `expanded_by`, as that MLA module projects them."""

    def __init__(self, stored: Stored, part: int, recorder: Recorder, expanded_by: Any = None) -> None:
        super().__init__(f"the cached {'values' if part else 'keys'}", recorder)
        self.stored, self.part, self.expanded_by = stored, part, expanded_by

    @property
    def device(self) -> torch.device:
        return self.stored.key.device

    def to(self, device: object) -> "Cached":
        return self if device == self.device else self.__getattr__()


class StandInCache(transformers.Cache):
    """Only transformers' mask functions get sizes: those of a made-up text, whose masks show each window."""

    is_compileable = True  # so that a mask is always made, with no look at the padding on the host
    offloading = False

    def __init__(self, real: Any, window: int | None, recorder: Recorder, inputs: Inputs) -> None:
        self._window, self._recorder, self._inputs = window, recorder, inputs
        self._flags = {
            name: list(getattr(real, name, [False] * len(real))) for name in ("is_sliding", "is_linear", "is_dummy")
        }
        self._filled = {index: (each.keys, each.values) for index, each in layers_with(KeysAndValues, real).items()}
        self._stored: list[Stored] = []
        self._length = (window or 2) + 2
        self._padding: Tensor | None = None
        unusable = Opaque("the layers of the cache", recorder)
        twins = {
            at: recurrent.stand_in(at, each, inputs, unusable)
            for at, each in layers_with(recurrent.Recurrent, real).items()
        }
        self.layers = [twins.get(index, unusable) for index in range(len(real))]
        self._outlines = {index: recurrent.outline(twin) for index, twin in twins.items()}
        recorder.give(*inputs.recurrent.values(), writable=True)

    def padding(self, batch: int, device: torch.device) -> Tensor:
        """A 2-D attention mask, with one hole inside any window."""
        self._padding = torch.ones(batch, self._length, dtype=torch.int64, device=device)
        self._padding[-1, -2] = 0
        return self._padding

    def window_of(self, mask: Any) -> int:
        if mask is None and self._padding is None:
            return ENDLESS
        if isinstance(mask, Tensor) and mask.shape[1:] == (1, 1, self._length) and not self._recorder.varies(mask):
            rows = mask[:, 0, 0].cpu()
            is_seen = rows if rows.dtype == torch.bool else rows == 0
            is_clear = rows.dtype == torch.bool or bool((is_seen | (rows <= torch.finfo(rows.dtype).min)).all())
            unpadded = torch.ones_like(is_seen) if self._padding is None else self._padding.cpu().bool()
            for window in (ENDLESS, self._window or ENDLESS):
                if is_clear and torch.equal(
                    is_seen, unpadded & (torch.arange(self._length, device="cpu") >= self._length - window)
                ):
                    return window
        self._recorder.refuse("its attention mask is not just causal, with padding and a sliding window")

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        for new, old in zip((key_states, value_states), self._filled.get(layer_idx, (None, None)), strict=True):
            if old is None or (new.dtype, new.shape) != (old.dtype, (*old.shape[:2], 1, old.shape[3])):
                self._recorder.refuse("its cache holds other heads than a step stores")
        self._stored.append(stored := Stored(layer_idx, key_states, value_states))
        return Cached(stored, 0, self._recorder), Cached(stored, 1, self._recorder)

    def _for_masks(self, answer: Any) -> Any:
        is_for_mask = sys._getframe(2).f_globals["__name__"] == "transformers.masking_utils"
        return answer if is_for_mask else Opaque("the length of the cache", self._recorder)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_masks(self._length - 1)

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_masks((self._length, 0))

    def require_complete(self) -> None:
        if (
            sorted(each.layer for each in self._stored) != list(self._filled)
            or self._inputs.windows.keys() != self._filled.keys()
        ):
            raise NoGraph("not each layer of its cache is stored once and attended to")
        if [recurrent.outline(self.layers[index]) for index in self._outlines] != list(self._outlines.values()):
            raise NoGraph("its forward replaces the state in a layer of its cache")

    @property
    def is_sliding(self) -> list[bool]:
        return self._flags["is_sliding"]

    @property
    def is_linear(self) -> list[bool]:
        return self._flags["is_linear"]

    @property
    def is_dummy(self) -> list[bool]:
        return self._flags["is_dummy"]
