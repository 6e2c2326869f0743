"""Runs a library with CUDA host code under the emulator. include/jit_kernel/host_half/emulated.cc is its other side."""

import ctypes
import functools
import json
import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..cuda_source.instances import demangle, split_signature
from ..ffi import tvm_ffi
from ..torch_bridge import gpu
from ..torch_bridge.walk import items_and_attributes_of, tensors_in

_DL_CUDA = 2
_DEVICE_OFFSET = 8  # in a DLTensor


class EmulatorRequest(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("binary", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("arguments", ctypes.c_void_p),
        ("numbers", ctypes.c_long * 11),
        ("error", ctypes.c_char * 8192),
    )


class _CurrentCall(threading.local):
    """The call of a library's function that this thread is in."""

    passed: tuple[gpu.Passed, ...] = ()
    allocates = True  # whether its kernels may get tensors that were not passed to it
    error: BaseException | None = None


_call = _CurrentCall()
# A thread that waits for this lets go of the GIL, unlike one that waits for a lock of the host code's.
_one_at_a_time = threading.RLock()


@functools.cache
def _loaded(binary: int) -> tuple[int, str, dict[str, dict[str, int]]]:
    ptx, resources = json.loads(ctypes.string_at(binary))
    return gpu.emulator().load(ptx, resources), ptx, resources


def _definition(ptx: str, symbol: str) -> str:
    """Returns a kernel's parameters and directives."""
    return re.findall(rf"\.entry {re.escape(symbol)}\(([^{{;]*)\{{", ptx)[0]


def _memory_pointed_to(definition: str, arguments: int) -> Iterator[gpu.Passed]:
    """Host code may allocate tensors, whose bounds we cannot know. Those of their memory mappings must do."""
    words: set[int] = set()
    for index, (bits, count) in enumerate(re.findall(r"\.[a-z](\d+) [^,\[]*?\w(?:\[(\d+)\])?\s*[,)]", definition)):
        address = ctypes.c_void_p.from_address(arguments + 8 * index).value or 0
        words.update((ctypes.c_uint64 * (int(bits) * int(count or 1) // 64)).from_address(address))
    storages = [each.tensor.untyped_storage() for each in _call.passed]
    words = {word for word in words if not any(0 <= word - each.data_ptr() <= each.nbytes() for each in storages)}
    with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        for span in re.findall(r"(?m)^(\w+)-(\w+) rw", maps.read()):
            start, end = (int(each, 16) for each in span)
            if any(start <= word < end for word in words):
                memory = (ctypes.c_uint8 * (end - start)).from_address(start)
                yield gpu.Passed("memory of the host code's", torch.frombuffer(memory, dtype=torch.uint8))


def _answer(request: EmulatorRequest) -> list[int]:
    if not gpu.is_emulating():
        raise RuntimeError("this library was loaded for the emulator, so call it inside jit_kernel.testing.emulate()")
    emulator, symbol, numbers = gpu.emulator(), request.symbol.decode(), list(request.numbers)
    library, ptx, resources = _loaded(request.binary)
    if request.kind == b"variable":
        return [emulator.variable(library, symbol).data_ptr()]
    if request.kind == b"occupancy":
        return [emulator.occupancy(library, symbol, *numbers[:2])]
    definition = _definition(ptx, symbol)
    if request.kind == b"attributes":
        bounds = re.findall(r"\.(?:max|req)ntid\s+([\d,\s]+)", definition)
        limit = min([1024, *(math.prod(map(int, each.split(","))) for each in bounds)])
        fitting = next(count for count in range(limit, 0, -32) if emulator.occupancy(library, symbol, count, 0))
        return [resources[symbol]["registers"], resources[symbol]["shared_bytes"], fitting]
    x, y, z, width, height, depth, shared_bytes, across, down, deep, is_cooperative = numbers
    shape = gpu.Shape((x, y, z), (width, height, depth), shared_bytes, (across, down, deep), False, is_cooperative)
    passed = [*_call.passed, *(_memory_pointed_to(definition, request.arguments) if _call.allocates else ())]
    emulator.launch(library, split_signature(demangle(symbol))[0], symbol, shape, request.arguments, passed)
    return []


@ctypes.CFUNCTYPE(None, ctypes.POINTER(EmulatorRequest))
def serve(pointer: Any) -> None:
    request = pointer.contents
    try:
        numbers = _answer(request)
        request.numbers[: len(numbers)], request.error = numbers, b""
    except BaseException as error:  # it crosses the host code as a C++ exception
        _call.error = error
        request.error = (str(error) or type(error).__name__).encode(errors="replace")[:8000]


def watched(function: Callable[..., Any], *, is_ffi: bool) -> Callable[..., Any]:
    """Returns the function such that the emulator knows its tensors, and its faults keep their type."""

    def call(*args: Any, **kwargs: Any) -> Any:
        named = {**{f"argument {index}": each for index, each in enumerate(args, 1)}, **kwargs}
        found = ((name, each) for name, value in named.items() for each in tensors_in(value, items_and_attributes_of))
        passed = tuple(gpu.Passed(name, tensor) for name, tensor in found if tensor.is_cpu)
        with _one_at_a_time:
            outer = _call.passed, _call.allocates
            _call.passed, _call.allocates, _call.error = passed, not is_ffi, None
            try:
                return function(*(map(_as_if_on_gpu, args) if is_ffi else args), **kwargs)
            except Exception:
                if _call.error:
                    raise _call.error from None
                raise
            finally:
                (_call.passed, _call.allocates), _call.error = outer, None

    return call


def _as_if_on_gpu(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_as_if_on_gpu, value))
    if not (isinstance(value, torch.Tensor) and value.is_cpu):
        return value
    capsule = torch.to_dlpack(value.detach())
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + _DEVICE_OFFSET).value = _DL_CUDA
    return tvm_ffi.from_dlpack(capsule)


class EmulatedModule:
    """Stands for a library of `load_jit`. A call with tensors on a GPU goes to the real one, which is built then."""

    def __init__(self, module: tvm_ffi.Module, load_real: Callable[[], tvm_ffi.Module]) -> None:
        self._module, self._load_real = module, functools.cache(load_real)

    def get_function(self, name: str) -> Callable[..., Any]:
        emulated = watched(self._module.get_function(name), is_ffi=True)

        def call(*args: Any) -> Any:
            is_real = not gpu.is_emulating() or any(each.is_cuda for each in tensors_in(args, items_and_attributes_of))
            return self._load_real().get_function(name)(*args) if is_real and gpu.available() else emulated(*args)

        return call

    __getattr__ = __getitem__ = get_function
