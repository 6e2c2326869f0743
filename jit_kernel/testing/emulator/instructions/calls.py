"""Calls of functions, and those that a driver supplies: printf, assert, malloc and free."""

import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from ..decoder import InstructionDecoder, handles
from ..faults import Fault, Unsupported
from ..frames import MOST_NESTED_CALLS
from ..machine import Step, Threads
from ..memory import Access
from ..operands import SINK, Register, Symbol, Variable, Vector
from ..regions import Region
from .moves import load, store

_CONVERSION = re.compile(r"%([-+ #0]*)(\d*|\*)(\.(?:\d*|\*))?(hh?|ll?|[zjt])?([diouxXcspeEfFgGaA%])")
_HEAP_BYTES = 8 << 20  # as CUDA has by default


class _SuppliedCall:
    """By one thread."""

    def __init__(self, thread: Threads, number: int) -> None:
        self.thread, self.number = thread, number

    def read(self, address: int, layout: str) -> int:
        size = struct.calcsize(layout)
        rows = load(
            self.thread,
            Access("", size, "reads", SINK, size),
            np.array([address], np.uint64).view(np.int64),
            self.number,
        )
        return struct.unpack(layout, rows.tobytes())[0]

    def text(self, address: int) -> str:
        found = bytearray()
        while byte := self.read(address + len(found), "B"):
            found.append(byte)
        return found.decode(errors="replace")

    def vprintf(self, pattern: int, at: int) -> int:
        taken = 0

        def take(layout: str) -> int:
            nonlocal at, taken
            size = struct.calcsize(layout)
            at, taken = -(-at // size) * size + size, taken + 1
            return self.read(at - size, layout)

        def converted(found: re.Match[str]) -> str:
            flags, width, precision, length, kind = found.groups("")
            if kind == "%":
                return kind
            start = (
                "%"
                + flags
                + "".join(part.replace("*", str(take("i"))) if "*" in part else part for part in (width, precision))
            )
            if kind in "eEfFgG":
                return (start + kind) % take("d")
            if kind in "spaA":
                value = take("d" if kind in "aA" else "Q")
                return (start + "s") % (
                    float(value).hex() if kind in "aA" else hex(value) if kind == "p" else self.text(value)
                )
            value = take("Q" if length[:1] in ("l", "z", "j", "t") else "I")
            bits = {"hh": 8, "h": 16, "": 32}.get(length, 64) if kind != "c" else 8
            value = (value + (half := 1 << bits - 1 if kind in "di" else 0)) % (1 << bits) - half
            return (start + kind) % value

        sys.stdout.write(_CONVERSION.sub(converted, self.text(pattern)))
        return taken

    def assertfail(self, condition: int, *_: int) -> int:
        raise Fault(self.thread.ids[0], f"the assertion `{self.text(condition)}` failed")

    def malloc(self, size: int) -> int:
        heap = self.thread.frame.library.heap
        if size + sum(each.end - each.start for each in heap) > _HEAP_BYTES:
            return 0
        heap.append(Region.allocated("a block from malloc", size, 16))
        return heap[-1].start

    def free(self, address: int) -> int:
        heap = self.thread.frame.library.heap
        if address and not any(each.start == address for each in heap):
            raise Fault(
                self.thread.ids[0], f"it frees {address:#x}, which malloc did not give or which is free already"
            )
        heap[:] = (each for each in heap if each.start != address)
        return 0


_SUPPLIED: dict[str, Callable[..., int]] = {
    "vprintf": _SuppliedCall.vprintf,
    "__assertfail": _SuppliedCall.assertfail,
    "malloc": _SuppliedCall.malloc,
    "free": _SuppliedCall.free,
}


def _supplied(function: Callable[..., int], results: list[Variable], arguments: list[Variable], number: int) -> Step:
    def step(threads: Threads) -> None:
        for index in range(len(threads.ids)):
            call = _SuppliedCall(thread := threads.where(slice(index, index + 1)), number)
            values = (call.read(thread.frame.address_of(each), "Q" if each.size == 8 else "I") for each in arguments)
            value = np.array([function(call, *values)], np.uint64)
            for each in results:
                access, address = (
                    Access("", each.size, "writes", SINK, each.size),
                    np.array([thread.frame.address_of(each)]),
                )
                store(thread, access, address, value.astype(f"u{each.size}"), number)

    return step


@handles("call")
def call(d: InstructionDecoder) -> Step:
    d.flag("uni")
    operands = list(d.operands) if isinstance(d.operand(0), Vector) else [Vector(()), *d.operands]
    results, target, arguments = (*operands, Vector(()))[:3]
    if not (isinstance(results, Vector) and isinstance(arguments, Vector)):
        raise Unsupported
    outputs, inputs = ([each for each in some.items if isinstance(each, Variable)] for some in (results, arguments))
    if len(outputs + inputs) != len(results.items + arguments.items):
        raise Unsupported
    library, pc = d.library, d.pc
    if isinstance(target, Symbol) and target.name not in library.module.functions:
        if target.name not in _SUPPLIED:
            raise Unsupported(target.name)
        return _supplied(_SUPPLIED[target.name], outputs, inputs, d.code.first_number + pc)
    read_target = d.read(target, "u64")

    def step(threads: Threads) -> bool:
        addresses = read_target(threads)
        for address, part in (
            list(threads.by_value(addresses)) if isinstance(target, Register) else [(int(addresses[0]), threads)]
        ):
            if not (code := library.code_at(address)):
                raise Fault(part.ids[0], f"it calls {address:#x}, which is no function")
            if len(threads.frame.path) >= MOST_NESTED_CALLS:
                raise Fault(part.ids[0], f"its calls are nested over {MOST_NESTED_CALLS} deep")
            frame = threads.frame.enter(pc, code, outputs + inputs, len(part.ids))
            threads.machine.memory.reserve_local(frame.local_end)
            threads.machine.resume(Threads(threads.machine, frame, part.ids), 0)
        return True

    return step
