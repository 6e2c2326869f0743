"""Threads that are at one place in one call, and the registers of that call."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from .floats import Array
from .frames import Frame

_SET_BITS = np.array([bin(byte).count("1") for byte in range(256)], np.uint8)


def popcount(x: Array) -> Array:
    return _SET_BITS[np.ascontiguousarray(x).view(np.uint8)].reshape(len(x), -1).sum(axis=1, dtype=np.int64)


class Batch:
    """Some blocks that run together. Their threads are numbered in one row, and arrays give each one's place."""

    def __init__(self, first_block: int, blocks: int, block_size: int, shared_size: int) -> None:
        warps_per_block = -(-block_size // 32)
        self.first_block, self.blocks, self.count = first_block, blocks, blocks * block_size
        self.block_size, self.first_thread = block_size, first_block * block_size
        self.block: Array = np.repeat(np.arange(blocks), block_size)
        self.rank: Array = np.tile(np.arange(block_size), blocks)
        self.lane: Array = self.rank & 31
        self.warps, self.warp = blocks * warps_per_block, self.block * warps_per_block + (self.rank >> 5)
        # This has a mask for each warp.
        self.live_lanes = np.tile(2 ** np.minimum(block_size - np.arange(0, block_size, 32), 32) - 1, blocks)
        self.shared_start = self.block * shared_size
        self._ready: dict[tuple[int, ...], tuple[ThreadGroup, int]] = {}

    def lanes_of(self, ids: Array, chosen: Array | None = None) -> Array:
        """Returns, for each warp, the mask of these threads."""
        bits = 1 << self.lane[ids] if chosen is None else chosen << self.lane[ids]
        return np.bincount(self.warp[ids], bits, self.warps).astype(np.int64)

    def live_threads(self) -> Array:
        """Counts those of each block."""
        return popcount(self.live_lanes).reshape(self.blocks, -1).sum(axis=1)

    def resume(self, threads: "ThreadGroup", pc: int) -> None:
        frame = threads.frame
        key = (*frame.path, frame.code.ranks[pc], frame.code.first_number)
        if others := self._ready.get(key):
            ids = np.concatenate([others[0].ids, threads.ids])
            threads = ThreadGroup(self, frame, np.sort(ids, kind="stable"))
        self._ready[key] = threads, pc


AnyBatch = TypeVar("AnyBatch", bound=Batch)


class ThreadGroup(Generic[AnyBatch]):
    """A value has an element for each of them, or one for all."""

    __slots__ = ("frame", "ids", "index", "machine", "registers")

    def __init__(self, machine: AnyBatch, frame: Frame, ids: Array) -> None:
        """`ids` are their numbers in the batch, in order."""
        self.machine, self.frame, self.ids, self.registers = machine, frame, ids, frame.registers
        self.index: slice | Array | None = ids  # None for the whole batch
        if len(ids) == machine.count:
            self.index = None
        elif ids[-1] - ids[0] + 1 == len(ids):
            self.index = slice(ids[0], ids[-1] + 1)

    def of(self, values: Array) -> Array:
        """Returns their part of a value of the whole batch."""
        return values if self.index is None or len(values) == 1 else values[self.index]

    def each(self, values: Array) -> Array:
        return values if len(values) == len(self.ids) else np.broadcast_to(values, (len(self.ids), *values.shape[1:]))

    def where(self, chosen: Array | slice) -> "ThreadGroup[AnyBatch]":
        return ThreadGroup(self.machine, self.frame, self.ids[chosen])

    def by_value(self, values: Array) -> Iterable[tuple[int, "ThreadGroup[AnyBatch]"]]:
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
