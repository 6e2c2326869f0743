"""What Dynamo must be told, without the seconds that importing it takes."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable)


def constant_when_traced(fn: F) -> F:
    """Have Dynamo call `fn` while tracing and keep the result, like `torch.compiler.assume_constant_result`."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn
