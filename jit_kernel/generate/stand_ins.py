"""What a model is given in place of its cache and its attention while a step is recorded.

Python is frozen in a graph, so none of these tells the model's code how long the text is.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor

from ..patching.recognition.trial import agree, random
from ..torch_bridge import torch_internals
from .tape import NoGraph, Recorder

ENDLESS = 2**30  # the window of a layer that attends to all tokens


class Opaque:
    """Can be passed on, but not used."""

    def __init__(self, what: str, recorder: Recorder) -> None:
        self._what, self._recorder = what, recorder

    def __getattr__(self, *_: object) -> NoReturn:
        self._recorder.refuse(f"the model's own code uses {self._what}")

    __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = __index__ = __getitem__ = __add__ = __radd__ = __getattr__


class Stored(NamedTuple):
    layer: int
    key: Tensor
    value: Tensor
    marks: tuple[Opaque, Opaque]  # which `update` returned for them


class StandInCache(transformers.Cache):
    """Only transformers' mask functions get sizes: those of a made-up text, whose masks show each window."""

    is_compileable = True  # so that a mask is always made, with no look at the padding on the host
    offloading = False

    def __init__(self, real: Any, window: int | None, recorder: Recorder) -> None:
        self.stored: list[Stored] = []
        self._is_sliding, self._window, self._recorder = list(real.is_sliding), window, recorder
        self._length = (window or 2) + 2
        self._padding: Tensor | None = None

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
        marks = Opaque("the cached keys", self._recorder), Opaque("the cached values", self._recorder)
        self.stored.append(Stored(layer_idx, key_states, value_states, marks))
        return marks

    def _for_masks(self, answer: Any) -> Any:
        is_for_mask = sys._getframe(2).f_globals["__name__"] == "transformers.masking_utils"
        return answer if is_for_mask else Opaque("the length of the cache", self._recorder)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_masks(self._length - 1)

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_masks((self._length, 0))

    def __len__(self) -> int:
        return len(self._is_sliding)

    @property
    def is_sliding(self) -> list[bool]:
        return self._is_sliding

    @property
    def is_linear(self) -> list[bool]:
        return [False] * len(self)

    is_dummy = is_linear

    @property
    def layers(self) -> NoReturn:  # type: ignore[override]
        self._recorder.refuse("the model's own code reads the layers of the cache")


def scale_and_softcap(
    function: Callable[..., Any], module: Any, heads: int, kv_heads: int, head_dim: int, options: dict[str, Any]
) -> tuple[float, float]:
    """By a trial of the model's attention function on the CPU, since one may ignore an option or have sinks."""
    scale, softcap = options.get("scaling") or head_dim**-0.5, options.get("softcap") or 0.0
    sizes = torch.logspace(0, 2, heads, device="cpu")[:, None, None] / (scale * head_dim**0.5)  # up to past any cap
    key, value = random(2, 1, kv_heads, 6, head_dim)
    query = random(1, heads, 1, head_dim, seed=1) * sizes
    without_tensors = torch_internals.twin_of(module, type(module), {})
    try:
        got = function(without_tensors, query, key, value, None, **options)[0]
    except AttributeError as error:
        raise NoGraph(f"its attention has weights of its own, `{error.name}`") from None
    key, value = (each.repeat_interleave(heads // kv_heads, 1) for each in (key, value))
    scores = query @ key.mT * scale
    for cap in dict.fromkeys((softcap, 0.0)):
        wanted = ((scores / cap).tanh() * cap if cap else scores).softmax(-1) @ value
        if agree(got.half(), wanted.transpose(1, 2).half()):
            return float(scale), float(cap)
    raise NoGraph(f"{function.__name__} is no plain attention")
