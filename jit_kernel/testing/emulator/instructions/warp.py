"""Instructions by which the lanes of a warp exchange values."""

from collections.abc import Callable, Sequence

import numpy as np

from ..decoder import InstructionDecoder, handles
from ..doubts import Suspects, doubts_of, set_doubts
from ..faults import Unsupported
from ..floats import Array
from ..flow import slots_of
from ..machine import Machine, Reader, Step, Threads, Writer
from ..sync import Collective
from ..threads import Batch
from .bits import LOGIC

_LANE_BITS = 1 << np.arange(32)
_SOURCES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "up": lambda lane, by, segment: lane - by,
    "down": lambda lane, by, segment: lane + by,
    "bfly": lambda lane, by, segment: lane ^ by,
    "idx": lambda lane, by, segment: lane & segment | by & ~segment,
}
_ABSENT_LANE = "undefined value: a shuffle reads lane {}, which is outside its mask or has exited"


def collective(
    d: InstructionDecoder,
    compute: Callable[..., Sequence[Array]],
    mask: Reader | None,
    readers: Sequence[Reader],
    writers: Sequence[Writer],
) -> Step:
    """With no mask, it is for the whole warp."""
    described, everyone = Collective(d.instruction.opcode, d.pc, compute, writers), np.array([0xFFFFFFFF], np.uint32)

    def step(threads: Threads) -> bool:
        values = [mask(threads) if mask else everyone, *(read(threads) for read in readers)]
        return threads.machine.waiting.collective(threads, described, values)

    return step


def _by_lane(machine: Batch, ids: Array, values: Array) -> Array:
    """A row for each warp. A lane that takes no part has all bits set, which is NaN."""
    if len(ids) == 32 * machine.warps:
        return values.reshape(-1, 32)
    table = np.full((machine.warps, 32), -1).astype(values.dtype)
    table[machine.warp[ids], machine.lane[ids]] = values
    return table


def _members(machine: Batch, ids: Array, mask: Array) -> Array:
    return machine.lanes_of(ids)[machine.warp[ids]] & mask


@handles("shfl")
def shuffle(d: InstructionDecoder) -> Step:
    mode = d.choice(*_SOURCES)
    if not (d.flag("sync") and mode):
        raise Unsupported

    number = d.code.first_number + d.pc

    def compute(
        machine: Machine, ids: Array, mask: Array, doubts: Array, values: Array, by: Array, limits: Array
    ) -> Sequence[Array]:
        lane, by, segment = machine.lane[ids], by & 31, limits >> 8 & 31
        bound = lane & segment | limits & 31 & ~segment
        source = _SOURCES[mode](lane, by, segment)
        is_inside = source >= bound if mode == "up" else source <= bound
        source = np.where(is_inside, source, lane)
        places = machine.warp[ids] * 32 + source
        if doubts.any():
            doubts = _by_lane(machine, ids, doubts).reshape(-1).take(places)
        if machine.races and (len(ids) < 32 * machine.warps or mask.min() != 0xFFFFFFFF):
            rows = np.flatnonzero(_members(machine, ids, mask) >> source & 1 == 0)
            if rows.size:
                absent = machine.doubts.add(ids, number, Suspects(rows, source[rows], _ABSENT_LANE.format))
                doubts = np.where(absent, absent, doubts)
        return doubts, _by_lane(machine, ids, values).reshape(-1).take(places), is_inside

    result, moved = slots_of(d.items(0)[0]), slots_of(d.operand(1))
    writers: list[Writer] = [lambda threads, doubts: set_doubts(threads, result, doubts)]
    writers += (d.write(each, name) for each, name in zip(d.items(0), (d.type("b32"), "pred"), strict=False))
    readers = [lambda threads: doubts_of(threads, moved), d.read(1, "b32"), d.read(2, "s32"), d.read(3, "s32")]
    return collective(d, compute, d.read(4, "b32"), readers, writers)


@handles("vote")
def vote(d: InstructionDecoder) -> Step:
    mode = d.choice("all", "any", "uni", "ballot")
    if not (d.flag("sync") and mode):
        raise Unsupported

    def compute(machine: Batch, ids: Array, mask: Array, is_for: Array) -> Sequence[Array]:
        ballot = machine.lanes_of(ids, is_for)[machine.warp[ids]] & mask
        if mode == "ballot":
            return [ballot.astype(np.uint32)]
        is_all = ballot == _members(machine, ids, mask)
        return [is_all if mode == "all" else ballot != 0 if mode == "any" else is_all | (ballot == 0)]

    return collective(d, compute, d.read(2, "b32"), [d.read(1, "pred")], [d.write(0, d.type())])


@handles("match")
def match(d: InstructionDecoder) -> Step:
    mode = d.choice("any", "all")
    if not (d.flag("sync") and mode):
        raise Unsupported

    def compute(machine: Batch, ids: Array, mask: Array, values: Array) -> Sequence[Array]:
        members = _members(machine, ids, mask)
        same = (_by_lane(machine, ids, values)[machine.warp[ids]] == values[:, None]) @ _LANE_BITS & members
        return (same if mode == "any" else same * (same == members)).astype(np.uint32), same == members

    writers = [d.write(each, name) for each, name in zip(d.items(0), ("b32", "pred"), strict=False)]
    return collective(d, compute, d.read(2, "b32"), [d.read(1, d.type("b32", "b64"))], writers)


@handles("redux")
def reduce(d: InstructionDecoder) -> Step:
    operations = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}
    name, which = d.type("b32", "u32", "s32"), d.choice(*operations)
    if not (d.flag("sync") and which):
        raise Unsupported

    def compute(machine: Batch, ids: Array, mask: Array, values: Array) -> Sequence[Array]:
        is_member = _members(machine, ids, mask)[:, None] & _LANE_BITS != 0
        neutral = np.zeros(1, values.dtype) if which in ("add", "xor") else values[:, None]
        rows = np.where(is_member, _by_lane(machine, ids, values)[machine.warp[ids]], neutral)
        return [operations[which].reduce(rows, axis=1, dtype=values.dtype)]

    return collective(d, compute, d.read(2, "b32"), [d.read(1, name)], [d.write(0, name)])


@handles("elect")
def elect(d: InstructionDecoder) -> Step:
    d.flag("sync")

    def compute(machine: Batch, ids: Array, mask: Array) -> Sequence[Array]:
        leader = (_members(machine, ids, mask)[:, None] & _LANE_BITS != 0).argmax(axis=1)
        return leader.astype(np.uint32), leader == machine.lane[ids]

    writers = [d.write(each, name) for each, name in zip(d.items(0), ("b32", "pred"), strict=False)]
    return collective(d, compute, d.read(1, "b32"), [], writers)


@handles("activemask")
def active_mask(d: InstructionDecoder) -> Step:
    write = d.write(0, d.type("b32"))

    def step(threads: Threads) -> None:
        machine = threads.machine
        write(threads, machine.lanes_of(threads.ids)[machine.warp[threads.ids]].astype(np.uint32))

    return step
