"""Captures launches as a CUDA graph, through the driver.

torch's own capture would make random draws fail in all other threads while it lasts.
"""

import contextlib
import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p
from typing import TypeVar

import torch

from ..torch_bridge import torch_internals
from .tape import NoGraph, PassingFailure

T = TypeVar("T")
_NON_BLOCKING, _RELAXED = 1, 2  # as in cuda.h

_NOT_CAPTURABLE = "operation not permitted when stream is capturing"

_driver = functools.cache(lambda: ctypes.CDLL("libcuda.so.1"))
# By device. torch keeps a cuBLAS workspace for each stream for good, so a stream is used again and never destroyed.
_idle_streams: dict[int, list[tuple[torch.cuda.Stream, tuple[int, int]]]] = defaultdict(list)


def _call(name: str, *args: object) -> None:
    if status := getattr(_driver(), name)(*args):
        raise PassingFailure(f"{name} failed with CUDA error {status}")


def _new_stream(device: int) -> tuple[torch.cuda.Stream, tuple[int, int]]:
    """Makes a stream that nothing else uses, unlike torch's pooled ones, and a pool for its cuBLAS workspaces."""
    _call("cuStreamCreate", byref(handle := c_void_p()), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device), torch.cuda.graph_pool_handle()


class Graph:
    def __init__(self, handle: c_void_p, device: int, capturer: "Capturer") -> None:
        self._handle, self._device, self._capturer = handle, device, capturer  # which owns its memory
        weakref.finalize(self, _driver().cuGraphExecDestroy, handle).atexit = False

    def launcher(self) -> Callable[[], int]:
        """Returns a call that runs no Python, launches on the current stream, and gives CUDA's status."""
        stream = c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        return functools.partial(_driver().cuGraphLaunch, self._handle, stream)


class Capturer:
    """Its graphs share memory, so only one may run at a time. That is freed when it and they are gone."""

    def __init__(self, device: int) -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise NoGraph("torch does not use its own CUDA allocator")
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        try:
            lease = _idle_streams[device].pop()
        except IndexError:
            lease = _new_stream(device)
        self._stream, self._workspace_pool = lease
        weakref.finalize(self, _idle_streams[device].append, lease)

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        with torch_internals.allocating_in(self.device, self._pool) as release:
            weakref.finalize(self, release).atexit = False
            yield

    def _make_workspaces(self) -> None:
        """Their pool is never freed, since torch.compile drops all workspaces while our graphs still use them."""
        with torch_internals.allocating_in(self.device, self._workspace_pool):
            square = torch.zeros(32, 32, device=self.device, dtype=torch.float16)
            torch.addmm(square[0], square @ square, square)

    def capture(self, run: Callable[[], T], uses_cublas: bool) -> tuple[Graph, T]:
        """`run` is called twice: for real, which loads its kernels, and then to be captured."""
        try:
            return self._capture(run, uses_cublas)
        except torch.OutOfMemoryError:  # torch frees none of its cached memory for the sake of a pool
            torch.cuda.empty_cache()
        return self._capture(run, uses_cublas)

    def _capture(self, run: Callable[[], T], uses_cublas: bool) -> tuple[Graph, T]:
        caller, stream = torch.cuda.current_stream(self.device), c_void_p(self._stream.cuda_stream)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                if uses_cublas:
                    self._make_workspaces()
                with self._allocating():
                    run()
                    # With torch's caching switched off, memory goes back to CUDA while the graph still writes it.
                    if not torch.cuda.memory_snapshot(self._pool):
                        raise NoGraph("torch does not keep GPU memory in pools")
                    _call("cuStreamBeginCapture_v2", stream, _RELAXED)
                    try:
                        result = run()
                    except RuntimeError as error:
                        # Another thread can break a capture. Only one error says that the step itself is at fault.
                        if isinstance(error, torch.OutOfMemoryError) or _NOT_CAPTURABLE in str(error):
                            raise
                        raise PassingFailure(f"its capture was disturbed ({error})") from None
                    finally:
                        status = _driver().cuStreamEndCapture(stream, byref(graph := c_void_p()))
                        destroy = weakref.finalize(graph, _driver().cuGraphDestroy, c_void_p(graph.value))
        finally:
            self._stream.synchronize()
        if status:
            raise PassingFailure(f"the capture failed with CUDA error {status}")
        _call("cuGraphInstantiateWithFlags", byref(handle := c_void_p()), graph, ctypes.c_uint64(0))
        destroy()
        return Graph(handle, self.device, self), result
