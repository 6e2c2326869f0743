"""Turns one instruction into a function of threads. The files in instructions/ say how for each opcode."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from . import floats, special
from .code import Code, storage
from .faults import Unsupported
from .floats import Array
from .library import Library
from .machine import Reader, Step, Threads, Writer
from .operands import SINK, Address, Constant, Negated, Operand, Register, Symbol, Variable, Vector
from .ptx import Instruction

Handler = Callable[["InstructionDecoder"], Step]

HANDLERS: dict[str, Handler] = {}
INTEGERS = tuple(f"{kind}{bits}" for kind in "bsu" for bits in (8, 16, 32, 64))
HALVES = ("f16", "bf16", "f16x2", "bf16x2")

_TYPE = re.compile(r"pred|[bsu]\d+(x2)?|(b|t)?f\d\d(x2)?|e\dm\d(x2)?")
_DTYPES: dict[str, Any] = {
    **{name: np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}") for name in INTEGERS},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype("u2")),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "s16x2", "u16x2"), np.dtype("u4")),
    **{"f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)},
}


def handles(*bases: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(bases, handler))
        return handler

    return register


def dtype_of(name: str) -> np.dtype[Any]:
    """A type that NumPy lacks is held as its bits."""
    if name not in _DTYPES:
        raise Unsupported
    return _DTYPES[name]


def bits_of(name: str) -> str:
    return f"b{8 * dtype_of(name).itemsize}"


def _literal(operand: Constant, name: str) -> Array:
    dtype, (value, float_bits) = dtype_of(name), operand
    if float_bits and float_bits != 8 * dtype.itemsize:
        value = float(floats.decode(np.array([value], f"u{float_bits // 8}"), f"f{float_bits}")[0])
    if isinstance(value, float) or (dtype.kind == "f" and not float_bits):
        if dtype.kind != "f":
            raise Unsupported
        return np.array([value], dtype)
    return np.array([value % 2**64], np.uint64).astype(bool if name == "pred" else f"u{dtype.itemsize}").view(dtype)


class InstructionDecoder:
    """A handler takes each modifier that it honours. One that is left over makes the instruction unsupported."""

    def __init__(self, library: Library, code: Code, pc: int, instruction: Instruction) -> None:
        self.library = library
        self.code, self.pc, self.instruction, self.operands = code, pc, instruction, instruction.operands
        self.base, *modifiers = instruction.opcode.split(".")
        self.types = [each for each in modifiers if _TYPE.fullmatch(each)]
        self._left = [each for each in modifiers if each not in self.types]

    def step(self) -> Step:
        if self.base not in HANDLERS:
            raise Unsupported
        step = HANDLERS[self.base](self)
        if self._left:
            raise Unsupported
        return step

    def choice(self, *names: str) -> str:
        """The first of these modifiers that it has, or ""."""
        found = next((each for each in self._left if each in names), "")
        if found:
            self._left.remove(found)
        return found

    def flag(self, name: str) -> bool:
        return bool(self.choice(name))

    def matching(self, pattern: str) -> list[str]:
        return [self.choice(each) for each in list(self._left) if re.fullmatch(pattern, each)]

    def type(self, *allowed: str) -> str:
        if len(self.types) != 1 or (allowed and self.types[0] not in allowed):
            raise Unsupported
        return self.types[0]

    def operand(self, which: int | Operand) -> Operand:
        if isinstance(which, int) and which >= len(self.operands):
            raise Unsupported
        return self.operands[which] if isinstance(which, int) else which

    def items(self, which: int | Operand) -> tuple[Operand, ...]:
        operand = self.operand(which)
        return operand.items if isinstance(operand, Vector) else (operand,)

    def read(self, which: int | Operand, name: str) -> Reader:
        operand, dtype = self.operand(which), dtype_of(name)
        if isinstance(operand, Register):
            slot, held = operand.slot, storage(operand.bits)
            if held == dtype:
                return lambda threads: threads.get(slot)
            if held.itemsize == dtype.itemsize:
                return lambda threads: threads.get(slot).view(dtype)
            return lambda threads: threads.get(slot).astype(f"u{dtype.itemsize}").view(dtype)
        if isinstance(operand, Constant):
            value = _literal(operand, name)
            return lambda threads: value
        if isinstance(operand, Negated):
            predicate = self.read(operand.predicate, "pred")
            return lambda threads: ~predicate(threads)
        if isinstance(operand, Address):
            base, offset = self.read(operand.base, name), _literal(Constant(operand.offset), name)
            return (lambda threads: base(threads) + offset) if operand.offset else base
        if isinstance(operand, Symbol) and (register := special.reader(operand.name)):
            return lambda threads: register(threads).astype(dtype)
        if isinstance(operand, Variable) or (isinstance(operand, Symbol) and self.library.has(operand.name)):
            return lambda threads: np.array([threads.frame.address_of(operand)], np.uint64).astype(dtype)
        raise Unsupported(operand.name) if isinstance(operand, Symbol) else Unsupported

    def write(self, which: int | Operand, name: str) -> Writer:
        """A register that is wider than the type gets the value extended."""
        operand, dtype = self.operand(which), dtype_of(name)
        if operand == SINK:
            return lambda threads, values: None
        if not isinstance(operand, Register):
            raise Unsupported
        slot, held = operand.slot, storage(operand.bits)
        if held.itemsize == dtype.itemsize:
            return lambda threads, values: threads.set(slot, values.view(held))
        narrow = dtype if dtype.kind == "i" else f"u{dtype.itemsize}"
        return lambda threads, values: threads.set(slot, values.view(narrow).astype(held))

    def map(self, function: Callable[..., Array], result: str, *arguments: str) -> Step:
        """For an instruction whose first operand is a function of the others, which have these types."""
        if len(self.operands) != len(arguments) + 1:
            raise Unsupported
        write, readers = self.write(0, result), [self.read(at, name) for at, name in enumerate(arguments, 1)]
        if len(readers) == 2:
            first, second = readers
            return lambda threads: write(threads, function(first(threads), second(threads)))

        def step(threads: Threads) -> None:
            write(threads, function(*[read(threads) for read in readers]))

        return step
