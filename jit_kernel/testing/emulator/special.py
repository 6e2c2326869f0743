"""The special registers."""

import re

import numpy as np

from .floats import Array
from .launch import SM_COUNT
from .machine import Reader, Threads
from .regions import RESERVED_OFFSET, RESERVED_SYMBOL


def _one(value: int) -> Array:
    return np.array([value], np.int64)


def _coordinate(linear: Array, shape: tuple[int, int, int], axis: int) -> Array:
    return linear // (1, shape[0], shape[0] * shape[1])[axis] % shape[axis] if shape[axis] > 1 else _one(0)


def _lane_bit(threads: Threads) -> Array:
    return 1 << threads.of(threads.machine.lane)


def _clock(threads: Threads) -> Array:
    threads.machine.clock += 1000
    threads.machine.has_polled = True
    return _one(threads.machine.clock)


_READERS: dict[str, Reader] = {
    "%laneid": lambda threads: threads.of(threads.machine.lane),
    "%warpid": lambda threads: threads.of(threads.machine.rank) >> 5,
    "%nwarpid": lambda threads: _one(64),
    "%smid": lambda threads: (threads.of(threads.machine.block) + threads.machine.first_block) % SM_COUNT,
    "%nsmid": lambda threads: _one(SM_COUNT),
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda threads: _lane_bit(threads) - 1,
    "%lanemask_le": lambda threads: 2 * _lane_bit(threads) - 1,
    "%lanemask_gt": lambda threads: -2 * _lane_bit(threads),
    "%lanemask_ge": lambda threads: -_lane_bit(threads),
    RESERVED_SYMBOL: lambda threads: _one(RESERVED_OFFSET),
    "%dynamic_smem_size": lambda threads: _one(threads.machine.launch.shared_bytes),
    # The halves of the address at which cooperative groups keep a grid's barrier.
    "%envreg1": lambda threads: _one(threads.machine.launch.workspace >> 32),
    "%envreg2": lambda threads: _one(threads.machine.launch.workspace),
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _clock),
}


def reader(name: str) -> Reader | None:
    if not (found := re.fullmatch(r"%(n?)(tid|ctaid)\.([xyz])", name)):
        return _READERS.get(name)
    is_size, of_thread, axis = bool(found[1]), found[2] == "tid", "xyz".index(found[3])

    def read(threads: Threads) -> Array:
        machine = threads.machine
        shape = machine.launch.block if of_thread else machine.launch.grid
        if is_size:
            return _one(shape[axis])
        if of_thread:
            return _coordinate(threads.of(machine.rank), shape, axis)
        block = threads.of(machine.block) if machine.blocks > 1 else _one(0)
        return _coordinate(block + machine.first_block, shape, axis)

    return read
