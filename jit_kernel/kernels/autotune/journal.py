"""Undoes what a call does to tensors and to torch's random state.

Torch's ops, our ops and users' kernels announce what they write, so a tensor is copied just before its first write,
whatever holds it. Other libraries' kernels announce nothing, so the call's own tensors are copied up front.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ...torch_bridge import torch_internals


class NoRoom(Exception):
    """A tensor that is about to be written is too large to copy."""


def tensors_in(root: object, *, attributes: bool) -> Iterator[Tensor]:
    """Inside containers, and with `attributes` also inside other objects."""
    seen, waiting = {}, [root]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (Mapping, list, tuple, set, frozenset, deque)):
            waiting += value.values() if isinstance(value, Mapping) else value
        elif attributes and not isinstance(value, (type, ModuleType, FunctionType)):
            slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
            waiting += [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def _bytes_of(tensor: Tensor) -> Tensor:
    """A view that can be written whatever the tensor's dtype and mode, and that leaves its version alone."""
    size = tensor.itemsize
    dims = [(count, stride * size) for count, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    shape, strides = zip(*dims, (size, 1), strict=True)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), tensor.storage_offset() * size, shape, strides)


def _is_small(tensor: Tensor) -> bool:
    """Whether a copy that is only a precaution leaves the program most of its free memory."""
    return not tensor.is_cuda or tensor.nbytes < torch.cuda.mem_get_info(tensor.device)[0] // 8


class _Copy:
    def __init__(self, view: Tensor, is_written: bool) -> None:
        self.view, self.before, self.is_written = view, view.clone(), is_written

    def put_back(self) -> None:
        if self.is_written or not torch.equal(self.view, self.before):
            self.view.copy_(self.before)


class Journal:
    """`run` calls a function, and `undo` puts back all that such calls have changed.

    With `must_undo`, a write that could not be undone raises `NoRoom` before it happens. Otherwise it happens, and
    `is_whole` turns false. Without `copies`, as under graph capture, that is every write.
    """

    def __init__(self, *, must_undo: bool, copies: bool = True) -> None:
        self.is_whole = True
        self._must_undo, self._makes_copies, self._poisons = must_undo, copies, False
        self._copies: dict[tuple[Any, ...], _Copy] = {}
        self._written: set[tuple[Any, ...]] = set()  # by the last run
        self._new_storages: set[int] = set()
        self._random_states: tuple[Tensor, Tensor | None] | None = None

    def expect(self, written: Iterable[Tensor], others: Iterable[Tensor]) -> None:
        if self._makes_copies:
            self.will_write(written)
            for tensor in filter(_is_small, filter(torch_internals.has_own_memory, others)):
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._copy(tensor, is_written=False)

    def _copy(self, tensor: Tensor, *, is_written: bool) -> None:
        if not tensor.numel() or _storage(tensor) in self._new_storages:
            return
        if not self._makes_copies:
            raise torch.OutOfMemoryError
        if (place := _place(tensor)) not in self._copies:
            with torch_internals.unwatched(), torch.inference_mode(False):
                self._copies[place] = _Copy(_bytes_of(tensor), is_written)
        if is_written:
            self._copies[place].is_written = True
            self._written.add(place)

    def will_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(torch_internals.has_own_memory, tensors):
            try:
                self._copy(tensor, is_written=True)
            except torch.OutOfMemoryError:
                if self._must_undo:
                    raise NoRoom(f"a written tensor of shape {list(tensor.shape)} is too large to copy") from None
                self.is_whole = False

    def has_allocated(self, tensors: Sequence[Tensor], *, are_blank: bool) -> None:
        self._new_storages.update(map(_storage, tensors))
        for tensor in tensors if are_blank and self._poisons else ():
            _bytes_of(tensor).fill_(0xFF)

    def has_written(self, tensor: Tensor) -> bool:
        """In the last run, as far as it announced that or its values show it."""
        return any(place[:2] == _place(tensor)[:2] for place in self._written) or self.has_changed(tensor)

    def has_changed(self, tensor: Tensor) -> bool:
        copy = self._copies.get(_place(tensor))
        return copy is not None and not torch.equal(copy.view, copy.before)

    def will_draw(self) -> None:
        if not self._makes_copies:
            self.is_whole = False
        elif not self._random_states:
            on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
            self._random_states = torch.get_rng_state(), on_gpu

    def run(self, call: Callable[[], Any], *, poisons: bool = False) -> Any:
        """With `poisons`, `torch.empty` gives NaN, and not memory in which an earlier call left its result."""
        self._written, self._poisons = set(), poisons
        with torch_internals.watching_writes(self):
            return call()

    def undo(self) -> None:
        for copy in reversed(self._copies.values()):  # where two overlap, the earlier has the older values
            copy.put_back()
        if self._random_states:
            on_cpu, on_gpu = self._random_states
            torch.set_rng_state(on_cpu)
            if on_gpu is not None:
                torch.cuda.set_rng_state(on_gpu)

    def rehearse(self, call: Callable[[], Any]) -> None:
        """Run and undo. A write that a second run does not repeat, as to a table that is filled on first use, stays."""
        known = set(self._copies)
        try:
            self.run(call)
            if filled := {place: copy.view.clone() for place, copy in self._copies.items() if place not in known}:
                self.undo()
                self.run(call)
                for place in filled.keys() - self._written:
                    self._copies.pop(place).view.copy_(filled[place])
        finally:
            self.undo()
