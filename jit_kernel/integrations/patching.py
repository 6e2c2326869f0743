"""`patch` and `unpatch`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn


class PatchReport:
    """`replaced` says what was fused, and `left` why nothing was, by module path. Print it for a summary."""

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


def _owners(prefix: str, root: nn.Module) -> Iterator[tuple[str, Any, nn.Module]]:
    """Each module and each attention processor, with its path and its module."""
    for path, module in root.named_modules(prefix=prefix):
        yield path, module, module
        if callable(processor := vars(module).get("processor")) and hasattr(module, "set_processor"):
            yield f"{path}.processor", processor, module


def patch(model: Any) -> PatchReport:
    """Put our ops into a transformers or diffusers model, a PEFT wrapper or a pipeline, in place.

    Whatever is done to the model before or after, each call gives the stock result within rounding: by our ops in eager
    inference, and otherwise by the stock code. Parameters, submodules and hooks are not touched.
    """
    from . import ahead, takeover

    report = PatchReport()
    for prefix, root in _roots(model).items():
        owners = list(_owners(prefix, root))
        try:
            for library in {takeover.library_of(owner) for _, owner, _ in owners}:
                takeover.check_version(library)
        except takeover.Left as why:
            report.left[prefix], report._classes[prefix] = str(why), type(root).__name__
            continue
        for path, owner, module in owners:
            report._classes[path] = type(owner).__name__
            try:
                if what := takeover.take_over(owner, module):
                    report.replaced[path] = what
            except takeover.Left as why:
                report.left[path] = str(why)
        ahead.build_for(
            root, [(module, report.replaced[path]) for path, _, module in owners if path in report.replaced]
        )
    return report


def unpatch(model: Any) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    from . import subclass

    for prefix, root in _roots(model).items():
        for _, owner, _ in _owners(prefix, root):
            if subclass.is_patched(owner):
                subclass.set_class(owner, subclass.stock_class(owner))
