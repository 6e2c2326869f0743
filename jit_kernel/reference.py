"""Every op in plain torch, with the same arguments and checks: what runs off NVIDIA GPUs, and a fallback on them.

Each function here is the public function's own code, with its routes leading to the op's torch version.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .ops.machinery.op import OPS, Op

__all__: list[str] = []


def _to_torch(op: Op) -> dict[bool, Callable[..., None]]:
    return dict.fromkeys((False, True), op.run_reference)


def _derive(module: str, routes: dict[int, Any]) -> None:
    # Without a __name__, Dynamo does not take these globals for the real module's.
    scope = {
        name: routes.get(id(value), value) for name, value in vars(sys.modules[module]).items() if name != "__name__"
    }
    for name, public in list(scope.items()):
        if isinstance(public, FunctionType) and public.__module__ == module and "Tensor" in str(public.__annotations__):
            twin = scope[name] = FunctionType(public.__code__.replace(), scope, name, public.__defaults__)
            functools.update_wrapper(twin, public, ("__doc__", "__annotations__", "__kwdefaults__"), ())
            del twin.__wrapped__  # type: ignore[attr-defined]
            twin.__module__ = __name__
            if not name.startswith(("_", "can_use_")):
                globals()[name] = twin
                __all__.append(name)


def __getattr__(name: str) -> Any:
    """Tells type checkers that the functions exist."""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_ROUTES = {id(op.routes): _to_torch(op) for op in OPS.values()}
for _module in dict.fromkeys(op.module for op in OPS.values()):
    _derive(_module, _ROUTES)
