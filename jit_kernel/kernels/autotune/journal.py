"""Undoes what a call does to tensors, to kernels' variables and to random generators.

Another library's kernel does not say what it writes, so all that the call can reach is copied up front. Torch's ops,
our ops and users' kernels also announce their writes, which covers what lies beyond that reach.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_bridge import torch_internals
from .reach import reached_by

Call = Callable[[], Any]

_COMPARED_AT_ONCE = 1 << 28  # rows, since a comparison takes memory too


class NoRoom(Exception):
    """What a call may write is too large to copy."""


class CalledOnce(Exception):
    """A rehearsal made state that cannot be undone. All is as after that one call, whose result is the argument."""


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def _bytes_of(tensor: Tensor) -> Tensor:
    """Returns a view that can be written whatever the tensor's dtype and mode, and that leaves its version alone."""
    size = tensor.itemsize
    dims = [(count, stride * size) for count, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    shape, strides = zip(*dims, (size, 1), strict=True)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), tensor.storage_offset() * size, shape, strides)


def _size(tensor: Tensor) -> int:
    """Counts the bytes of a copy, in which an expanded dimension has one element."""
    return (
        math.prod(count for count, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        * tensor.itemsize
    )


def _room_on(device: torch.device) -> float:
    """Returns the bytes that copies may take, which leaves the call itself as much again."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) / 2


class _Copy:
    def __init__(self, tensor: Tensor) -> None:
        with torch_internals.unwatched(), torch.inference_mode(False):
            self.view = _bytes_of(tensor)
            self.before = self.view.clone()

    def has_changed(self) -> bool:
        parts = zip(self.view.split(_COMPARED_AT_ONCE), self.before.split(_COMPARED_AT_ONCE), strict=True)
        return not all(torch.equal(now, before) for now, before in parts)

    def put_back(self) -> None:
        if self.has_changed():  # memory that is only read may not be writable
            self.view.copy_(self.before)


class Journal:
    """`run` calls a function, and `undo` puts back all that such calls have changed.

    With `must_undo`, a write that could not be undone raises `NoRoom` before it happens. Otherwise it happens, and
    `is_whole` turns false. Without `copies`, as under graph capture, that is every write.
    """

    def __init__(self, *, must_undo: bool, copies: bool = True) -> None:
        self.is_whole = True
        self.launched: dict[str, set[str]] = {}  # the digests of users' kernels, by name
        self._must_undo, self._makes_copies, self._poisons = must_undo, copies, False
        self._copies: dict[tuple[Any, ...], _Copy] = {}
        self._reached: dict[tuple[Any, ...], Tensor] = {}
        self._written: set[tuple[Any, ...]] = set()  # as announced by the last run
        self._new_storages: set[int] = set()
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def expect(self, calls: object, written: Sequence[Tensor] | None) -> None:
        """Copies all that `calls` reach. If `written` names those that are written, other large ones are left out."""
        if not self._makes_copies:
            return
        self.will_write(written or ())
        tensors, generators = reached_by(calls)
        for generator in (None, *generators):
            self.will_draw(generator)
        self._reached = {_place(each): each for each in tensors if torch_internals.has_own_memory(each)}
        room = {device: _room_on(device) for device in {each.device for each in self._reached.values()}}
        uncopied = (each for place, each in self._reached.items() if place not in self._copies)
        chosen = []
        for tensor in sorted(uncopied, key=_size):
            room[tensor.device] -= _size(tensor)
            if room[tensor.device] >= 0 and (written is None or _size(tensor) < room[tensor.device] / 4):
                chosen.append(tensor)
            elif written is None:
                return self._lack_room(tensor, "; name what it writes in restore=")
        self.will_write(chosen)

    def _lack_room(self, tensor: Tensor, advice: str = "") -> None:
        if self._must_undo:
            raise NoRoom(f"a tensor of shape {list(tensor.shape)} that it may write is too large to copy{advice}")
        self.is_whole = False

    def will_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(torch_internals.has_own_memory, tensors):
            if not tensor.numel() or _storage(tensor) in self._new_storages:
                continue
            place = _place(tensor)
            self._written.add(place)
            with contextlib.suppress(torch.OutOfMemoryError):
                if self._makes_copies and place not in self._copies:
                    self._copies[place] = _Copy(tensor)
            if place not in self._copies:
                self._lack_room(tensor)

    def will_draw(self, generator: torch.Generator | None) -> None:
        """None stands for torch's default generators."""
        if not self._makes_copies:
            self.is_whole = False
            return
        for each in [generator] if generator else [torch.default_generator, *torch.cuda.default_generators]:
            # The dispatcher gives a new Python object each time, so several may stand for one. The first state wins.
            self._generators.setdefault(id(each), (each, each.get_state()))

    def will_launch(self, name: str, digest: str) -> None:
        self.launched.setdefault(name, set()).add(digest)

    def has_allocated(self, tensors: Sequence[Tensor], *, are_blank: bool) -> None:
        self._new_storages.update(map(_storage, tensors))
        for tensor in tensors if are_blank and self._poisons else ():
            _bytes_of(tensor).fill_(0xFF)

    def has_written(self, tensor: Tensor) -> bool:
        """Whether the last run wrote it, as far as it announced that or the values show it."""
        return any(place[:2] == _place(tensor)[:2] for place in self._written) or self.has_changed(tensor)

    def has_changed(self, tensor: Tensor) -> bool:
        copy = self._copies.get(_place(tensor))
        return copy is not None and copy.has_changed()

    def run(self, call: Call, *, poisons: bool = False) -> Any:
        """With `poisons`, `torch.empty` gives NaN, and not memory in which an earlier call left its result."""
        self._written, self._poisons = set(), poisons
        with torch_internals.watching_writes(self):
            return call()

    def undo(self) -> None:
        # Where two overlap, the earlier has the older values.
        for copy in reversed(self._copies.values()):
            copy.put_back()
        for generator, state in reversed(self._generators.values()):
            generator.set_state(state)

    def rehearse(self, call: Call) -> None:
        """Runs it twice and undoes that, to find the state that it sets up on first use. Raises `CalledOnce`."""
        try:
            result = self.run(call)
            reached = filter(torch_internals.has_own_memory, reached_by(call).tensors)
            kept = (
                each for each in reached if _storage(each) in self._new_storages and _place(each) not in self._reached
            )
            created = [_Copy(each) for each in kept if each.numel()]
            after_one = {place: _Copy(copy.view) for place, copy in self._copies.items() if copy.has_changed()}
            self.undo()
            if created or after_one:
                self.run(call)
        except BaseException:
            self.undo()
            raise
        if any(copy.has_changed() for copy in created):  # such as a sum that it began
            for copy in (*created, *after_one.values()):
                copy.put_back()
            self._copies.clear()
            self._generators.clear()
            raise CalledOnce(result)
        for place, copy in after_one.items():
            if not self._copies[place].has_changed():  # such as a table that it fills once
                self._copies[place] = copy
        self.undo()
