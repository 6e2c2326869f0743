"""Loads a shared library from verified bytes.

It is mapped from a private copy in memory. The cache file may then be cut short, deleted or on a
noexec mount; mapped directly, the first would kill the process with SIGBUS at any later time.
"""

import ctypes
import fcntl
import os
import tempfile
from pathlib import Path

from ..ffi import tvm_ffi

_MFD_CLOEXEC, _MFD_EXEC = 0x1, 0x10
# The C library's own, since a Python that was built for an old one, as conda's is, has no `os.memfd_create`.
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)

_modules: dict[str, tvm_ffi.Module] = {}


def _open(path: str) -> tvm_ffi.Module:
    # ctypes binds every symbol now rather than in the middle of a call, and never unloads.
    ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
    # `tvm_ffi.load_module` picks this same function by the file's extension, which ours may lack.
    return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")


def _memory_file(name: str) -> int | None:
    if _memfd_create and os.path.isdir("/proc/self/fd"):
        for flags in (_MFD_EXEC, 0):  # kernels before 6.3 refuse the flag
            descriptor = _memfd_create(name.encode(), _MFD_CLOEXEC | flags)
            if descriptor < 0:
                continue
            try:  # with standard output closed, another thread's print would land in the library
                return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
            finally:
                os.close(descriptor)
    return None


def _has_memory_files() -> bool:
    descriptor = _memory_file("jit-kernel")
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


def private_file(library: bytes, sha256: str) -> tuple[str, int]:
    """Returns the path of a copy, and the descriptor that keeps the path valid."""
    descriptor = _memory_file(f"jit-kernel-{sha256[:16]}")
    if descriptor is None:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    with open(descriptor, "wb", closefd=False) as copy:
        copy.write(library)
    # The loader knows libraries by path, and the descriptor's number will serve again. So the path
    # spells the library's digest in slashes and dots, which change nothing about where it leads.
    digest = "".join("./" if bit == "1" else "/" for bit in f"{int(sha256[:16], 16):064b}")
    return f"/proc/{os.readlink('/proc/self')}/fd/{digest}{descriptor}", descriptor


def load_library(library: bytes, sha256: str, file: Path | None = None) -> tvm_ffi.Module:
    """Raises OSError if the loader refuses. `file` has the same bytes, for systems without memory files."""
    if sha256 in _modules:
        return _modules[sha256]
    if file and not _has_memory_files():
        return _modules.setdefault(sha256, _open(str(file)))
    path, descriptor = private_file(library, sha256)
    with open(descriptor, "rb"):
        try:
            return _modules.setdefault(sha256, _open(path))
        except OSError as error:
            raise OSError(str(error).replace(f"{path}: ", "")) from None
