"""Moves between registers, and loads and stores."""

import numpy as np

from ..decoder import InstructionDecoder, bits_of, dtype_of, handles
from ..faults import Unsupported
from ..floats import Array
from ..machine import Reader, Step, Threads
from ..memory import Access
from ..operands import Address, Register, Vector
from ..races import ATOMIC, PLAIN
from ..regions import LOCAL_WINDOW, SHARED_WINDOW

_WINDOWS = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
HINTS = r"cta|gpu|sys|cluster|weak|mmio|nc|c[agsv]|lu|w[bt]|L[12]::\w+"  # scopes and cache policies


def space_of(d: InstructionDecoder) -> str:
    """ "shared", "local", "global" for the others in the process's memory, or "" for a generic address."""
    space = d.choice("global", "const", "shared", "shared::cta", "local", "param", "param::entry", "param::func")
    return "" if space.startswith("param") else "global" if space == "const" else space.partition(":")[0]


def access_at(
    d: InstructionDecoder, which: int, space: str, size: int, verb: str, used: int = 0
) -> tuple[Access, Reader]:
    if not isinstance(address := d.operand(which), Address):
        raise Unsupported
    return Access(space, size, verb, address.base, used or size), d.read(address, "s64")


def load(
    threads: Threads, access: Access, addresses: Array, number: int, kind: int = PLAIN, parts: list[slice] | None = None
) -> Array:
    """A row of bytes for each address. `parts` are the bytes that matter, if some do not."""
    machine, size = threads.machine, access.size
    rows = None
    for chosen, buffer, offsets, space in machine.memory.locate(threads, access, addresses):
        if space == "shared" and machine.races:
            readers = threads if chosen is None else threads.where(chosen)
            for part in [slice(0, size)] if parts is None else parts:
                machine.races.read(
                    readers, offsets + part.start if part.start else offsets, part.stop - part.start, number, kind
                )
        found = buffer.view(f"V{size}").take(offsets >> size.bit_length() - 1).view(np.uint8).reshape(-1, size)
        if chosen is None:
            return found
        rows = np.empty((len(addresses), size), np.uint8) if rows is None else rows
        rows[chosen] = found
    assert rows is not None
    return rows


def store(threads: Threads, access: Access, addresses: Array, rows: Array, number: int, kind: int = PLAIN) -> None:
    machine, size = threads.machine, access.size
    rows = np.ascontiguousarray(threads.each(rows)).view(np.uint8).reshape(-1, size)
    for chosen, buffer, offsets, space in machine.memory.locate(threads, access, addresses):
        data = rows if chosen is None else rows[chosen]
        if space == "shared" and machine.races:
            machine.races.write(threads if chosen is None else threads.where(chosen), offsets, data, size, number, kind)
        buffer.view(f"V{size}")[offsets >> size.bit_length() - 1] = data.view(f"V{size}")[-len(offsets) :, 0]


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
    used = [
        at
        for at, each in enumerate(items)
        if count == 1 or (isinstance(each, Register) and each.slot in d.code.read_slots)
    ]
    parts = None if len(used) == count else [slice(at * size, (at + 1) * size) for at in used]
    access, read_address = access_at(d, 1, space, count * size, "reads", size * (max(used, default=0) + 1))
    writers = [(at, d.write(items[at], name)) for at in used]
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
            values = load(threads, access, read_address(threads), number, ATOMIC if order else PLAIN, parts).view(dtype)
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

    def step(threads: Threads) -> None:
        values = (
            readers[0](threads) if count == 1 else np.stack([threads.each(read(threads)) for read in readers], axis=1)
        )
        if order and threads.machine.races:
            threads.machine.races.release(threads.ids, if_fenced=order != "release")
        store(threads, access, read_address(threads), values, number, ATOMIC if order else PLAIN)

    return step
