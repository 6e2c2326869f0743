"""Packs a unit's device code for include/jit_kernel/host_half/registry.cc, once it agrees with the host half."""

import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..arch import arch_number
from ..cuda_source.tokens import NeedsNvcc
from ..specs.interface import Interface
from ..specs.spec import Row
from .diagnostics import Resources
from .ptx_variables import PtxSymbols

_ALIGNMENT = 64
_FLAG_OF_SUFFIX = {"a": 1 << 20, "f": 1 << 21}


class DeviceHalf(NamedTuple):
    arch: str
    cubin: bytes
    ptx: str
    interface: Interface
    resources: Resources


def _padded(data: bytes, step: int) -> bytes:
    return data + b"\0" * (-len(data) % step)


def _fat_binary(halves: Sequence[DeviceHalf]) -> bytes:
    """Writes the container that CUDA's runtime registers: a header, and each cubin behind one of its own."""
    entries = b""
    for half in halves:
        cubin, flags = _padded(half.cubin, 8), 0x11 | _FLAG_OF_SUFFIX.get(half.arch[-1], 0)  # 64 bits, for Linux
        entries += (
            struct.pack("<HHIQ8xHHI8xQ16x", 2, 0x101, 64, len(cubin), 8, 1, arch_number(half.arch), flags) + cubin
        )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def _lines(rows: Sequence[Row], half: DeviceHalf) -> list[str]:
    lines, interface = [], half.interface
    variables = PtxSymbols(half.ptx).variables if interface.variables else {}
    for index, (name, sizes) in enumerate(rows):
        if sizes is not None and (entry := interface.entries.get(name)):
            on_device = [parameter.size for parameter in entry.parameters]
            if sizes != on_device:
                raise NeedsNvcc(name, f"its parameters have {sizes} bytes on the host, but {on_device} on the device")
            lines.append(f"{index} 0 0 {entry.symbol}")
        elif sizes is None and (variable := interface.variables.get(name)):
            size, is_constant = variables[variable.symbol][:2]
            lines.append(f"{index} {size} {int(is_constant)} {variable.symbol}")
    return lines


def image(rows: Sequence[Row], halves: Sequence[DeviceHalf], *, emulated: bool) -> bytes:
    """`halves` have the same instances, each for one architecture. Raises `NeedsNvcc`."""
    lines, *of_others = (_lines(rows, half) for half in halves)
    if any(each != lines for each in of_others):
        raise NeedsNvcc(rows[0].name, "its symbols differ between the visible GPUs; set CUDA_VISIBLE_DEVICES")
    head = _padded(bytes(8) + "".join(f"{line}\0" for line in [*lines, ""]).encode(), _ALIGNMENT)
    binary = json.dumps([halves[0].ptx, halves[0].resources]).encode() + b"\0" if emulated else _fat_binary(halves)
    return struct.pack("<q", len(head)) + head[8:] + binary
