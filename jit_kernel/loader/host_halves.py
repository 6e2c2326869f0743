"""Opens the libraries that need something of Python: extensions, whose kernels may be lazy, and emulated ones."""

import ctypes
import importlib.machinery
import importlib.util
import os
import re
import sys
from dataclasses import replace
from types import BuiltinFunctionType, ModuleType
from typing import Any

from .. import settings
from ..cache.entry import digest
from ..compiler.nvrtc import interpreter
from ..errors import CompileError
from ..ffi import tvm_ffi
from ..once import cache_once
from ..specs.spec import ExtensionSpec
from . import dynlib, emulated_library, lazy_main
from .bare import bare_command
from .lazy_kernels import LazyKernels, PackagedKernels
from .lookup import Resolved

_PLACEHOLDER = b"\x7fJIT_KNL"  # of `jit_kernel_loader`


class _Loader(ctypes.Structure):
    """As in include/jit_kernel/host_half/loader.h."""

    _fields_ = (
        ("command", ctypes.POINTER(ctypes.c_char_p)),
        ("description", ctypes.c_char_p),
        ("description_bytes", ctypes.c_long),
        ("emulate", type(emulated_library.serve)),
    )


_loaders: list[_Loader] = []  # libraries are never unloaded
_torch_libraries: dict[str, "_Extension"] = {}  # by the namespace that each has defined


def loader_for(kernels: LazyKernels | PackagedKernels | None) -> int:
    """Returns the address of a `Loader`."""
    command = bare_command(interpreter(), lazy_main.__name__) if kernels else []
    description = lazy_main.describe(kernels) if kernels else b""
    words = (ctypes.c_char_p * (len(command) + 1))(*map(os.fsencode, command))
    _loaders.append(loader := _Loader(words, description, len(description), emulated_library.serve))
    return ctypes.addressof(loader)


def _with_loader(library: bytes, kernels: LazyKernels | None = None) -> bytes:
    if library.count(_PLACEHOLDER) > 1:
        raise CompileError(f"a library may not hold the bytes {_PLACEHOLDER!r}")
    return library.replace(_PLACEHOLDER, loader_for(kernels).to_bytes(8, sys.byteorder))


@cache_once
def open_emulated(library: bytes) -> tvm_ffi.Module:
    library = _with_loader(library)
    return dynlib.load_library(library, digest(library))


def open_with_loader(library: bytes, kernels: LazyKernels | None = None) -> tuple[ctypes.CDLL, str]:
    """Also returns its path, which stays valid. Raises `OSError`."""
    library = _with_loader(library, kernels)
    path, descriptor = dynlib.private_file(library, digest(library))
    try:
        return ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL), path
    except OSError as error:
        os.close(descriptor)
        raise OSError(str(error).replace(f"{path}: ", "")) from None


def watch_functions(module: ModuleType) -> None:
    """Lets the emulator know the tensors that the module's functions get."""
    for attribute, value in list(vars(module).items()):
        if isinstance(value, BuiltinFunctionType):
            setattr(module, attribute, watching := emulated_library.watched(value, is_ffi=False))
            watching.__name__, watching.__doc__ = attribute, value.__doc__


class _Extension:
    """Equals any other with the same key, so that it is opened once."""

    def __init__(self, spec: ExtensionSpec, found: Resolved, archs: tuple[str, ...]) -> None:
        self.library = found.binary
        self.kernels = LazyKernels(spec, found.manifest.key, archs, found.payload[len(self.library) :])
        self._identity = found.manifest.key, tuple(found.manifest.hidden_inputs.values())

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Extension) and self._identity == other._identity


def _claim_namespaces(extension: _Extension) -> None:
    """torch ends the process if a second library defines a namespace."""
    for name in map(bytes.decode, re.findall(rb"_ZL\d+TORCH_LIBRARY_static_init_(\w+)", extension.library)):
        if _torch_libraries.setdefault(name, extension) != extension:
            raise RuntimeError(
                f"this process has loaded other code with TORCH_LIBRARY({name}), which torch cannot replace; "
                "restart it, or choose another namespace"
            )


@cache_once
def _open(extension: _Extension) -> str:
    """Returns the library's path."""
    kernels, name = extension.kernels, extension.kernels.spec.markers[0]
    images = list(kernels.cached_images())
    _claim_namespaces(extension)
    try:
        opened, path = open_with_loader(extension.library, kernels)
    except OSError as error:
        hint = "; its host code needs a CUDA build of torch" if kernels.spec.emulated and "4cuda" in str(error) else ""
        raise CompileError(f"{name} was built but does not load: {error}{hint}") from None
    for unit, image in images:
        opened.jit_kernel_add(unit.encode(), image, ctypes.c_size_t(len(image)))
    return path


@cache_once
def _import(extension: _Extension) -> ModuleType:
    path, spec = _open(extension), extension.kernels.spec
    # pybind11 would give the module of an earlier build, if that had the same full name.
    name = f"jit_kernel_{digest(path.encode())[:16]}.{spec.markers[0]}"
    found = importlib.util.spec_from_loader(
        name, loader := importlib.machinery.ExtensionFileLoader(name, path), origin=path
    )
    assert found
    loader.exec_module(module := importlib.util.module_from_spec(found))
    module.__name__ = spec.markers[0]
    if spec.emulated:
        watch_functions(module)
    return module


def open_extension(spec: ExtensionSpec, found: Resolved, archs: tuple[str, ...], *, is_python_module: bool) -> Any:
    """Returns the module, or else the library's path."""
    built = replace(spec, arch=found.manifest.arch, lineinfo=bool(spec.arch) and settings.lineinfo())
    extension = _Extension(built, found, archs)
    return _import(extension) if is_python_module else _open(extension)
