"""Writes the CUDA of statements that have been dealt out to blocks.

All loads from global memory come first, so that they wait for it only once. A value stays in the registers of its
thread if only that thread needs it, and else lies in shared memory.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from .statements import C_TYPES, Layout, MemoryFacts, MemoryView, Statement, dense_strides

NAME = "jk_glue"
MOST_THREADS = 512
_MOST_ELEMENTS, _MOST_SHARED_BYTES, _MOST_LOADS, _MOST_POINTERS = 16 * MOST_THREADS, 48 << 10, 96, 24


class TooLarge(Exception):
    """The statements do not fit one kernel."""


def _value_type(access: MemoryView) -> str:
    return "float" if access.dtype.is_floating_point else "jk::i64"


def _offset(access: MemoryView, layout: Layout, rank: int, block_strides: Sequence[int]) -> str:
    """That of element `i` of the statement, whose dimensions are the first `rank`."""
    sizes, terms = access.sizes[:rank], [str(layout.offset)]
    terms += (f"blockIdx.{axis} * {step}ll" for axis, step in zip("xy", block_strides, strict=False) if step)
    dims: list[tuple[int, int, int]] = []  # the size, the stride, and the stride of `i`
    for size, stride, step in zip(sizes, layout.strides, dense_strides(sizes), strict=False):
        if size > 1 and dims and dims[-1][1] == size * stride:
            dims[-1] = dims[-1][0] * size, stride, step
        elif size > 1:
            dims.append((size, stride, step))
    for at, (size, stride, step) in enumerate(dims):
        if stride:
            terms.append(f"i / {step}{f' % {size}' if at else ''} * {stride}{'ll' * (size * stride >= 2**31)}")
    return " + ".join(terms)


class KernelSource:
    """`pointers` lists the memory that it takes, and `written` those of them that it writes. Raises `TooLarge`."""

    def __init__(self, statements: Sequence[Statement], facts: Mapping[Hashable, MemoryFacts]) -> None:
        self._facts, self.written = facts, {each.out.memory for each in statements}
        self.most_elements = max(math.prod(each.out.sizes) for each in statements)
        self.threads = min(MOST_THREADS, max(128, -(-self.most_elements // 64) * 32))
        self.pointers: list[Hashable] = []
        self._held: dict[Hashable, list[MemoryView]] = defaultdict(list)
        self._shared: dict[Hashable, bool] = {}  # for each memory that the block holds, whether it is shared
        self._find_held(statements)
        self._loads: dict[MemoryView, str] = {}
        self._early: list[str] = []
        self._late: list[str] = []
        self._body: list[str] = []
        self._since_barrier: set[tuple[Hashable, bool, bool]] = set()  # whether it was written, and whether densely
        self._stored: set[Hashable] = set()
        self._loaded = 0
        for statement in statements:
            self._add(statement)
        declarations = self._declarations()
        if self.most_elements > _MOST_ELEMENTS or self._loaded > _MOST_LOADS or len(self.pointers) > _MOST_POINTERS:
            raise TooLarge
        self.written &= set(self.pointers)
        ahead = ["jk::release_at_once(true);", *self._early, "jk::wait_for_inputs();"]
        lines = [*declarations, *ahead, *self._late, *self._body]
        parameters = (f"{'const ' * (each not in self.written)}unsigned char* p{each}" for each in self.pointers)
        self.text = (
            "#include <jit_kernel/device/glue.cuh>\nusing namespace jk::glue;\n"
            f"__global__ void __launch_bounds__({self.threads}) {NAME}({', '.join(parameters)}) {{\n"
            + "".join(f"  {line}\n" for line in lines)
            + "}\n"
        )

    def _find_held(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if self._facts[statement.out.memory].is_new:
                self._shared.setdefault(statement.out.memory, False)
            for access in (statement.out, *statement.reads):
                if access.memory in self._shared:
                    self._held[access.memory].append(access)
                    self._shared[access.memory] |= not self._stays_in_thread(statement, access)
        read = {access.memory for statement in statements for access in statement.reads}
        self._shared = {memory: is_shared for memory, is_shared in self._shared.items() if memory in read}

    @staticmethod
    def _stays_in_thread(statement: Statement, access: MemoryView) -> bool:
        return access.is_dense and not statement.by_rows and access is not statement.table

    def _declarations(self) -> list[str]:
        lines, shared_bytes = [], 0
        for memory, is_shared in self._shared.items():
            accesses = self._held[memory]
            count = max(each.extent for each in accesses)  # a write's, if a read is offset by its block
            if any(each.dtype != accesses[0].dtype for each in accesses):
                raise TooLarge
            shared_bytes += is_shared * (count + 1) * (4 if accesses[0].dtype.is_floating_point else 8)
            size = count if is_shared else self._turns(count)
            lines.append(f"{'__shared__ ' * is_shared}{_value_type(accesses[0])} m{memory}[{size}];")
        if shared_bytes > _MOST_SHARED_BYTES:
            raise TooLarge
        return lines

    def _turns(self, count: int) -> int:
        return -(-count // self.threads)

    def _loop(self, count: int, body: str) -> str:
        head = f"for (unsigned n = 0, i = threadIdx.x; n < {self._turns(count)}; ++n, i += {self.threads})"
        return f"#pragma unroll\n  {head} {{ {body} }}"

    def _in_global(self, access: MemoryView, rank: int) -> str:
        if access.memory not in self.pointers:
            self.pointers.append(access.memory)
        return f"p{access.memory}, {_offset(access, access.whole, rank, access.block_strides)}"

    def _in_block(self, access: MemoryView, rank: int) -> str:
        index = _offset(access, access.own, rank, access.own_block_strides) if self._shared[access.memory] else "n"
        return f"m{access.memory}[{index}"

    def _read(self, access: MemoryView, statement: Statement) -> str:
        rank = len(statement.sizes)
        if access.memory is None:
            return f"jk::i64({_offset(access, access.whole, rank, access.block_strides)})"
        if access.memory in self._shared:
            return f"{self._in_block(access, rank)}]"
        if access.memory in self._stored:
            raise TooLarge
        if access not in self._loads:
            is_uniform = not any(
                stride for size, stride in zip(access.sizes, access.whole.strides, strict=True) if size > 1
            )
            name, count = f"v{len(self._loads)}", self.threads if is_uniform else statement.elements
            load = f"{name}[n] = load<{C_TYPES[access.dtype]}>(i < {count}, {self._in_global(access, rank)});"
            lines = self._early if self._facts[access.memory].is_early else self._late
            lines += f"{_value_type(access)} {name}[{self._turns(count)}];", self._loop(count, load)
            self._loaded += self._turns(count)
            self._loads[access] = f"{name}[{0 if is_uniform else 'n'}]"
        return self._loads[access]

    def _looked_up(self, index: str, table: MemoryView, rank: int) -> str:
        checked = f"checked({index}, {table.sizes[-1]})"
        if table.memory in self._shared:
            return f"{self._in_block(table, rank)} + {checked} * {table.own.strides[-1]}]"
        if table.memory in self.written:
            raise TooLarge
        place = f"{self._in_global(table, rank)} + {checked} * {table.whole.strides[-1]}"
        return f"load<{C_TYPES[table.dtype]}>(true, {place})"

    def _wait_for_others(self, statement: Statement) -> None:
        """Adds a barrier if another thread may have touched what this statement does."""
        touches = [(each.memory, False, self._stays_in_thread(statement, each)) for each in statement.reads]
        touches.append((statement.out.memory, True, self._stays_in_thread(statement, statement.out)))
        is_old = not self._facts[statement.out.memory].is_new  # so other threads have loaded it at the start
        if is_old or any(
            memory == other and (writes or wrote) and not (is_own and was_own)
            for memory, writes, is_own in touches
            for other, wrote, was_own in self._since_barrier
        ):
            self._body.append("__syncthreads();")
            self._since_barrier = set()
        self._since_barrier.update(touches)

    def _add(self, statement: Statement) -> None:
        out, rank, kind = statement.out, len(statement.sizes), C_TYPES[statement.out.dtype]
        self._wait_for_others(statement)
        if statement.by_rows:
            [rows] = statement.operands
            if not (rows.is_dense and out.is_dense):
                raise TooLarge
            sizes = f"{statement.elements}, {rows.sizes[-1]}, {out.sizes[-1]}"
            self._body.append(f"{statement.code}<{sizes}>(m{rows.memory}, m{out.memory});")
            return
        value = statement.code.format(*(self._read(each, statement) for each in statement.operands))
        value = self._looked_up(value, statement.table, rank) if statement.table else value
        steps = [f"const auto x = rounded<{kind}>({value});"]
        if out.memory in self._shared:
            steps.append(f"{self._in_block(out, rank)}] = x;")
        if self._facts[out.memory].is_needed_later:
            is_first = " && ".join(["true", *(f"!blockIdx.{'xy'[axis]}" for axis in statement.idle_axes)])
            steps.append(f"if ({is_first}) store<{kind}>({self._in_global(out, rank)}, x);")
        self._stored.add(out.memory)
        self._body.append(self._loop(statement.elements, f"if (i < {statement.elements}) {{ {' '.join(steps)} }}"))
