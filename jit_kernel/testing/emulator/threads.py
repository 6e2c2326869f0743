"""Threads that are at one place in one call, and the registers of that call."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from .floats import Array

if TYPE_CHECKING:
    from .frames import Frame
    from .machine import Machine


_SET_BITS = np.array([bin(byte).count("1") for byte in range(256)], np.uint8)


def popcount(x: Array) -> Array:
    return _SET_BITS[np.ascontiguousarray(x).view(np.uint8)].reshape(len(x), -1).sum(axis=1, dtype=np.int64)


class Threads:
    """A value has an element for each of them, or one for all."""

    __slots__ = ("frame", "ids", "index", "machine", "registers")

    def __init__(self, machine: "Machine", frame: "Frame", ids: Array) -> None:
        """`ids` are their numbers in the batch, in order."""
        self.machine, self.frame, self.ids, self.registers = machine, frame, ids, frame.registers
        self.index: slice | Array | None = ids  # None for the whole batch
        if len(ids) == machine.count:
            self.index = None
        elif ids[-1] - ids[0] + 1 == len(ids):
            self.index = slice(ids[0], ids[-1] + 1)

    def of(self, values: Array) -> Array:
        """Their part of a value of the whole batch."""
        return values if self.index is None or len(values) == 1 else values[self.index]

    def each(self, values: Array) -> Array:
        return values if len(values) == len(self.ids) else np.broadcast_to(values, (len(self.ids), *values.shape[1:]))

    def where(self, chosen: Array | slice) -> "Threads":
        return Threads(self.machine, self.frame, self.ids[chosen])

    def by_value(self, values: Array) -> Iterable[tuple[int, "Threads"]]:
        return ((int(value), self.where(self.each(values) == value)) for value in np.unique(values))

    def get(self, slot: int) -> Array:
        values = self.registers[slot]
        return values if self.index is None or len(values) == 1 else values[self.index]

    def set(self, slot: int, values: Array) -> None:
        """`values` must belong to no other register, since a later write of some threads changes them in place."""
        old = self.registers[slot]
        if self.index is None or (len(values) == 1 and old is self.frame.code.blank_registers[slot]):
            self.registers[slot] = values
            return
        if len(old) == 1:
            old = self.registers[slot] = np.full(self.machine.count, old[0], old.dtype)
        old[self.index] = values


# Runs one instruction. It returns True if it has sent the threads elsewhere.
Step = Callable[[Threads], bool | None]
Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array], None]
