"""Which variants a prewarm or a listing is about."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from ..arch import parse_arch
from ..errors import ToolchainError
from ..jit.axes import spell
from ..jit.template import KERNELS, Template, Variant
from ..models.config import ModelConfig
from ..ops.builtin_kernel import BuiltinKernel
from ..ops.expect import FLOATS
from ..ops.op import OPS
from ..runtime import gpu
from .needs import needs_of, stated_dtype

log = logging.getLogger("jit_kernel")

Filters = Mapping[str, Any]


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def kernels_named(name: str) -> list[Template]:
    """The kernels of that name, and the kernel of that op. A user's kernel may share its name with a built-in one."""
    of_ops = [op.kernel for op in OPS.values() if name in (op.name, *op.aliases)]
    return [kernel for kernel in KERNELS.values() if kernel.name == name or kernel in of_ops]


def _kernels(name: str | Template) -> list[Template]:
    if found := [name] if isinstance(name, Template) else kernels_named(name):
        return found
    known = ", ".join(sorted({kernel.name for kernel in KERNELS.values()}))
    raise ValueError(f"there is no kernel or op named {name!r}; the kernels are {known}")


def _allowed_values(kernels: list[Template], where: Filters) -> dict[str, list[str]]:
    allowed = {axis: [spell(value) for value in _several(values)] for axis, values in where.items()}
    for axis, values in allowed.items():
        known = dict.fromkeys(spell(value) for kernel in kernels for value in kernel.axes.get(axis, ()))
        if not known:
            raise ValueError(f"none of the chosen kernels has an axis {axis!r}")
        if unknown := [value for value in values if value not in known]:
            raise ValueError(f"{axis} must be one of {', '.join(known)}, got {unknown[0]!r}")
    return allowed


def select(names: Iterable[str | Template], where: Filters, model: object = None) -> list[tuple[Template, Variant]]:
    """A filter narrows the kernels that have its axis, and a model the built-in kernels. The others stay whole."""
    named = list(dict.fromkeys(kernel for name in names for kernel in _kernels(name)))
    kernels = named or list(KERNELS.values())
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
        needs = needs_of(config, dtypes)
        chosen = [item for item in chosen if item in needs or not isinstance(item[0], BuiltinKernel)]
    if not chosen:
        raise ValueError("no kernel variant matches this selection")
    for kernel in named:
        if not any(kernel is other for other, _ in chosen):
            log.warning("no variant of %s matches this selection, so it is left out", kernel.name)
    return chosen


def architectures(arch: Any) -> list[str]:
    """Those named, or else those of the visible GPUs."""
    if arch is not None and _several(arch):
        return list(dict.fromkeys(map(parse_arch, _several(arch))))
    if not gpu.available():
        raise ToolchainError("no NVIDIA GPU is visible, so name the architectures, for example --arch 90")
    return gpu.visible_archs()
