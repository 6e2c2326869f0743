"""Moves between registers, and loads and stores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..decoder import InstructionDecoder, bits_of, dtype_of, handles
from ..doubts import Suspects, doubts_of, set_doubts
from ..faults import Unsupported
from ..floats import Array
from ..flow import slots_of
from ..machine import Reader, Step, Threads
from ..memory import Access, GlobalPiece, Piece
from ..operands import Address, Vector
from ..races import ATOMIC, PLAIN
from ..regions import LOCAL_WINDOW, SHARED_WINDOW

_WINDOWS = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
HINTS = r"cta|gpu|sys|cluster|weak|mmio|nc|c[agsv]|lu|w[bt]|L[12]::\w+"  # scopes and cache policies


def space_of(d: InstructionDecoder) -> str:
    """ "shared", "local", "global" for the others in the process's memory, or "" for a generic address."""
    space = d.choice(
        "global", "const", "shared", "shared::cta", "shared::cluster", "local", "param", "param::entry", "param::func"
    )
    return "" if space.startswith("param") else "global" if space == "const" else space.partition(":")[0]


def access_at(
    d: InstructionDecoder, which: int, space: str, size: int, verb: str, used: int = 0
) -> tuple[Access, Reader]:
    if not isinstance(address := d.operand(which), Address):
        raise Unsupported
    is_around_bytes = size == 4 and any(map(d.code.uses.is_address_of_byte_atomic, slots_of(address)))
    return Access(space, size, verb, address.base, used or size, is_around_bytes), d.read(address, "s64")


class Loading(NamedTuple):
    """What the checks must know about a load."""

    number: int  # of its instruction
    kind: int = PLAIN
    parts: list[slice] | None = None  # the bytes that matter, if some do not
    is_used: bool = True  # false where the compiler may have moved it out of an `if`


def _rows(buffer: Array, offsets: Array, size: int) -> Array:
    """Returns `size` elements from each offset."""
    whole = buffer.view(f"V{size * buffer.itemsize}")
    return whole.take(offsets >> size.bit_length() - 1).view(buffer.dtype).reshape(-1, size)


def _doubts_at(threads: Threads, piece: Piece, size: int, loading: Loading) -> Array | None:
    """Returns a row for each thread, with a doubt for each byte."""
    machine, (number, kind, parts, is_used) = threads.machine, loading
    if not machine.races:
        return None
    found: list[tuple[slice, Suspects]] = []
    if piece.space == "shared":
        for part in parts or [slice(0, size)]:
            offsets = piece.offsets + part.start if part.start else piece.offsets
            suspects = machine.races.read(threads, offsets, part.stop - part.start, number, kind, is_used)
            found += ((part, each) for each in suspects)
    elif isinstance(piece, GlobalPiece) and kind == PLAIN:
        racing = machine.launch.global_races.read(machine.races, threads, piece, number, is_used)
        found = [(slice(None), racing)] if racing else []
    stored = machine.memory.doubts_in(piece.space)
    if stored is None and not found:
        return None
    doubts = np.zeros((len(threads.ids), size), np.int32) if stored is None else _rows(stored, piece.offsets, size)
    for part, each in found:
        doubts[:, part] = np.maximum(doubts[:, part], machine.doubts.add(threads.ids, number, each)[:, None])
    return doubts


def load_with_doubts(
    threads: Threads, access: Access, addresses: Array, loading: Loading
) -> tuple[Array, Array | None]:
    """Returns a row of bytes for each address. If any is in doubt, it also returns a row of doubts for each thread."""
    size, rows, doubts = access.size, None, None
    for piece in threads.machine.memory.locate(threads, access, addresses):
        if piece.chosen is None:
            return _rows(piece.buffer, piece.offsets, size), _doubts_at(threads, piece, size, loading)
        rows = np.empty((len(addresses), size), np.uint8) if rows is None else rows
        rows[piece.chosen] = _rows(piece.buffer, piece.offsets, size)
        if (found := _doubts_at(threads.where(piece.chosen), piece, size, loading)) is not None:
            doubts = np.zeros(rows.shape, np.int32) if doubts is None else doubts
            doubts[piece.chosen] = found
    assert rows is not None
    return rows, doubts


def load(threads: Threads, access: Access, addresses: Array, number: int) -> Array:
    """Returns a row of bytes for each address, all of which count as used."""
    rows, doubts = load_with_doubts(threads, access, addresses, Loading(number))
    if doubts is not None:
        threads.machine.doubts.use(threads.ids, doubts.max(axis=1))
    return rows


def store(
    threads: Threads,
    access: Access,
    addresses: Array,
    rows: Array,
    number: int,
    kind: int = PLAIN,
    doubts: Array | None = None,
) -> None:
    """`doubts` has a row for each thread, with a doubt for each element."""
    machine, size = threads.machine, access.size
    rows = np.ascontiguousarray(threads.each(rows)).view(np.uint8).reshape(-1, size)
    for piece in machine.memory.locate(threads, access, addresses):
        chosen, offsets = slice(None) if piece.chosen is None else piece.chosen, piece.offsets
        writers, data = threads if piece.chosen is None else threads.where(chosen), rows[chosen]
        values, places = data.view(f"V{size}")[:, 0], offsets >> size.bit_length() - 1
        if isinstance(piece, GlobalPiece):
            if doubts is not None:
                machine.doubts.use(writers.ids, doubts[chosen].max(axis=1))
            if machine.races:
                machine.launch.global_races.write(machine.races, writers, piece, values, number, kind)
        else:
            if piece.space == "shared" and machine.races:
                machine.races.write(writers, offsets, data, size, number, kind)
            if (stored := machine.memory.doubts_in(piece.space, create=doubts is not None)) is not None:
                of_bytes = 0 if doubts is None else doubts[chosen].repeat(size // doubts.shape[1], axis=1)
                stored.reshape(-1, size)[places] = of_bytes
        piece.buffer.view(f"V{size}")[places] = values[-len(offsets) :]


def doubts_to_store(threads: Threads, slots: Sequence[tuple[int, ...]]) -> Array | None:
    """`slots` has the register of each element, if it has one."""
    if not threads.frame.doubts:
        return None
    doubts = np.stack([threads.each(doubts_of(threads, each)) for each in slots], axis=1)
    return doubts if doubts.any() else None


@handles("mov")
def move(d: InstructionDecoder) -> Step:
    name, target, source = d.type(), d.operand(0), d.operand(1)
    if not isinstance(vector := target if isinstance(target, Vector) else source, Vector):
        return d.map(np.array, name, name)
    dtype, bits = dtype_of(name), 8 * dtype_of(name).itemsize // len(vector.items)
    if vector is source:
        readers, write = [d.read(each, f"b{bits}") for each in vector.items], d.write(0, name)

        def pack(threads: Threads) -> None:
            whole = readers[0](threads).astype(dtype)
            for index, read in enumerate(readers[1:], 1):
                whole = whole | read(threads).astype(dtype) << bits * index
            write(threads, whole)

        return pack
    read_whole, writers = d.read(1, name), [d.write(each, f"b{bits}") for each in vector.items]

    def unpack(threads: Threads) -> None:
        whole = read_whole(threads)
        for index, write in enumerate(writers):
            write(threads, (whole >> bits * index).astype(f"u{bits // 8}"))

    return unpack


def _either(a: Array, b: Array, is_first: Array) -> Array:
    return np.where(is_first, a, b)


@handles("selp")
def select(d: InstructionDecoder) -> Step:
    name = d.type()
    return d.map(_either, name, name, name, "pred")


@handles("slct")
def select_by_sign(d: InstructionDecoder) -> Step:
    name, of_sign = d.types
    lowest = -np.nextafter(np.float32(2**-126), np.float32(0)) if d.flag("ftz") else 0
    return d.map(lambda a, b, c: _either(a, b, c >= lowest), name, name, name, of_sign)


@handles("cvta")
def convert_address(d: InstructionDecoder) -> Step:
    name, is_to_space, window = d.type("u32", "u64"), d.flag("to"), _WINDOWS.get(space_of(d), 0)
    if not window or name == "u32":
        return d.map(np.array, name, name)
    return d.map(lambda address: address & 0xFFFFFFFF | (0 if is_to_space else window), name, name)


@handles("isspacep")
def is_in_space(d: InstructionDecoder) -> Step:
    """Constants and parameters lie among global memory here, so those two cannot be asked about."""
    if not (space := d.choice("global", "local", "shared", "shared::cta", "shared::cluster")):
        raise Unsupported
    window = _WINDOWS.get(space.partition(":")[0], 0)
    return d.map(lambda address: address >> 60 == window >> 60, "pred", "u64")


def _layout(d: InstructionDecoder) -> tuple[str, str, int, int, str]:
    """The space, the type, the number of elements, the size of one, and the memory order."""
    space, order = space_of(d), d.choice("volatile", "relaxed", "acquire", "release")
    d.matching(HINTS)
    return space, d.type(), int(d.choice("v2", "v4", "v8")[1:] or 1), dtype_of(d.type()).itemsize, order


@handles("ld")
def load_registers(d: InstructionDecoder) -> Step:
    space, name, count, size, order = _layout(d)
    items, dtype, number = d.items(0), dtype_of(name), d.code.first_number + d.pc
    uses = d.code.uses
    used = [at for at, each in enumerate(items) if count == 1 or any(map(uses.is_read, slots_of(each)))]
    parts = None if len(used) == count else [slice(at * size, (at + 1) * size) for at in used]
    access, read_address = access_at(d, 1, space, count * size, "reads", size * (max(used, default=0) + 1))
    writers = [(at, d.write(items[at], name)) for at in used]
    loading = Loading(number, ATOMIC if order else PLAIN, parts, not all(map(uses.may_be_discarded, slots_of(*items))))
    parameter = d.code.origins.parameter_at(d.operands[1]) if ".param" in d.instruction.opcode else None

    def step(threads: Threads) -> None:
        if (
            parameter
            and (data := threads.machine.launch.parameter_bytes.get(parameter[0], b"")[parameter[1] :])[
                access.size - 1 :
            ]
        ):
            values = np.frombuffer(data, dtype, count)[None]
        else:
            rows, doubts = load_with_doubts(threads, access, read_address(threads), loading)
            values = rows.view(dtype)
            if doubts is not None:
                for at in used:
                    set_doubts(threads, slots_of(items[at]), doubts[:, at * size : (at + 1) * size].max(axis=1))
        for at, write in writers:
            write(threads, values[:, at])
        if order:
            threads.machine.has_polled = True
            if threads.machine.races:
                threads.machine.races.acquire(threads.ids)

    return step


@handles("st")
def store_registers(d: InstructionDecoder) -> Step:
    space, name, count, size, order = _layout(d)
    access, read_address = access_at(d, 0, space, count * size, "writes")
    readers, number = (
        [d.read(each, name if name in ("f32", "f64") else bits_of(name)) for each in d.items(1)],
        d.code.first_number + d.pc,
    )
    slots = [slots_of(each) for each in d.items(1)]

    def step(threads: Threads) -> None:
        values = (
            readers[0](threads) if count == 1 else np.stack([threads.each(read(threads)) for read in readers], axis=1)
        )
        if order and threads.machine.races:
            threads.machine.races.release(threads.ids, if_fenced=order != "release")
        kind, doubts = ATOMIC if order else PLAIN, doubts_to_store(threads, slots)
        store(threads, access, read_address(threads), values, number, kind, doubts)

    return step
