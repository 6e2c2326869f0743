"""What `torch.compile` must be told, without the seconds that importing Dynamo takes."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch._C import _len_torch_dispatch_stack

dispatch_modes = _len_torch_dispatch_stack  # how many are on, such as FakeTensorMode

F = TypeVar("F", bound=Callable)


def constant_when_traced(fn: F) -> F:
    """Have Dynamo call `fn` while tracing and keep the result, like `torch.compiler.assume_constant_result`."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def pin_widths(tensors: Iterable[object]) -> None:
    """Make constant the symbols that a written view's offset shares with its last dimension.

    Inductor (seen in torch 2.10 to 2.13) takes the symbolic offset of a view that a custom op writes
    for 0. With `dynamic=True` that hits the K of a packed QKV, though its width never changes.
    """
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.dim():
            offset, width = tensor.storage_offset(), tensor.shape[-1]
            if isinstance(offset, torch.SymInt) and isinstance(width, torch.SymInt):
                for symbol in offset.node.expr.free_symbols & width.node.expr.free_symbols:
                    width.node.shape_env.evaluate_expr(symbol)
