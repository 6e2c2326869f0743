"""Runs a batch of blocks to its end."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .code import Code
from .doubts import Doubts
from .faults import Fault, KernelFault, NotEmulated, Unsupported
from .floats import Array
from .frames import Frame
from .launch import EmulatedLaunch
from .memory import Memory
from .races import Races
from .sync import Waiting
from .threads import Batch, ThreadGroup

MOST_LAPS = 250_000  # how often one thread may jump back in its loops


class Machine(Batch):
    """A batch with its memory, its barriers and its checks."""

    def __init__(
        self, launch: EmulatedLaunch, first_block: int, blocks: int, decode: "Callable[[Code, int], Step]"
    ) -> None:
        super().__init__(first_block, blocks, math.prod(launch.block), launch.shared_layout.size)
        self.launch, self._decode = launch, decode
        self.memory = Memory(launch.regions, launch.shared_layout, blocks, self.count)
        self.races = Races(self, self.memory, launch.granule, launch.clock) if launch.checks_races else None
        self.doubts = Doubts(self.count)
        self.waiting = Waiting(self, self.races)
        self.copies: Any = None  # instructions/copies.py keeps those of cp.async here
        self.clock = 0
        self.has_polled = False  # whether the running threads have read something that others may change
        self._polling: list[tuple[Threads, int]] = []
        self._laps, self._jumps_back = np.zeros(self.count, np.int32), 0

    def jump(self, threads: "Threads", pc: int, target: int) -> None:
        """Threads that may be waiting for others in a loop let all of those run first."""
        ranks = threads.frame.code.ranks
        if ranks[target] > ranks[pc]:
            return self.resume(threads, target)
        self._laps[slice(None) if threads.index is None else threads.index] += 1
        self._jumps_back += 1
        if self._jumps_back > MOST_LAPS and (laps := threads.of(self._laps)).max() > MOST_LAPS:
            text = f"its loops have gone round over {MOST_LAPS:,} times, which is the emulator's limit of steps"
            stuck = self._first_waiting()
            raise Fault(
                threads.ids[laps.argmax()], text + (", while another thread waits at a barrier" if stuck else ""), stuck
            )
        if self.has_polled:
            self.has_polled = False
            self._polling.append((threads, target))
        else:
            self.resume(threads, target)

    def exit(self, threads: "Threads") -> None:
        self.live_lanes &= 0 if threads.index is None else ~self.lanes_of(threads.ids)

    def _first_waiting(self) -> tuple[int, int] | None:
        """Returns a thread, and its instruction's number."""
        return next(((int(ids[0]), number) for ids, number in self.waiting.places()), None)

    def run(self, frame: Frame) -> None:
        self.memory.reserve_local(frame.local_end)
        self.resume(ThreadGroup(self, frame, np.arange(self.count)), 0)
        while self._ready:
            self._run(*self._ready.pop(min(self._ready)))
            if not self._ready:
                self.waiting.release()
            if not self._ready:
                polling, self._polling = self._polling, []
                for threads, pc in polling:
                    self.resume(threads, pc)
        if stuck := self._first_waiting():
            raise self._deadlock(*stuck)

    def _run(self, threads: "Threads", start: int) -> None:
        code, pc = threads.frame.code, start
        steps = code.steps
        try:
            for pc in range(start, code.ends[start]):
                if (steps[pc] or self._decode(code, pc))(threads):
                    return
        except Fault as fault:
            raise KernelFault(self._report(fault, code.first_number + pc)) from None
        except Unsupported as error:
            refusal = Fault(threads.ids[0], f"the instruction {error} is not implemented by the emulator")
            raise NotEmulated(self._report(refusal, code.first_number + pc)) from None
        self.resume(threads, pc + 1)

    def _deadlock(self, thread: int, number: int) -> KernelFault:
        text = "this barrier can never complete, since not all the threads that it waits for can arrive"
        if self.waiting.at_collectives:
            text = "this warp-wide barrier can never complete, since not all the lanes of its mask can arrive"
        in_block = ((ids[self.block[ids] == self.block[thread]], at) for ids, at in self.waiting.places())
        elsewhere = ((int(ids[0]), at) for ids, at in in_block if ids.size and at != number)
        return KernelFault(self._report(Fault(thread, text, next(elsewhere, None)), number))

    def _report(self, fault: Fault, number: int) -> str:
        launch = self.launch

        def place(thread: int, number: int) -> str:
            block, rank = divmod(self.first_thread + thread, self.block_size)  # it may be of an earlier batch
            line, quoted = launch.library.source_of(number)
            who = f"block {_coordinates(block, launch.grid)}, thread {_coordinates(rank, launch.block)}"
            return f"at {line}, {who}{quoted}"

        other = f"\n  and the other {place(*fault.other)}" if fault.other else ""
        use = f"\n  and the value is used {place(fault.thread, number)}" if fault.origin else ""
        return f"{launch.name}: {fault.text}\n  {place(*fault.origin or (fault.thread, number))}{other}{use}"


Threads = ThreadGroup[Machine]
# Runs one instruction. It returns True if it has sent the threads elsewhere.
Step = Callable[[Threads], bool | None]
Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array], None]


def _coordinates(index: int, shape: tuple[int, int, int]) -> tuple[int, int, int]:
    return index % shape[0], index // shape[0] % shape[1], index // shape[0] // shape[1]
