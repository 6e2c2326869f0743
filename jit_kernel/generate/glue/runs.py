"""Finds the runs of small ops in a recorded step, and puts a generated kernel in the place of each."""

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Hashable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ...arch import arch_number
from ...errors import JitKernelError
from ...kernels.kernel import Kernel
from ...kernels.launch.shape import Launch
from ...loader.jobs import side_by_side
from ...ops.machinery.op import Op
from ...torch_bridge import gpu, torch_internals
from ..tape import GeneratedCall, NoGraph, RecordedCall, Recorder, bytes_of
from .lower import lower
from .source import MOST_THREADS, NAME, KernelSource, TooLarge
from .split import split
from .statements import Layout, MemoryFacts, MemoryView, Statement

log = logging.getLogger("jit_kernel")

# Beside other small ops, these run as their reference implementations spell them.
_SPELLED_OUT = re.compile(r"\w*rmsnorm|\w+_and_mul|apply_rotary_emb|_model_rope")
_PARTS = (1, 2, 4, 8, 16, 64, 256)  # into which a row of the batch may be split
_FEW_ELEMENTS = 2 * MOST_THREADS  # of a block, below which more blocks gain nothing


class _GeneratedKernel(Kernel[Any]):
    def _register(self) -> None:
        """A record prewarms it, but no list of kernels should have it."""


@functools.lru_cache(256)
def _kernel(text: str) -> _GeneratedKernel:
    return _GeneratedKernel(NAME, source=text)


class _Prepared(NamedTuple):
    calls: int  # that it takes
    source: KernelSource
    grid: tuple[int, int]

    @property
    def merit(self) -> tuple[int, int]:
        return self.calls, -max(self.source.most_elements, _FEW_ELEMENTS)


Calls = tuple[tuple[Statement, ...], ...]


def _longest(calls: Calls, facts: Sequence[MemoryFacts], grid: tuple[int, int], least: int) -> _Prepared | None:
    """Returns the kernel that takes most of the first calls, if that is at least `least`."""
    by_memory: dict[Hashable, MemoryFacts] = dict(enumerate(facts))
    count = len(calls)
    while count >= least:
        statements = [each for call in calls[:count] for each in call]
        parts: Sequence[Statement] = statements
        for blocks in (each for each in grid if each > 1):
            parts = list(split(parts, blocks, by_memory))
        if len(parts) < len(statements):
            count = sum(end <= len(parts) for end in itertools.accumulate(map(len, calls)))
            continue
        later = {access.memory for call in calls[count:] for each in call for access in each.reads}
        needs = {
            at: each._replace(is_needed_later=each.is_needed_later or at in later) for at, each in by_memory.items()
        }
        with contextlib.suppress(TooLarge):
            return _Prepared(count, KernelSource(parts, needs), grid if grid[0] > 1 else grid[::-1])
        count -= 1 + (count - least) // 8
    return None


@functools.lru_cache(256)
def _plan(calls: Calls, facts: tuple[MemoryFacts, ...], batch: int) -> _Prepared | None:
    """Layers are alike, so most plans are known."""
    best = None
    for parts in _PARTS:
        found = _longest(calls, facts, (batch, parts), best.calls if best else 1)
        if found and (not best or found.merit > best.merit):
            best = found
        if best and best.merit == (len(calls), -_FEW_ELEMENTS):
            break
    return best


def _is_small(call: RecordedCall) -> bool:
    return not isinstance(call.op, Op) or bool(_SPELLED_OUT.fullmatch(call.op.name))


class _Generator:
    def __init__(
        self, calls: Sequence[RecordedCall], lasting: Set[UntypedStorage], inputs: Set[UntypedStorage], like: Tensor
    ) -> None:
        self._calls, self._lasting, self._inputs, self._like = calls, lasting, inputs, like
        self._first_write: dict[Hashable, int] = {}
        self._last_read: dict[Hashable, int] = {}
        for index, call in enumerate(calls):
            self._first_write |= {each: index for each in call.writes if each not in self._first_write}
            self._last_read.update(dict.fromkeys(call.reads, index))

    def _statements(self, call: RecordedCall) -> list[Statement] | None:
        if not isinstance(call.op, Op):
            return lower(call, self._like.device)
        recorder, arguments = Recorder(self._like.device, ()), call.op.checked(list(call.arguments.values()))
        recorder.give(*map(bytes_of, call.writes), writable=True)
        with contextlib.suppress(NoGraph), torch_internals.intercepting(recorder.run_aten_op):
            arguments.compute()
        parts = [lower(each, self._like.device) for each in recorder.calls]
        return None if recorder.refusal or None in parts else [each for part in parts for each in part or ()]

    def _facts(self, memory: Hashable, start: int, end: int) -> MemoryFacts:
        is_written = memory in self._first_write
        return MemoryFacts(
            is_new=self._first_write.get(memory, end) >= start and memory not in self._inputs,
            is_early=not is_written,
            is_weight=not is_written and memory not in self._inputs,
            is_needed_later=memory in self._lasting or self._last_read.get(memory, 0) >= end,
        )

    def _first_kernel(self, start: int, lowered: Sequence[Sequence[Statement]]) -> tuple[int, GeneratedCall | None]:
        """Returns how many calls it takes. Memory gets numbers, and what is only read starts where the run needs it."""
        everything = [each for call in lowered for each in call]
        written = {each.out.memory for each in everything}
        starts: dict[Hashable, int] = {}  # in bytes
        for access in (each for statement in everything for each in (statement.out, *statement.reads)):
            first = 0 if access.memory in written else access.whole.offset * access.dtype.itemsize // 8 * 8
            starts[access.memory] = min(first, starts.get(access.memory, first))
        starts.pop(None, None)
        memories = list(starts)
        numbers = {memory: number for number, memory in enumerate(memories)}

        def numbered(access: MemoryView) -> MemoryView:
            offset = access.whole.offset - starts.get(access.memory, 0) // access.dtype.itemsize
            layout = Layout(offset, access.whole.strides)
            return access._replace(memory=numbers.get(access.memory), whole=layout, own=layout)

        calls = tuple(
            tuple(each.with_accesses(numbered(each.out), list(map(numbered, each.reads))) for each in call)
            for call in lowered
        )
        facts = tuple(self._facts(memory, start, start + len(lowered)) for memory in memories)
        plan = _plan(calls, facts, len(self._like))
        if not plan or (plan.calls == 1 and isinstance(self._calls[start].op, Op)):
            return 1, None
        passed: list[Any] = [memories[number] for number in plan.source.pointers]  # type: ignore[call-overload]
        writes = {memories[number] for number in plan.source.written}  # type: ignore[call-overload]
        shape = Launch(plan.grid, plan.source.threads, pdl=arch_number(gpu.device_arch(self._like.device)) >= 90)
        tensors = [bytes_of(each)[starts[each] :] for each in passed]
        return plan.calls, GeneratedCall(_kernel(plan.source.text), shape, tensors, set(passed), writes)

    def _of_run(self, start: int, end: int) -> Iterator[tuple[Sequence[RecordedCall], GeneratedCall | None]]:
        is_alone = end - start == 1 and isinstance(self._calls[start].op, Op)
        lowered = {at: None if is_alone else self._statements(self._calls[at]) for at in range(start, end)}
        while start < end:
            known = list(itertools.takewhile(bool, (lowered[at] or [] for at in range(start, end))))
            count, generated = self._first_kernel(start, known) if known else (1, None)
            yield self._calls[start : start + count], generated
            start += count

    def replacements(self) -> Iterator[tuple[Sequence[RecordedCall], GeneratedCall | None]]:
        start = 0
        for is_small, group in itertools.groupby(self._calls, _is_small):
            calls = list(group)
            yield from self._of_run(start, start + len(calls)) if is_small else [(calls, None)]
            start += len(calls)


def with_generated_kernels(
    calls: Sequence[RecordedCall], lasting: Set[UntypedStorage], inputs: Set[UntypedStorage], logits: Tensor
) -> list[RecordedCall | GeneratedCall]:
    """Where a kernel cannot be built, as with no compiler, the run's own calls stay.

    Args:
        lasting: The memory that is read after the step.
        inputs: That which holds something before it, and is no weight.
    """
    found = list(_Generator(calls, lasting, inputs, logits).replacements())
    kernels = list(dict.fromkeys(new.kernel for _, new in found if new))
    device = gpu.device_index(logits.device)

    def build(kernel: _GeneratedKernel) -> _GeneratedKernel | None:
        try:
            kernel.load(device=device)
        except JitKernelError as error:
            log.info("some of torch's ops stay in a decode step: %s", error)
            return None
        return kernel

    built = set(side_by_side(build, kernels))
    return [call for old, new in found for call in ([new] if new and new.kernel in built else old)]
