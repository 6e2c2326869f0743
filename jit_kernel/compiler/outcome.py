"""What one run of a compiler gave."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

Facts = dict[str, Any]  # what is stored with an object, as JSON


class Status(Enum):
    BUILT = auto()
    REJECTED = auto()  # it found fault with the source or the flags
    KILLED = auto()  # or it ran out of memory, so another try may succeed
    CRASHED = auto()


@dataclass(frozen=True)
class Compiled:
    status: Status
    log: str = ""
    cubin: bytes = b""
    ptx: bytes = b""
