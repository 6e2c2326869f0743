"""Compiles one file to a cubin: `nvrtc_main.py LIBRARY SOURCE OUTPUT [OPTION...]`.

A process of its own gives NVRTC a time limit, runs it beside the C++ compiler, and keeps its memory
and its locks out of the server. It imports next to nothing, because start-up is on the critical path.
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


def main(library: str, source: str, output: str, *options: str) -> int:
    nvrtc = ctypes.CDLL(library)
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    # NVRTC opens this by name alone, which fails outside the loader's search path.
    ctypes.CDLL(os.path.join(os.path.dirname(library), f"libnvrtc-builtins.so.{major.value}.{minor.value}"))

    program = ctypes.c_void_p()
    with open(source, "rb") as file:
        status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), file.read(), os.fsencode(source), 0, None, None)
    if not status:
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        sys.stdout.buffer.write(_fetch(nvrtc, program, "ProgramLog").rstrip(b"\0"))
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        sys.stdout.buffer.write(b"\nerror: " + nvrtc.nvrtcGetErrorString(status) + b"\n")
        return 1
    with open(output, "wb") as cubin:
        cubin.write(_fetch(nvrtc, program, "CUBIN"))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
