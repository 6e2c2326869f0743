"""The process in which NVRTC runs: `nvrtc_main.py LIBRARY`, with a socket as its standard input.

It answers each marshalled request with a marshalled dict, and exits when the socket closes, also in the middle of a
compile. It imports next to nothing, because its start-up is part of a first call.
"""

import _thread
import ctypes
import marshal
import os
import select
import sys


class Nvrtc:
    def __init__(self, library: str) -> None:
        self._api = ctypes.CDLL(library)
        self._api.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._api.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        # NVRTC opens this by name alone, which fails outside the loader's search path.
        ctypes.CDLL(os.path.join(os.path.dirname(library), f"libnvrtc-builtins.so.{major.value}.{minor.value}"))

    def architectures(self) -> dict:
        count = ctypes.c_int()
        self._api.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        self._api.nvrtcGetSupportedArchs(numbers := (ctypes.c_int * count.value)())
        return {"numbers": list(numbers)}

    def compile(self, folder: bytes, unit: bytes, options: list, names: list) -> dict:
        os.chdir(folder)
        program, outputs = ctypes.c_void_p(), {"log": b""}
        with open(unit, "rb") as file:
            status = self._api.nvrtcCreateProgram(ctypes.byref(program), file.read(), unit, 0, None, None)
        for name in names:
            status = status or self._api.nvrtcAddNameExpression(program, name)
        if not status:
            status = self._api.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
            outputs["log"] = self._fetch(program, "ProgramLog").replace(b"\0", b"")
        if status:
            outputs["log"] += b"\nerror: " + self._api.nvrtcGetErrorString(status) + b"\n"
        else:
            outputs.update(cubin=self._fetch(program, "CUBIN"), ptx=self._fetch(program, "PTX").rstrip(b"\0"))
            for name in names:
                self._api.nvrtcGetLoweredName(program, name, ctypes.byref(symbol := ctypes.c_char_p()))
                outputs["ptx"] += b"// %s = %s\n" % (name, symbol.value or b"")
        self._api.nvrtcDestroyProgram(ctypes.byref(program))
        os.chdir("/")  # or the cache's file system would stay busy
        return outputs

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._api, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self._api, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw


def exit_on_hang_up() -> None:
    poller = select.poll()
    poller.register(0, select.POLLRDHUP)
    poller.poll()
    os._exit(0)


def serve(library: str) -> None:
    failure = None
    try:
        _thread.start_new_thread(exit_on_hang_up, ())
        nvrtc = Nvrtc(library)
    except (OSError, RuntimeError, MemoryError) as error:
        failure = {"failure": str(error) or "out of memory"}
    with open(0, "rb", closefd=False) as requests, open(0, "wb", closefd=False) as replies:
        while True:
            method, *arguments = marshal.load(requests)
            message = marshal.dumps(failure or getattr(nvrtc, method)(*arguments), 4)
            replies.write(len(message).to_bytes(8, "little") + message)
            replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
