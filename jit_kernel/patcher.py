"""`patch`, its report, and `unpatch`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from . import settings
from .kernels.guesses import build_guesses
from .kernels.template import Need
from .once import no_fork
from .patching import explain
from .torch_bridge import gpu


class PatchReport:
    """By path in the model, `replaced` has the fusions that a plain call runs, and `left` why others do not.

    Example:
        >>> jk.patch(model).replaced["model.norm"]
        'rmsnorm'
    """

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self._classes: dict[str, str] = {}

    def __repr__(self) -> str:
        lines = []
        for title, found in (("Replaced", self.replaced), ("Left as they are", self.left)):
            counts = Counter((self._classes[path], text) for path, text in found.items())
            lines += [f"{title}:{'' if found else ' none'}"]
            lines += [f"{count:>6} x {name}: {text}" for (name, text), count in counts.items()]
        return "\n".join(lines)


def _roots(model: Any) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None)  # of a pipeline of diffusers; one of transformers has a `model`
    parts = parts if isinstance(parts, Mapping) else {"model": getattr(model, "model", None)}
    if roots := {name: part for name, part in parts.items() if isinstance(part, nn.Module)}:
        return roots
    raise TypeError(f"expected a torch module, or a pipeline of transformers or diffusers, got {type(model).__name__}")


def _set_graphs(root: nn.Module, are_wanted: bool) -> list[Need]:
    """Gives the kernels that they need."""
    with no_fork:
        from .patching import subclass
        from .patching.plan import generators

    kernels = []
    for model in generators(root):
        with no_fork:
            from .generate import generate

        stock = subclass.stock_class(model)
        subclass.set_class(model, generate.class_for(stock) if are_wanted else stock)
        generate.forget(model)
        kernels += generate.kernels_for(model) if are_wanted else []
    return kernels


def patch(model: Any, *, graphs: bool = True) -> PatchReport:
    """Put our ops into a transformers or diffusers model, a PEFT wrapper or a pipeline, in place.

    Whatever is done to the model before or after, each call gives the stock result within rounding: by our ops in eager
    inference, and otherwise by the stock code. Parameters, submodules and hooks are not touched.

    Args:
        model: Move it to its GPU and dtype first, so that its kernels are compiled now and side by side.
        graphs: Have `generate()` on a GPU replay each decode step as one CUDA graph wherever that is sure to be right.

    Example:
        >>> print(jk.patch(model))
        >>> model.generate(**inputs, max_new_tokens=64)
    """
    with no_fork:
        from .patching import subclass
        from .patching.plan import plans_for, source_of

    report, shown = PatchReport(), set()
    explain.forget_warnings()
    for prefix, root in _roots(model).items():
        plans = plans_for(root, prefix)
        for plan in plans:
            report._classes[plan.path] = name = type(plan.owner).__name__
            if plan.new_class:
                subclass.set_class(plan.owner, plan.new_class)
            if plan.fusions:
                report.replaced[plan.path] = "; ".join(sorted(plan.fusions, key=str.lower))
            if plan.obstacles:
                reasons = (f"no {fusion}, since {why}" if fusion else why for fusion, why in plan.obstacles.items())
                report.left[plan.path] = "; ".join(reasons)
            if plan.rewritten and name not in shown and settings.debug():
                shown.add(name)
                settings.debug_log().debug("%s now runs:\n%s", name, source_of(plan))
        kernels = [need for plan in plans for need in plan.kernels] + _set_graphs(root, graphs)
        device = next((index for index in map(gpu.index_of, root.parameters()) if index is not None), None)
        if device is not None:
            build_guesses(kernels, device)
    return report


def unpatch(model: Any) -> None:
    """Undo `patch`.

    Args:
        model: What `patch` was given. A model that is not patched stays as it is.

    Example:
        >>> jk.unpatch(model)
    """
    with no_fork:
        from .patching import subclass
        from .patching.plan import owners

    for prefix, root in _roots(model).items():
        _set_graphs(root, False)
        for plan in owners(prefix, root):
            if subclass.is_patched(plan.owner):
                subclass.set_class(plan.owner, subclass.stock_class(plan.owner))
