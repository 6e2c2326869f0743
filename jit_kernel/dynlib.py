"""Loads a shared library from verified bytes.

It is mapped from a private copy in memory. The cache file may then be cut short, deleted or on a
noexec mount; mapped directly, the first would kill the process with SIGBUS at any later time.
"""

import ctypes
import os
from pathlib import Path

from .ffi import tvm_ffi

_MFD_EXEC = 0x10

_modules: dict[str, tvm_ffi.Module] = {}
_used_descriptors: set[int] = set()


def _open(path: str) -> tvm_ffi.Module:
    # ctypes binds every symbol now rather than in the middle of a call, and never unloads.
    ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
    # `tvm_ffi.load_module` picks this same function by the file's extension, which ours may lack.
    return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")


def _memory_file(name: str) -> int | None:
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        for flags in (_MFD_EXEC, 0):  # kernels before 6.3 refuse the flag
            try:
                descriptor = os.memfd_create(name, os.MFD_CLOEXEC | flags)
            except OSError:
                continue
            # The loader knows libraries by path, so a number that the program closed must not serve twice.
            while descriptor in _used_descriptors:
                descriptor = os.dup(descriptor)
            return descriptor
    return None


def load_library(library: bytes, sha256: str, file: Path) -> tvm_ffi.Module:
    """Raises OSError if the loader refuses. `file` has the same bytes, for systems without memory files."""
    if sha256 in _modules:
        return _modules[sha256]
    descriptor = _memory_file(f"jit-kernel-{sha256[:16]}")
    if descriptor is None:
        return _modules.setdefault(sha256, _open(str(file)))
    try:
        with open(descriptor, "wb", closefd=False) as copy:
            copy.write(library)
        # By pid rather than "self", so that a debugger finds the file too.
        module = _open(f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}")
    except OSError:
        os.close(descriptor)
        raise
    _used_descriptors.add(descriptor)
    return _modules.setdefault(sha256, module)
