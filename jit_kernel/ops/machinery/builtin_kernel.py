"""A built-in kernel: a folder under include/jit_kernel/ops, whose launcher is part of the host runtime."""

from collections.abc import Callable, Iterable
from typing import Any

from ...arch import arch_number
from ...kernels.axes import AxisValue
from ...kernels.template import KERNELS, Template, Variant, load_cubin
from ...loader import host_runtime, resolve
from ...once import cache_once
from ...specs import flags
from ...specs.spec import INCLUDE_DIR, BuiltinSpec, SourceCode
from ...torch_bridge import gpu

BOTH = (False, True)
OWNER = "jit_kernel"

# The kernels fuse by hand. Left to the compiler, a kernel's entry points could round differently.
# NVRTC starts sooner without its declarations of textures and the runtime API.
# Compiling the entry points side by side cuts a first call by up to a third.
_FLAGS = flags.parse(["--fmad=false", "--minimal", "--split-compile=4"])


class BuiltinKernel(Template):
    """`macros(**variant)` gives further macros that follow from the axes. The launcher can read them all.

    Among them `op` starts the entry points' names, and is the kernel's own name by default.
    """

    def __init__(
        self,
        name: str,
        *,
        macros: Callable[..., dict[str, AxisValue]] | None = None,
        valid: Callable[..., bool] | None = None,
        **axes: Iterable[AxisValue],
    ) -> None:
        source = INCLUDE_DIR / "jit_kernel" / "ops" / name / "kernel.cuh"
        super().__init__(BuiltinSpec((name,), device=SourceCode((source,)), cuda_flags=_FLAGS), axes, valid=valid)
        self._derived = macros
        self._cubin, self._library = cache_once(resolve.load), cache_once(self._load_library)
        self._launcher = cache_once(self._new_launcher)
        KERNELS[name, OWNER] = self

    def load(self, **variant: AxisValue) -> None:
        """Have a variant ready on the current GPU."""
        values = self._values(variant)
        self._library(gpu.device_index(), values)

    def launcher(self, name: str, fields: int, device: int, variant: Variant) -> int:
        return self._launcher(name, fields, device, *variant.items())

    def _macros(self, variant: Variant) -> dict[str, AxisValue]:
        return {**variant, "op": self.name, **(self._derived(**variant) if self._derived else {})}

    def _load_library(self, device: int, values: tuple[AxisValue, ...]) -> dict[str, Any]:
        found = self._cubin(self._spec_on(device, self._variant(values)), or_compatible=True)
        library = load_cubin(self.name, found, device)
        return {"library": library, "device": device, "arch": arch_number(str(found.manifest.arch))}

    def _new_launcher(self, name: str, fields: int, device: int, *variant: tuple[str, AxisValue]) -> int:
        values = self._values(dict(variant))
        macros = self._macros(self._variant(values))
        native = {macro.upper(): value.encode() if isinstance(value, str) else value for macro, value in macros.items()}
        settings = {**self._library(device, values), "name": name.encode(), "fields": fields, "macros": native}
        return host_runtime.load().new_launcher(settings)
