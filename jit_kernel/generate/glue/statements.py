"""What a generated kernel does, as a list of loops over views of memory."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

C_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "jk::bf16",
    torch.float16: "jk::f16",
    torch.int64: "jk::i64",
    torch.int32: "int",
    torch.bool: "bool",
}


class Layout(NamedTuple):
    offset: int
    strides: tuple[int, ...]


class MemoryView(NamedTuple):
    """A view, as a statement reads or writes it. Without memory, its value is its offset."""

    memory: Hashable
    dtype: torch.dtype
    sizes: tuple[int, ...]  # those of its statement, and for a table or a row one more
    whole: Layout
    own: Layout  # in the part of the memory that belongs to one block
    block_strides: tuple[int, ...] = ()
    own_block_strides: tuple[int, ...] = ()  # which are not zero where a block reads a part of its copy of the whole

    @classmethod
    def of(
        cls, memory: Hashable, dtype: torch.dtype, sizes: Sequence[int], offset: int, strides: Sequence[int]
    ) -> "MemoryView":
        layout = Layout(offset, tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)))
        return cls(memory, dtype, tuple(sizes), layout, layout)

    @property
    def is_dense(self) -> bool:
        """Whether a loop's n-th element is the n-th of the block's part, and so can stay in the thread that has it."""
        dims = zip(self.sizes, self.own.strides, dense_strides(self.sizes), strict=True)
        is_in_order = all(size == 1 or stride == dense for size, stride, dense in dims)
        return is_in_order and not (self.own.offset or any(self.own_block_strides))

    @property
    def extent(self) -> int:
        return (
            self.own.offset
            + 1
            + sum((size - 1) * step for size, step in zip(self.sizes, self.own.strides, strict=True))
        )


class Statement(NamedTuple):
    """`out = code.format(*operands)` for each element of `sizes`.

    With a `table`, `code` gives an index into that table's last dimension instead. With `by_rows`, it names a function
    of device/glue.cuh, from the rows of the one operand to those of `out`.
    """

    sizes: tuple[int, ...]
    code: str
    out: MemoryView
    operands: tuple[MemoryView, ...] = ()
    table: MemoryView | None = None
    by_rows: bool = False
    idle_axes: tuple[int, ...] = ()  # of the grid, along which every block does the same

    @property
    def reads(self) -> tuple[MemoryView, ...]:
        return (*self.operands, self.table) if self.table else self.operands

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    def with_accesses(self, out: MemoryView, reads: Sequence[MemoryView]) -> "Statement":
        count = len(self.operands)
        return self._replace(out=out, operands=tuple(reads[:count]), table=reads[count] if self.table else None)


class MemoryFacts(NamedTuple):
    is_new: bool  # nothing before the run has written it, so a block may keep its part to itself
    is_early: bool  # no call of the step writes it, so it may be read before the PDL wait
    is_weight: bool
    is_needed_later: bool


def dense_strides(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
