"""The process that builds a lazy instance, for include/jit_kernel/host_half/registry.cc. Its input is a socket."""

import logging
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from ..cache.store import add_readonly_cache, readonly_caches
from ..compiler.nvrtc_main import exit_on_hang_up
from .lazy_kernels import InstanceRequest, LazyKernels, PackagedKernels


def describe(kernels: LazyKernels | PackagedKernels) -> bytes:
    """Returns what a library sends to this process before its request."""
    caches = [str(cache.root) for cache in readonly_caches()]
    return pickle.dumps((kernels, caches, logging.getLogger("jit_kernel").getEffectiveLevel()))


def _images() -> Iterator[tuple[str, bytes]]:
    with open(0, "rb", closefd=False) as requests:
        kernels, caches, log_level = pickle.load(requests)
        unit, index, is_first, *archs = requests.readline().decode().split()
    logging.basicConfig(format="%(message)s", level=log_level)
    for folder in caches:
        add_readonly_cache(folder)
    return kernels.serve(InstanceRequest(unit, int(index), is_first == "1", tuple(dict.fromkeys(archs))))


def _size(count: int) -> bytes:
    return count.to_bytes(8, sys.byteorder, signed=True)


def main(_arguments: Sequence[str]) -> NoReturn:
    threading.Thread(target=exit_on_hang_up, daemon=True).start()
    try:
        reply, sign = b"".join(f"{unit}\0".encode() + _size(len(image)) + image for unit, image in _images()), 1
    except (Exception, KeyboardInterrupt) as error:
        reply, sign = (str(error) or type(error).__name__).encode(errors="replace"), -1
    with open(0, "wb") as replies:
        replies.write(_size(sign * len(reply)) + reply)
    os._exit(0)
