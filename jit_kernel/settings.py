"""The only reader of the environment. Values are read when needed, so they may be set after import."""

import contextlib
import logging
import math
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .errors import CacheError

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def _get(name: str, default: str = "") -> str:
    return os.environ.get(name) or default


def variable(name: str) -> str:
    """Returns another tool's variable, or "" if it is not set."""
    return _get(name)


def _invalid(name: str, expected: str) -> ValueError:
    return ValueError(f"{name} must be {expected}, got {_get(name)!r}")


def _switch(name: str) -> bool:
    value = _get(name, "0").strip().lower()
    if value not in _SWITCH:
        raise _invalid(name, "0 or 1")
    return _SWITCH[value]


def _seconds(name: str, default: str) -> float:
    try:
        value = float(_get(name, default))
    except ValueError:
        value = math.nan
    if not 0 < value <= 1e6:
        raise _invalid(name, "a positive number of seconds, at most 1000000")
    return value


def _folder(text: str) -> Path:
    if (expanded := os.path.expanduser(text)).startswith("~/"):
        raise CacheError(
            f"user {os.getuid()} has no home folder for {text}; give JIT_KERNEL_CACHE_DIR and the like in full"
        )
    return Path(expanded).absolute()


def cache_dir() -> Path:
    if chosen := _get("JIT_KERNEL_CACHE_DIR"):
        return _folder(chosen)
    xdg = _get("XDG_CACHE_HOME")
    if not os.path.isabs(base := xdg if os.path.isabs(xdg) else os.path.expanduser("~/.cache")):
        raise CacheError(f"user {os.getuid()} has no home folder for the cache; set JIT_KERNEL_CACHE_DIR to a folder")
    return Path(base, "jit-kernel")


def readonly_cache_dirs() -> list[Path]:
    return [_folder(part) for part in _get("JIT_KERNEL_READONLY_CACHE_DIRS").split(os.pathsep) if part]


def no_compile() -> bool:
    return _switch("JIT_KERNEL_NO_COMPILE")


def debug() -> bool:
    return _switch("JIT_KERNEL_DEBUG")


def debug_log() -> logging.Logger:
    """Returns the logger of JIT_KERNEL_DEBUG, which writes to standard error unless the program has set up logging."""
    log = logging.getLogger("jit_kernel.calls")
    log.setLevel(logging.DEBUG)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    return log


def lineinfo() -> bool:
    return _switch("JIT_KERNEL_LINEINFO")


def record_file() -> Path | None:
    value = _get("JIT_KERNEL_RECORD")
    return _folder(value) if value else None


def prewarm_file() -> Path | None:
    value = _get("JIT_KERNEL_PREWARM")
    return _folder(value) if value else None


def compiler() -> str:
    value = _get("JIT_KERNEL_COMPILER", "auto").strip().lower()
    if value not in ("auto", "nvrtc", "nvcc"):
        raise _invalid("JIT_KERNEL_COMPILER", "auto, nvrtc or nvcc")
    return value


def compile_timeout() -> float:
    return _seconds("JIT_KERNEL_COMPILE_TIMEOUT", "600")


def lock_timeout() -> float:
    return _seconds("JIT_KERNEL_LOCK_TIMEOUT", "660")


def cxx() -> list[str]:
    """The words of CXX: a program, perhaps with a launcher before it or flags after it."""
    value = _get("CXX")
    if value and shutil.which(value):  # a path may hold spaces
        return [value]
    try:
        return shlex.split(value)
    except ValueError:
        raise _invalid("CXX", "a command with balanced quotes") from None


def cuda_home() -> Path | None:
    value = _get("CUDA_HOME")
    return _folder(value) if value else None


def _nvcc_variable(name: str) -> tuple[list[str], list[str]]:
    """Splits its flags into those that decide the code, and those that only say which host compiler to use."""
    try:
        words = iter(shlex.split(_get(name)))
    except ValueError:
        raise _invalid(name, "flags with balanced quotes") from None
    for_code, for_toolchain = [], []
    for word in words:
        if word in ("-ccbin", "--compiler-bindir"):
            for_toolchain += [word, next(words, "")]
        elif word.lstrip("-").startswith(("ccbin=", "compiler-bindir=", "allow-unsupported-compiler")):
            for_toolchain.append(word)
        else:
            for_code.append(word)
    return for_code, for_toolchain


def nvcc_flags() -> tuple[list[str], list[str]]:
    """The flags that nvcc's variables put before and after those of a build."""
    before, after = (_nvcc_variable(name)[0] for name in _NVCC_VARIABLES)
    return before, after


def compiler_environment() -> dict[str, str]:
    """The environment for compilers: English diagnostics, which we read, and no flag that the cache key lacks."""
    kept = {name: " ".join(_nvcc_variable(name)[1]) for name in _NVCC_VARIABLES if _get(name)}
    return {**os.environ, **kept, "LC_ALL": "C"}


@contextlib.contextmanager
def overridden(**variables: str) -> Iterator[None]:
    saved = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved)


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """Make the whole process compile into a temporary cache, for a command that must really compile."""
    with (
        tempfile.TemporaryDirectory(prefix="jit-kernel-") as folder,
        overridden(
            JIT_KERNEL_CACHE_DIR=folder,
            JIT_KERNEL_READONLY_CACHE_DIRS="",
            JIT_KERNEL_NO_COMPILE="0",
            JIT_KERNEL_RECORD="",
        ),
    ):
        yield


def validate() -> None:
    """Raise for any malformed variable, so that a typo shows before the day it matters."""
    for read in (no_compile, debug, lineinfo, compiler, compile_timeout, lock_timeout, cxx):
        read()
