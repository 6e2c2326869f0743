"""Which variants a prewarm or a listing is about."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..arch import parse_arch
from ..errors import ToolchainError
from ..kernels.axes import spell
from ..kernels.module import Module
from ..kernels.template import KERNELS, Template, Unlisted, Variant
from ..models.config import ModelConfig
from ..ops.machinery.builtin_kernel import BuiltinKernel
from ..ops.machinery.expect import FLOATS
from ..ops.machinery.op import OPS
from ..specs.spec import Spec
from ..torch_bridge import gpu
from .needs import needs_of, stated_dtype

log = logging.getLogger("jit_kernel")

Filters = Mapping[str, Any]
Named = str | Template | Module


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def kernels_named(name: str) -> list[Template]:
    """The kernels of that name, and the kernel of that op. A user's kernel may share its name with a built-in one."""
    of_ops = [op.kernel for op in OPS.values() if name in (op.name, *op.aliases)]
    return [kernel for kernel in KERNELS.values() if kernel.name == name or kernel in of_ops]


def _kernels(name: Named) -> list[Template]:
    if isinstance(name, Module):
        return [name._all]
    if found := [name] if isinstance(name, Template) else kernels_named(name):
        return found
    known = ", ".join(sorted({kernel.name for kernel in KERNELS.values()}))
    raise ValueError(f"there is no kernel or op named {name!r}; the kernels are {known}")


def _listed_values(kernels: list[Template], axis: str) -> list[str]:
    choices = (kernel.axes.get(axis) for kernel in kernels)
    return list(dict.fromkeys(spell(value) for some in choices if isinstance(some, tuple) for value in some))


def _allowed_values(kernels: list[Template], where: Filters) -> dict[str, list[str]]:
    allowed = {axis: [spell(value) for value in _several(values)] for axis, values in where.items()}
    for axis, values in allowed.items():
        choices = [kernel.axes[axis] for kernel in kernels if axis in kernel.axes]
        if not choices:
            raise ValueError(f"none of the chosen kernels has an axis {axis!r}")
        known = _listed_values(kernels, axis)
        is_open = any(type(each) is not tuple for each in choices)
        if unknown := [value for value in values if value not in known and not (is_open and _is_int(value))]:
            expected = f"one of {', '.join(known)}" if known else "an int"
            raise ValueError(f"{axis} must be {expected}, got {unknown[0]!r}")
    return allowed


def _is_int(text: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9]\d*", text, re.ASCII))


@contextlib.contextmanager
def unless_unlisted(is_named: bool) -> Iterator[None]:
    """A kernel whose variants cannot be listed is an error if it was asked for, and is left out if not."""
    try:
        yield
    except Unlisted as error:
        if is_named:
            raise
        log.warning("left out %s", error)


def select(
    names: Iterable[Named], where: Filters, model: object = None, *, builtin: bool = True
) -> list[tuple[Template, Variant]]:
    """A filter narrows the kernels that have its axis, and a model the built-in kernels. The others stay whole."""
    named = list(dict.fromkeys(kernel for name in names for kernel in _kernels(name)))
    kernels = [each for each in named or KERNELS.values() if builtin or not isinstance(each, BuiltinKernel)]
    if not kernels:
        raise ValueError("only built-in kernels are chosen, and those are left out; name a Python module with --import")
    allowed = _allowed_values(kernels, where)
    numbers = {axis: list(map(int, filter(_is_int, values))) for axis, values in allowed.items()}
    needs = None
    if model is not None:
        config = ModelConfig(model)
        dtypes = [dtype for dtype in FLOATS if spell(dtype) in allowed.get("dtype", ())] or [stated_dtype(config)]
        needs = needs_of(config, dtypes)

    def variants_of(kernel: Template) -> list[Variant]:
        if needs is None or not isinstance(kernel, BuiltinKernel):
            return kernel._variants(numbers)
        of_model = {
            axis: sorted({each[axis] for other, each in needs if other is kernel}, key=str) for axis in kernel.axes
        }
        return [each for each in kernel._variants(of_model) if (kernel, each) in needs]

    def is_chosen(kernel: Template, variant: Variant) -> bool:
        axes = variant.keys() & allowed.keys()
        if needs is not None and isinstance(kernel, BuiltinKernel):
            axes.discard("dtype")  # which is the model's, though a part of it may work in float32
        return all(spell(variant[axis]) in allowed[axis] for axis in axes)

    chosen = []
    for kernel in kernels:
        with unless_unlisted(bool(named)):
            chosen += [(kernel, variant) for variant in variants_of(kernel) if is_chosen(kernel, variant)]
    for axis, values in allowed.items() if needs is None else ():
        # An axis that takes any int in one kernel must not let a mistyped value drop the others in silence.
        listed, found = _listed_values(kernels, axis), {spell(each[axis]) for _, each in chosen if axis in each}
        if listed and (unknown := [value for value in values if value not in {*listed, *found}]):
            raise ValueError(f"{axis} must be one of {', '.join(listed)}, got {unknown[0]!r}")
    if not chosen:
        raise ValueError("no kernel variant matches this selection")
    for kernel in named:
        if not any(kernel is other for other, _ in chosen):
            log.warning("no variant of %s matches this selection, so it is left out", kernel.name)
    return chosen


def architectures(arch: Any) -> list[str]:
    """Returns the architectures that are named, or else those of the visible GPUs."""
    if arch is not None and _several(arch):
        return list(dict.fromkeys(map(parse_arch, _several(arch))))
    if not gpu.available():
        raise ToolchainError("no NVIDIA GPU is visible, so name the architectures, for example --arch 90")
    return gpu.visible_archs()


def specs_for(
    kernels: Sequence[Named], arch: object, where: Filters | None, model: object, *, builtin: bool = True
) -> list[Spec]:
    chosen, specs = select(kernels, where or {}, model, builtin=builtin), []
    for target in architectures(arch):
        for kernel, variant in chosen:
            with unless_unlisted(bool(kernels)):
                specs += kernel._specs(target, variant)
    return list(dict.fromkeys(specs))
