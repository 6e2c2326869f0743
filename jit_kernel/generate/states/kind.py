"""What each kind of state must offer, and the tensors through which the host steers a recorded step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

ENDLESS = 2**30  # the window of a layer that attends to all tokens

Layers = Mapping[int, Any]  # of transformers' cache, by index
Slot = tuple[int, str, Any]  # where a layer holds a tensor: its index, an attribute, and a key in that or None


class EagerRope(NamedTuple):
    """A RoPE module whose frequencies depend on the length. It runs ahead of each replay, and fills `outputs`."""

    path: str
    like: Tensor  # its first argument, of which it reads the dtype and the device
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Tensor, ...]


@dataclass
class Inputs:
    state: Tensor  # as the sampler has it: tokens, statuses, positions, lengths
    pads: Tensor
    places: Tensor  # of each layer's keys and values
    axes: Tensor | None = None  # where positions have several, how far each is ahead of the first
    windows: dict[int, int] = field(default_factory=dict)  # by layer
    attended: list[int] = field(default_factory=list)  # the layer that each attention reads, in their order
    recurrent: dict[Slot, Tensor] = field(default_factory=dict)
    counters: dict[Slot, int] = field(default_factory=dict)  # what a step adds to each; the host does that
    ropes: list[EagerRope] = field(default_factory=list)
    kept: list[Tensor] = field(default_factory=list)  # what else it reads or writes, apart from the model's tensors


class LayerStates(Protocol):
    """One kind of state in all the layers that have it, during one call. A length counts all tokens so far."""

    can_undo: bool  # whether a step leaves no trace once the length is set back

    def __init__(self, layers: Layers, inputs: Inputs, length: int, most_steps: int) -> None: ...

    @staticmethod
    def key(layer: Any) -> Hashable:
        """Returns all that a recorded step takes as fixed, or None if the layer has no state of this kind."""

    def prepare(self, length: int, may_be_edited: bool) -> None:
        """Runs before each step. `may_be_edited` says that the user's code has seen the layers since `show`."""

    def show(self, length: int) -> None:
        """Makes the layers hold what stock code would have left in them."""

    def is_as_shown(self) -> bool: ...

    def release(self) -> None:
        """Runs after a last `show`, and leaves the layers nothing that is the step's."""
