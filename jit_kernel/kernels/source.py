"""What a `Module` and a `Kernel` both are underneath: some device code with its flags, and its variables."""

import os
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..compiler.toolchain import cuda_version_for
from ..errors import CompileError
from ..loader.load_jit import Flags, as_flags
from ..once import cache_once, no_fork
from ..specs import device_flags, flags
from ..specs.spec import EntryName, KernelSpec, Spec
from ..torch_bridge import gpu
from .template import target_for
from .variables import SharedVariables

if TYPE_CHECKING:
    from ..cuda_source.program import Program

_by_token: "weakref.WeakValueDictionary[str, DeviceSource]" = weakref.WeakValueDictionary()


def device_options(extra_cuda_cflags: Flags, compiler: str | None, arch_specific: bool) -> dict[str, Any]:
    """Checks the arguments that `Kernel` and `Module` take alike, and returns them as fields of a spec."""
    if compiler not in (None, "auto", "nvrtc", "nvcc"):
        raise ValueError(f"compiler must be nvrtc, nvcc or None, got {compiler!r}")
    options = flags.parse_for_nvcc(as_flags("extra_cuda_cflags", extra_cuda_cflags))
    arch_specific = bool(arch_specific) or device_flags.asks_for_specific_arch(options)
    return {"cuda_flags": options, "compiler": compiler, "arch_specific": arch_specific}


def read_program(spec: Spec) -> "Program":
    """Scans the source for what it declares, outside a build. A warm load never does."""
    with no_fork:
        from ..cuda_source import sources
        from ..cuda_source.tokens import NeedsNvcc

    try:
        return sources.read(spec, cuda_version_for(spec))
    except NeedsNvcc as error:
        raise CompileError(f"{error}\nwhile reading {spec.markers[0]}") from None


def parameter_names(spec: KernelSpec, count: int) -> list[str]:
    """Reads them from the source, for when no build has them."""
    try:
        return read_program(spec).parameter_names(spec.entry.expression, count)
    except (CompileError, OSError):
        return [f"argument {index + 1}" for index in range(count)]


class DeviceSource:
    """One declaration. Its pickled copies in the same process are the same object, so they share its variables."""

    def __init__(self, spec: Spec, owner: str, *, is_module: bool, token: str | None = None) -> None:
        """`owner` tells it from others of the same name. A later one with the same owner replaces it for `prewarm`."""
        self.spec, self.owner, self.is_module = spec, owner, is_module
        self.instances: dict[EntryName, None] = {}  # of its templates, as far as they have been named
        self._token = token or os.urandom(12).hex()
        self._variables = cache_once(self._new_variables)
        _by_token[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.spec, self.owner, self.is_module, self._token, list(self.instances))

    def variables(self, variant: Spec, device: int) -> SharedVariables:
        return self._variables(variant.markers, variant.cuda_flags, device)

    def _new_variables(self, markers: tuple[str, ...], cuda_flags: flags.Options, device: int) -> SharedVariables:
        spec = replace(self.spec, markers=markers, cuda_flags=cuda_flags)
        spec = replace(spec, arch=target_for(spec, gpu.device_arch(device)))
        return SharedVariables(spec, device, self._token, self.instances.copy)


def _unpickle(spec: Spec, owner: str, is_module: bool, token: str, instances: list[EntryName]) -> DeviceSource:
    source = _by_token.get(token) or DeviceSource(spec, owner, is_module=is_module, token=token)
    source.instances.update(dict.fromkeys(instances))
    return source
