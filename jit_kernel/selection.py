"""Which variants a prewarm or a listing is about."""

from collections.abc import Iterable, Mapping
from typing import Any

from . import gpu
from .checks.expect import FLOATS
from .errors import ToolchainError
from .kernel import KERNELS, Kernel, Variant, spell
from .models.config import ModelConfig
from .models.needs import needs_of, stated_dtype
from .ops.dispatch import OPS

Filters = Mapping[str, Any]


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _kernel(name: str | Kernel) -> Kernel:
    if isinstance(name, Kernel):
        return name
    if name in KERNELS or name in OPS:
        return KERNELS.get(name) or OPS[name].kernel
    raise ValueError(f"there is no kernel or op named {name!r}; the kernels are {', '.join(sorted(KERNELS))}")


def _allowed_values(kernels: list[Kernel], where: Filters) -> dict[str, list[str]]:
    allowed = {axis: [spell(value) for value in _several(values)] for axis, values in where.items()}
    for axis, values in allowed.items():
        known = dict.fromkeys(spell(value) for kernel in kernels for value in kernel.axes.get(axis, ()))
        if not known:
            raise ValueError(f"none of the chosen kernels has an axis {axis!r}")
        if unknown := [value for value in values if value not in known]:
            raise ValueError(f"{axis} must be one of {', '.join(known)}, got {unknown[0]!r}")
    return allowed


def select(names: Iterable[str | Kernel], where: Filters, model: object = None) -> list[tuple[Kernel, Variant]]:
    """A filter narrows the kernels that have its axis, and leaves the others whole."""
    kernels = list(dict.fromkeys(map(_kernel, names))) or list(KERNELS.values())
    allowed = _allowed_values(kernels, where)
    chosen = [
        (kernel, variant)
        for kernel in kernels
        for variant in kernel.variants()
        if all(spell(value) in allowed[axis] for axis, value in variant.items() if axis in allowed)
    ]
    if model is not None:
        config = ModelConfig(model)
        dtypes = [dtype for dtype in FLOATS if spell(dtype) in allowed.get("dtype", ())] or [stated_dtype(config)]
        needs = [need for dtype in dtypes for need in needs_of(config, dtype)]
        chosen = [item for item in chosen if item in needs]
    if not chosen:
        raise ValueError("no kernel variant matches this selection")
    return chosen


def architectures(arch: Any) -> list[str]:
    """Those named, or else those of the visible GPUs."""
    if arch is not None and _several(arch):
        return list(dict.fromkeys(map(gpu.parse_arch, _several(arch))))
    if not gpu.available():
        raise ToolchainError("no NVIDIA GPU is visible, so name the architectures, for example --arch 90")
    return gpu.visible_archs()
