"""The tensor cores' instructions. Products are summed in double precision and rounded once.

Every fragment is made of tiles of 8 rows, in which a lane has a few neighbours of row `lane / 4`. The tiles run down
the columns. That is the layout of mma.sync, and we use it for wmma too, whose own is unspecified.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from .. import floats
from ..decoder import InstructionDecoder, dtype_of, handles
from ..doubts import doubts_of, set_doubts
from ..faults import Fault, Unsupported
from ..floats import Array
from ..flow import slots_of
from ..machine import Machine, Step, Threads
from ..memory import Access
from ..operands import Operand
from ..threads import Batch
from .moves import Loading, access_at, doubts_to_store, load_with_doubts, space_of, store
from .warp import collective

_BITS = {
    "s4": 4,
    "u4": 4,
    "s8": 8,
    "u8": 8,
    "e4m3": 8,
    "e5m2": 8,
    "f16": 16,
    "bf16": 16,
    "tf32": 32,
    "f32": 32,
    "s32": 32,
    "f64": 64,
}


class _Fragment:
    """Of A with its shape (m, k), of B with (n, k), or of an accumulator."""

    def __init__(self, shape: tuple[int, int], name: str, *, accumulates: bool = False) -> None:
        if name not in _BITS:
            raise Unsupported
        self.shape, self.name, self.bits = shape, name, _BITS[name]
        self.register = "b64" if name == "f64" else "b32"
        self.per_register = max(32 // self.bits, 1)
        neighbours = 2 if accumulates else self.per_register
        lane, (tile, within) = np.arange(32)[:, None], np.divmod(np.arange(shape[0] * shape[1] // 32), neighbours)
        self.rows = tile % (shape[0] // 8) * 8 + lane // 4
        self.columns = (tile // (shape[0] // 8) * 4 + lane % 4) * neighbours + within

    def matrices(self, registers: Sequence[Array]) -> Array:
        """One of doubles for each warp."""
        words = np.stack(registers, axis=1)
        if self.bits == 4:
            bits = np.stack([words.view(np.uint8) << 4, words.view(np.uint8) & 0xF0], axis=2).reshape(len(words), -1)
            values = bits.view(dtype_of(f"{self.name[0]}8")) >> 4
        elif self.name[0] in "su":
            values = words.view(dtype_of(self.name))
        else:
            values = floats.decode(words.view(f"u{self.bits // 8}"), self.name)
        matrices = np.empty((len(words) // 32, *self.shape))
        matrices[:, self.rows, self.columns] = values.reshape(len(matrices), 32, -1)[:, :, : self.rows.shape[1]]
        return matrices

    def registers(self, matrices: Array, saturates: bool) -> list[Array]:
        values = np.ascontiguousarray(matrices[:, self.rows, self.columns]).reshape(32 * len(matrices), -1)
        if self.name == "s32":
            bits = (np.clip(values, -(2**31), 2**31 - 1) if saturates else values).astype(np.int64).astype(np.uint32)
        else:
            bits = floats.encode(values, self.name)
        return list(bits.view(dtype_of(self.register)).T)


def _require_whole_warps(machine: Batch, ids: Array) -> None:
    if (is_short := np.bincount(machine.warp[ids])[machine.warp[ids]] != 32).any():
        raise Fault(ids[is_short.argmax()], "this instruction needs all 32 lanes of its warp")


def _of_warps(machine: Machine, ids: Array, doubts: Array) -> Array:
    """Returns a doubt for each warp. A value that raced counts as used, since it cannot be told from a sound one."""
    machine.doubts.use(ids, machine.doubts.of_races(doubts))
    found = np.zeros(machine.warps, np.int32)
    np.maximum.at(found, machine.warp[ids], doubts)
    return found


def _doubting_nans(d: InstructionDecoder, item: Operand, name: str, register: str) -> Callable[[Threads, Array], None]:
    """Unwritten memory holds NaNs, so those show which elements of a fragment or a product it has reached."""
    read, slots = d.read(item, register), slots_of(item)

    def write(threads: Threads, doubts: Array) -> None:
        if doubts.any() and "f" in name:
            values = np.ascontiguousarray(threads.each(read(threads)))
            if name in ("f16", "bf16"):
                is_nan = np.isnan(floats.decode(values.view(np.uint16), name)).reshape(len(values), -1).any(axis=1)
            else:
                is_nan = np.isnan(values.view(f"f{values.itemsize}"))
            doubts = doubts * is_nan
        set_doubts(threads, slots, doubts)

    return write


def _load_for_warps(threads: Threads, access: Access, addresses: Array, number: int, of_warps: Array) -> Array:
    """Returns a row of bytes for each address, and adds their doubts to those of the warps."""
    rows, doubts = load_with_doubts(threads, access, addresses, Loading(number))
    if doubts is not None:
        np.maximum(of_warps, _of_warps(threads.machine, threads.ids, doubts.max(axis=1)), out=of_warps)
    return rows


def _shape(d: InstructionDecoder) -> tuple[int, int, int]:
    if not (found := d.matching(r"m\d+n\d+k\d+")):
        raise Unsupported
    m, n, k = map(int, re.findall(r"\d+", found[0]))
    d.matching("sync|aligned")
    return m, n, k


@handles("mma")
def multiply(d: InstructionDecoder) -> Step:
    (m, n, k), saturates = _shape(d), d.flag("satfinite")
    layouts = d.matching("row|col")
    d.flag("rn")
    types = [d.types[0], "f16", "f16", d.types[1]] if len(d.types) == 2 else d.types
    is_voltas = k == 4 and types[1:2] == ["f16"]
    if len(types) != 4 or is_voltas or (d.base == "mma" and layouts != ["row", "col"]):
        raise Unsupported
    result, c = (_Fragment((m, n), name, accumulates=True) for name in (types[0], types[3]))
    given = [_Fragment((m, k), types[1]), _Fragment((n, k), types[2]), c]
    stops = np.cumsum([len(d.items(at)) for at in (1, 2, 3)]).tolist()

    def compute(machine: Machine, ids: Array, mask: Array, doubts: Array, *registers: Array) -> Sequence[Array]:
        _require_whole_warps(machine, ids)
        a, b, c = (
            each.matrices(registers[start:stop]) for each, start, stop in zip(given, [0, *stops], stops, strict=False)
        )
        doubts = _of_warps(machine, ids, doubts)[machine.warp[ids]] if doubts.any() else doubts
        return [*result.registers(a @ b.transpose(0, 2, 1) + c, saturates), *[doubts] * len(d.items(0))]

    readers = [d.read(item, fragment.register) for at, fragment in enumerate(given, 1) for item in d.items(at)]
    writers = [d.write(item, result.register) for item in d.items(0)]
    writers += (_doubting_nans(d, item, types[0], result.register) for item in d.items(0))
    inputs = slots_of(*d.operands[1:4])
    return collective(d, compute, None, [lambda threads: doubts_of(threads, inputs), *readers], writers)


@handles("wmma")
def with_fragments(d: InstructionDecoder) -> Step:
    if d.flag("mma"):
        return multiply(d)
    stores, which, (m, n, k) = d.choice("load", "store") == "store", d.choice("a", "b", "c", "d"), _shape(d)
    fragment = _Fragment({"a": (m, k), "b": (n, k)}.get(which, (m, n)), d.type(), accumulates=which in "cd")
    runs_along_rows = (d.choice("row", "col") == "row") != (which == "b")
    major, minor = (fragment.rows, fragment.columns) if runs_along_rows else (fragment.columns, fragment.rows)
    if fragment.bits < 8:
        raise Unsupported
    size, number, items = fragment.bits // 8, d.code.first_number + d.pc, d.items(int(stores))
    access, read_address = access_at(d, int(not stores), space_of(d), size, "writes" if stores else "reads")
    dense = np.array([fragment.shape[runs_along_rows]])
    read_stride = d.read(2, "s32") if len(d.operands) > 2 else lambda threads: dense
    readers = [d.read(item, fragment.register) for item in items if stores]
    writers = [d.write(item, fragment.register) for item in items if not stores]
    doubters = [_doubting_nans(d, item, d.type(), fragment.register) for item in items if not stores]

    def move(threads: Threads, _: Array) -> None:
        lane = threads.machine.lane[threads.ids]
        addresses = read_address(threads) + (major[lane].T * read_stride(threads) + minor[lane].T) * size
        if stores:
            elements = np.stack([threads.each(read(threads)) for read in readers], axis=1).view(f"u{size}")
            for index, each in enumerate(addresses):
                doubts = doubts_to_store(threads, [slots_of(items[index * len(items) // elements.shape[1]])])
                store(threads, access, each, elements[:, index], number, doubts=doubts)
        else:
            of_warps = np.zeros(threads.machine.warps, np.int32)
            columns = [_load_for_warps(threads, access, each, number, of_warps) for each in addresses]
            words = np.concatenate(columns, axis=1).view(dtype_of(fragment.register))
            for index, write in enumerate(writers):  # a fragment may have room for its elements several times
                write(threads, words[:, index % words.shape[1]].copy())
                doubters[index](threads, of_warps[threads.machine.warp[threads.ids]])
        if threads.machine.races:
            threads.machine.races.sync_warps(threads.ids)

    return collective(d, lambda machine, ids, mask: [mask], None, [], [move])


def _tiles(d: InstructionDecoder) -> tuple[int, bool]:
    """How many of 8 by 8 halves, and whether each is transposed."""
    d.matching("sync|aligned")
    if not d.flag("m8n8") or d.type() != "b16":
        raise Unsupported
    return int(d.choice("x1", "x2", "x4")[1:] or 1), d.flag("trans")


def _transposed(words: Array) -> Array:
    """Of tiles whose rows are four words each."""
    tiles = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(tiles.transpose(0, 2, 1)).view(np.uint32).reshape(words.shape)


@handles("ldmatrix", "stmatrix")
def move_tiles(d: InstructionDecoder) -> Step:
    """Each of the first lanes gives the address of one row."""
    (count, transposes), stores, number = _tiles(d), d.base == "stmatrix", d.code.first_number + d.pc
    access, read_address = access_at(d, int(not stores), space_of(d), 16, "writes" if stores else "reads")
    readers = [d.read(item, "b32") for item in d.items(1) if stores]
    writers = [d.write(item, "b32") for item in d.items(0) if not stores]
    doubters = [_doubting_nans(d, item, "bf16", "b32") for item in d.items(0) if not stores]

    def move(threads: Threads, _: Array) -> None:
        _require_whole_warps(threads.machine, threads.ids)
        owners = threads.where(threads.machine.lane[threads.ids] < 8 * count)
        if stores:
            words = np.stack([threads.each(read(threads)).reshape(-1, 32) for read in readers], axis=1)
            store(
                owners,
                access,
                read_address(owners),
                (_transposed(words) if transposes else words).reshape(-1, 4),
                number,
            )
        else:
            of_warps = np.zeros(threads.machine.warps, np.int32)
            rows = _load_for_warps(owners, access, read_address(owners), number, of_warps)
            words = owners.each(rows.view(np.uint32)).reshape(-1, count, 32)
            tiles = (_transposed(words) if transposes else words).transpose(1, 0, 2)
            for write, doubt, values in zip(writers, doubters, tiles, strict=True):
                write(threads, values.flatten())
                doubt(threads, of_warps[threads.machine.warp[threads.ids]])
        if threads.machine.races:
            threads.machine.races.sync_warps(threads.ids)

    return collective(d, lambda machine, ids, mask: [mask], None, [], [move])


@handles("movmatrix")
def transpose(d: InstructionDecoder) -> Step:
    _tiles(d)

    def compute(machine: Batch, ids: Array, mask: Array, words: Array) -> Sequence[Array]:
        _require_whole_warps(machine, ids)
        return [_transposed(words)]

    return collective(d, compute, None, [d.read(1, "b32")], [d.write(0, "b32")])
