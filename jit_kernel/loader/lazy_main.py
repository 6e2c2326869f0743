"""The process that builds one lazy instance, for include/jit_kernel/host_half/registry.cc.

Its standard input is a socket. It imports neither torch nor the package's `__init__`, since a launch waits for it.
"""

import importlib
import logging
import os
import pickle
import select
import sys
import threading
import types


def _exit_on_hang_up() -> None:
    poller = select.poll()
    poller.register(0, select.POLLRDHUP)
    poller.poll()
    os._exit(1)


def _image() -> bytes:
    with open(0, "rb", closefd=False) as requests:
        sys.path[:], package_folder, caches, log_level = pickle.load(requests)
        sys.modules["jit_kernel"] = package = types.ModuleType("jit_kernel")
        package.__path__ = [package_folder]
        sys.modules["torch"] = None  # type: ignore[assignment]  # or tvm-ffi would import it
        kernels = pickle.load(requests)
        del sys.modules["torch"]
        unit, index = map(int, requests.readline().split())
    logging.basicConfig(format="%(message)s", level=log_level)
    for folder in caches:
        importlib.import_module("jit_kernel.cache.store").add_readonly_cache(folder)
    return kernels.build(unit, index)


def main() -> None:
    threading.Thread(target=_exit_on_hang_up, daemon=True).start()
    try:
        reply, sign = _image(), 1
    except (Exception, KeyboardInterrupt) as error:
        reply, sign = (str(error) or type(error).__name__).encode(errors="replace"), -1
    with open(0, "wb") as replies:
        replies.write((sign * len(reply)).to_bytes(8, sys.byteorder, signed=True) + reply)
    os._exit(0)


if __name__ == "__main__":
    main()
