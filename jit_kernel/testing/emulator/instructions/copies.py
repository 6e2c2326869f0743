"""cp.async. A copy lands only when its thread waits for it, so a missing wait shows as it could on a GPU."""

from typing import NamedTuple

import numpy as np

from ..decoder import InstructionDecoder, handles
from ..faults import Fault, Unsupported
from ..floats import Array
from ..machine import Step, Threads
from ..memory import Access
from ..operands import Constant, Register
from . import barriers
from .moves import HINTS, access_at, load, space_of, store

_BULK_UNIT = 16


class _AsyncCopy(NamedTuple):
    ids: Array
    group: Array
    addresses: Array
    rows: Array
    access: Access
    number: int


class Copies:
    def __init__(self, count: int) -> None:
        self.committed = np.zeros(count, np.int64)  # groups, by thread
        self.pending: list[_AsyncCopy] = []

    def land(self, threads: Threads, newest_left: int | None) -> None:
        """All but the newest committed groups, or with None all."""
        limit = np.zeros_like(self.committed)
        limit[threads.ids] = self.committed[threads.ids] + (1 if newest_left is None else -newest_left)
        pending, self.pending = self.pending, []
        for copy in pending:
            if (is_due := copy.group < limit[copy.ids]).any():
                due = Threads(threads.machine, threads.frame, copy.ids[is_due])
                store(due, copy.access, copy.addresses[is_due], copy.rows[is_due], copy.number)
            if not is_due.all():
                ids, group, addresses, rows = (each[~is_due] for each in copy[:4])
                self.pending.append(_AsyncCopy(ids, group, addresses, rows, copy.access, copy.number))


def _copies(threads: Threads) -> Copies:
    machine = threads.machine
    machine.copies = machine.copies or Copies(machine.count)
    return machine.copies


def _start(d: InstructionDecoder) -> Step:
    has_policy = "L2::cache_hint" in d.matching(f"{HINTS}|shared|shared::cta|global")
    if not isinstance(size_operand := d.operand(2), Constant):
        raise Unsupported
    size, number = int(size_operand.value), d.code.first_number + d.pc
    (target, read_target), (source, read_source) = (
        access_at(d, 0, "shared", size, "writes"),
        access_at(d, 1, "global", size, "reads"),
    )
    limit = d.operand(3) if len(d.operands) > 3 + has_policy else size_operand
    is_switch = isinstance(limit, Register) and limit.bits == 1
    read_limit = d.read(limit, "pred" if is_switch else "u32")

    def step(threads: Threads) -> None:
        rows, addresses = np.zeros((len(threads.ids), size), np.uint8), threads.each(read_target(threads))
        threads.machine.memory.locate(threads, target, addresses)
        counts = threads.each(~read_limit(threads) * size if is_switch else read_limit(threads))
        for count, part in threads.by_value(counts):
            if count:  # the rest is filled with zeros
                loaded = load(part, source._replace(used=min(count, size)), read_source(part), number)
                rows[counts == count, :count] = loaded[:, :count]
        copies = _copies(threads)
        copies.pending.append(
            _AsyncCopy(threads.ids, copies.committed[threads.ids], addresses.copy(), rows, target, number)
        )

    return step


def _in_bulk(d: InstructionDecoder) -> Step:
    """It lands at once, as its thread's own write. Another thread that does not wait for it then has a race."""
    if d.choice("commit_group", "wait_group", "prefetch"):
        d.matching("read|L2|global|L2::cache_hint")
        return lambda threads: None
    spaces, number = (space_of(d), space_of(d)), d.code.first_number + d.pc
    d.matching("bulk_group|L2::cache_hint")
    target, read_target = access_at(d, 0, spaces[0], _BULK_UNIT, "writes")
    source, read_source = access_at(d, 1, spaces[1], _BULK_UNIT, "reads")
    read_size = d.read(2, "s32")
    complete = barriers.completion_of_copy(d, 3) if d.flag("mbarrier::complete_tx::bytes") else None

    def step(threads: Threads) -> None:
        sizes = threads.each(read_size(threads))
        if (is_odd := sizes % _BULK_UNIT != 0).any():
            raise Fault(threads.ids[is_odd.argmax()], f"a bulk copy takes a multiple of {_BULK_UNIT} bytes")
        for offset in range(0, sizes.max(), _BULK_UNIT):
            part = threads.where(sizes > offset)
            store(
                part, target, read_target(part) + offset, load(part, source, read_source(part) + offset, number), number
            )
        if complete:
            if threads.machine.races:
                threads.machine.races.release(threads.ids)
            complete(threads, sizes)

    return step


@handles("cp")
def copy(d: InstructionDecoder) -> Step:
    if not d.flag("async") or ".tensor" in d.instruction.opcode:
        raise Unsupported
    if d.flag("bulk"):
        return _in_bulk(d)
    if d.flag("commit_group"):
        return lambda threads: np.add.at(_copies(threads).committed, threads.ids, 1)
    if d.flag("wait_all"):
        return lambda threads: _copies(threads).land(threads, None)
    if d.flag("wait_group"):
        read = d.read(0, "s32")
        return lambda threads: _copies(threads).land(threads, int(read(threads)[0]))
    if not d.flag("mbarrier"):
        return _start(d)
    arrive = barriers.arrival_of_copies(d)

    def land_and_arrive(threads: Threads) -> None:
        _copies(threads).land(threads, None)
        arrive(threads)

    return land_and_arrive
