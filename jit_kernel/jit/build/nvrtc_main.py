"""Compiles one file to a cubin: `nvrtc_main.py LIBRARY SOURCE OUTPUT [OPTION...]`.

A process of its own gives NVRTC a time limit, and keeps its memory and its locks out of the server.
It imports next to nothing, because start-up is on the critical path.
"""

import ctypes
import os
import sys


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compile_file(library: str, source: str, output: str, *options: str) -> tuple[int, bytes]:
    """An exit status and the log."""
    nvrtc = ctypes.CDLL(library)
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    # NVRTC opens this by name alone, which fails outside the loader's search path.
    ctypes.CDLL(os.path.join(os.path.dirname(library), f"libnvrtc-builtins.so.{major.value}.{minor.value}"))

    program, log = ctypes.c_void_p(), b""
    with open(source, "rb") as file:
        status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), file.read(), os.fsencode(source), 0, None, None)
    if not status:
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0")
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        log += b"\nerror: " + nvrtc.nvrtcGetErrorString(status) + b"\n"
    else:
        with open(output + ".part", "wb") as cubin:
            cubin.write(_fetch(nvrtc, program, "CUBIN"))
        os.rename(output + ".part", output)  # its existence means success, where the exit status is lost
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return int(bool(status)), log


if __name__ == "__main__":
    exit_status, printed = compile_file(*sys.argv[1:])
    sys.stdout.buffer.write(printed)
    sys.stdout.flush()
    os._exit(exit_status)  # NVRTC's destructors only take time
