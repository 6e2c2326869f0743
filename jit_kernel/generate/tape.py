"""A decode step as a list of calls: torch's ops and ours, on the tensors that they had when they were recorded.

A tensor stands for a view of a piece of memory. So ops that only make views or allocate are left out, and a replay
gives each piece new memory for just as long as it is needed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, UntypedStorage

from ..once import is_cancelled
from ..ops.machinery.op import Op
from ..torch_bridge import torch_internals
from ..torch_bridge.torch_internals import OpOverload
from ..torch_bridge.walk import tensors_in

aten = torch.ops.aten
memory_of = Tensor.untyped_storage

_ALLOCATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
# Attention writes these, but they outlive a step and belong to it alone.
_PERSISTENT = ("cache", "partials", "arrivals")
# Other libraries' ops that only compute their results, on the current stream.
_PURE_OPS = {f"bitsandbytes::{name}" for name in ("gemm_4bit", "gemv_4bit", "dequantize_4bit", "dequantize_blockwise")}
_UNREPEATABLE = {
    torch.Tag.data_dependent_output: "reads a tensor on the host",
    torch.Tag.dynamic_output_shape: "has a result whose size depends on data",
    torch.Tag.nondeterministic_seeded: "draws random numbers",
    torch.Tag.inplace_view: "reshapes a tensor in place",
}


class NoGraph(Exception):
    """Why `generate()` takes its steps eagerly."""


class PassingFailure(NoGraph):
    """A reason that may be gone by the next call, and so is not remembered."""


def bytes_of(memory: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return [map_tensors(function, each) for each in value]
    return function(value) if isinstance(value, Tensor) else value


@dataclass(eq=False)
class RecordedCall:
    op: Op | OpOverload
    arguments: dict[str, Any]
    results: Sequence[Tensor] = ()  # those that one of torch's ops allocates

    @classmethod
    def of(cls, op: Op, **given: Any) -> "RecordedCall":
        return cls(op, dict(zip(op.parameters, op.arguments_from(**given), strict=True)))

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def but(self, **changes: Any) -> "RecordedCall":
        return RecordedCall(self.op, self.arguments | changes, self.results)

    def __post_init__(self) -> None:
        if isinstance(self.op, Op):
            is_written = dict(zip(self.arguments, self.op.is_written(list(self.arguments.values())), strict=True))
            is_written |= dict.fromkeys(_PERSISTENT, False)
            read = [value for name, value in self.arguments.items() if not is_written[name]]
            written = [value for name, value in self.arguments.items() if is_written[name]]
        else:
            read, written = list(self.arguments.values()), torch_internals.written_arguments(self.op, self.arguments)
        self.reads = {memory_of(each) for each in tensors_in(read)}
        self.writes = {memory_of(each) for each in tensors_in([*written, *self.results])}


class GeneratedCall(NamedTuple):
    """A launch of a kernel that stands for a run of recorded calls."""

    kernel: Any
    shape: Any
    tensors: list[Tensor]
    reads: set[UntypedStorage]
    writes: set[UntypedStorage]


class Recorder:
    """Takes the ops of a forward. `given` are the tensors from outside the step, which it may read but not write."""

    def __init__(self, device: torch.device, given: Iterable[Tensor]) -> None:
        self.calls: list[RecordedCall] = []
        self.refusal: str | None = None  # kept, since the model's code may catch an exception
        self.literals: list[Tensor] = []  # made by `torch.tensor`
        self.lasting: set[UntypedStorage] = set()  # given memory that it may write after all
        self._device = device
        self._given = {memory_of(each) for each in given}
        self._varying = set(self._given)
        self._made: set[UntypedStorage] = set()

    def refuse(self, why: str) -> NoReturn:
        self.refusal = self.refusal or why
        raise NoGraph(why)

    def varies(self, tensor: Tensor) -> bool:
        """Whether it depends on a given tensor."""
        return memory_of(tensor) in self._varying

    def give(self, *tensors: Tensor, writable: bool = False) -> None:
        self._given.update(map(memory_of, tensors))
        self.withhold(*tensors)
        if writable:
            self.lasting.update(map(memory_of, tensors))
            self._made |= self.lasting

    def withhold(self, *tensors: Tensor) -> None:
        """They change from step to step, so nothing that the step needs may depend on them."""
        self._varying.update(map(memory_of, tensors))

    def add(self, call: RecordedCall) -> None:
        if not call.writes <= self._made:
            self.refuse("a step writes a tensor that outlives it")
        if call.reads & self._varying:
            self._varying |= call.writes
        self.calls.append(call)

    def add_ours(self, op: Op, args: Sequence[Any]) -> None:
        """It is not run, since a rule may well fuse it away."""
        with torch_internals.unwatched():
            op.checked(args)
            call = RecordedCall(op, dict(zip(op.parameters, args, strict=True)))
            self.add(call)
            for memory in call.writes:
                bytes_of(memory).zero_()

    def run_aten_op(self, op: OpOverload, arguments: dict[str, Any]) -> Any:
        if is_cancelled():
            raise KeyboardInterrupt
        inputs = tensors_in(arguments)
        if not all(map(torch_internals.has_own_memory, inputs)):
            self.refuse("a step uses a tensor subclass")
        is_gather = op is aten.index.Tensor and all(each.dtype == torch.int64 for each in inputs[1:])
        for why in (why for tag, why in _UNREPEATABLE.items() if tag in op.tags and not is_gather):
            self.refuse(f"{op.name()} {why}")
        if op.namespace not in ("aten", "prims") and op.name() not in _PURE_OPS:
            self.refuse(f"{op.name()} is another library's op")
        if not RecordedCall(op, arguments).writes <= self._made:
            self.refuse("a step writes a tensor that outlives it")
        result = op(**arguments)
        old = set(map(memory_of, inputs))
        new = [each for each in tensors_in([result]) if memory_of(each) not in old]
        if op is aten.lift_fresh.default:
            self.literals += inputs
        self._made.update(map(memory_of, new))
        call = RecordedCall(op, arguments, new)
        if call.writes and op.overloadpacket not in _ALLOCATORS:
            if self._device.type != "cpu" and any(each.is_cpu for each in new) and call.reads & self._varying:
                self.refuse(f"{op.name()} reads a tensor on the host")
            self.add(call)
        return result

    def calls_for(self, output: Tensor) -> list[RecordedCall]:
        """Returns the calls that it needs, which must not depend on anything that a replay would not see change."""
        calls, literals = needed(self.calls, {memory_of(output), *self.lasting}), set(map(memory_of, self.literals))
        known = self._made | self._given | literals
        for call in calls:
            if not call.reads <= known:
                raise NoGraph("a step reads a mask or another tensor that is not the model's own")
            for each in tensors_in([call.arguments, call.results]):
                if each.device != self._device and (each.dim() or memory_of(each) not in literals):
                    raise NoGraph(f"a step uses a tensor on {each.device}")
        return calls


def needed(calls: Sequence[RecordedCall], lasting: Set[UntypedStorage]) -> list[RecordedCall]:
    """Returns the calls on which that memory depends."""
    wanted, kept = set(lasting), []
    for call in reversed(calls):
        if call.writes & wanted:
            wanted |= call.reads
            kept.append(call)
    return kept[::-1]


def _last_uses(calls: Sequence[RecordedCall | GeneratedCall]) -> Iterator[list[UntypedStorage]]:
    last = {memory: index for index, call in enumerate(calls) for memory in call.reads | call.writes}
    for index, call in enumerate(calls):
        yield [memory for memory in call.reads | call.writes if last[memory] == index]


def replay(
    calls: Sequence[RecordedCall | GeneratedCall], output: Tensor, states: Iterable[Tensor],
    launch: Callable[[Op, Mapping[str, Any]], None],
) -> Tensor:  # fmt: skip
    """Runs them all, and returns the new `output`. `states` are written in place. `launch` runs one of our ops."""
    temporary = {memory for call in calls for memory in call.writes} - set(map(memory_of, states))
    live: dict[UntypedStorage, UntypedStorage] = {}

    def current(tensor: Tensor) -> Tensor:
        memory = memory_of(tensor)
        if memory not in temporary:
            return tensor
        if memory not in live:
            live[memory] = UntypedStorage(memory.nbytes(), device=memory.device)
        return tensor.new_empty(0).set_(live[memory], tensor.storage_offset(), tensor.shape, tensor.stride())

    for call, finished in zip(calls, _last_uses(calls), strict=True):
        if isinstance(call, GeneratedCall):
            call.kernel[call.shape](*map(current, call.tensors))
        elif isinstance(call.op, Op):
            launch(call.op, map_tensors(current, call.arguments))
        else:
            arguments = map_tensors(current, call.arguments)
            old = set(map(memory_of, tensors_in(arguments)))
            new = [each for each in tensors_in([call.op(**arguments)]) if memory_of(each) not in old]
            for recorded, made in zip(call.results, new, strict=True):
                if (made.shape, made.stride()) != (recorded.shape, recorded.stride()):
                    raise NoGraph(f"{call.op.name()} gave another layout when it was replayed")
                live[memory_of(recorded)] = memory_of(made)
        for memory in finished:
            if memory is not memory_of(output):
                live.pop(memory, None)
    return current(output)
