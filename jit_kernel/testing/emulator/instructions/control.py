"""Branches, the ends of threads, and instructions that only matter for speed."""

import numpy as np

from ..decoder import InstructionDecoder, handles
from ..faults import Fault, Unsupported
from ..machine import Step, Threads


@handles("bra", "brx")
def branch(d: InstructionDecoder) -> Step:
    d.matching("uni|idx")
    pc, targets = d.pc, d.code.targets(d.instruction)
    if not targets:
        raise Unsupported
    read_index = d.read(0, "u32") if d.base == "brx" else None

    def step(threads: Threads) -> bool:
        for index, part in list(threads.by_value(read_index(threads))) if read_index else [(0, threads)]:
            if index >= len(targets):
                raise Fault(part.ids[0], f"it jumps to case {index} of a table of {len(targets)}")
            threads.machine.jump(part, pc, targets[index])
        return True

    return step


@handles("ret", "exit")
def leave(d: InstructionDecoder) -> Step:
    d.flag("uni")

    def step(threads: Threads) -> bool:
        if d.base == "exit" or not (caller := threads.frame.leave(len(threads.ids))):
            threads.machine.exit(threads)
        else:
            threads.machine.resume(Threads(threads.machine, caller[0], threads.ids), caller[1] + 1)
        return True

    return step


@handles("trap")
def trap(d: InstructionDecoder) -> Step:
    def step(threads: Threads) -> None:
        hint = "%envreg1" in d.code.symbols and not threads.machine.launch.workspace
        raise Fault(
            threads.ids[0], "it executed a trap" + "; grid.sync() needs jk.Launch(..., cooperative=True)" * hint
        )

    return step


@handles("prefetch", "prefetchu", "griddepcontrol")
def nothing(d: InstructionDecoder) -> Step:
    d.matching(".*")
    return lambda threads: None


@handles("createpolicy")
def create_policy(d: InstructionDecoder) -> Step:
    d.matching(".*")
    write = d.write(0, "b64")
    return lambda threads: write(threads, np.zeros(1, np.uint64))


@handles("nanosleep")
def sleep(d: InstructionDecoder) -> Step:
    return lambda threads: setattr(threads.machine, "has_polled", True)
