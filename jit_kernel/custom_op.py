"""`register_custom_op`: opaque to `torch.compile`, and free of the dispatcher's cost in eager calls."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling

from .tracing import dispatch_modes

F = TypeVar("F", bound=Callable[..., Any])

NAMESPACE = "jit_kernel"
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

_libraries: dict[str, tuple[torch.library.Library, object]] = {}


def define_op(
    qualified_name: str, schema: str, impl: Callable[..., Any], fake: Callable[..., Any], origin: object = None
) -> torch._ops.OpOverload:
    """Register an operator. One from the same `origin` is replaced, as when a notebook cell runs twice."""
    namespace, name = qualified_name.split("::")
    if origin is not None and qualified_name in _libraries and _libraries[qualified_name][1] == origin:
        _libraries.pop(qualified_name)[0]._destroy()
    if qualified_name in _libraries:
        raise ValueError(f"the op {qualified_name} exists already; choose another op_name")
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, impl, "CompositeExplicitAutograd")
    torch.library.register_fake(qualified_name, fake, lib=library)
    _libraries[qualified_name] = (library, origin)
    return getattr(getattr(torch.ops, namespace), name).default


def _default_fake(fn: Callable[..., Any], schema: str, out_shape: str | None) -> Callable[..., Any]:
    if out_shape is None:
        if not schema.endswith("-> ()"):
            raise ValueError(f"{fn.__name__} returns a value, so register_custom_op needs out_shape or fake_impl")
        return lambda *args, **kwargs: None
    signature = inspect.signature(fn)
    if out_shape not in signature.parameters:
        raise ValueError(f"out_shape must name an argument of {fn.__name__}, got {out_shape!r}")
    return lambda *args, **kwargs: torch.empty_like(signature.bind(*args, **kwargs).arguments[out_shape])


def _is_special(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_special, value))
    return isinstance(value, torch.Tensor) and (type(value) not in PLAIN_TENSORS or value.is_meta)


@overload
def register_custom_op(fn: F, **options: Any) -> F: ...
@overload
def register_custom_op(fn: None = None, **options: Any) -> Callable[[F], F]: ...
def register_custom_op(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    op_name: str | None = None,
    mutates_args: Iterable[str] | None = None,
    out_shape: str | None = None,
    fake_impl: Callable[..., Any] | None = None,
) -> Any:
    """Make an annotated function opaque to `torch.compile`. Eager calls go straight to it.

    Args:
        op_name: "name", which goes into the namespace `jit_kernel`, or "namespace::name".
        mutates_args: The arguments that it writes.
        out_shape: The argument `x` for which the result is like `torch.empty_like(x)`.
        fake_impl: For any other result, a function that makes it from fake tensors.
    """
    if fn is None:
        return functools.partial(
            register_custom_op, op_name=op_name, mutates_args=mutates_args, out_shape=out_shape, fake_impl=fake_impl
        )
    name = op_name or fn.__name__
    if not re.fullmatch(r"([A-Za-z_]\w*::)?[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"op_name must be an identifier or namespace::identifier, got {name!r}")
    if out_shape is not None and fake_impl is not None:
        raise ValueError("register_custom_op takes out_shape or fake_impl, not both")
    if isinstance(mutates_args, str):
        raise TypeError(f"mutates_args must be a list of names, got {mutates_args!r}")
    schema = torch.library.infer_schema(fn, mutates_args=tuple(mutates_args or ()))
    fake = fake_impl or _default_fake(fn, schema, out_shape)
    op = define_op(name if "::" in name else f"{NAMESPACE}::{name}", schema, fn, fake, (fn.__module__, fn.__qualname__))

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or dispatch_modes() or _is_special((*args, *kwargs.values())):
            return op(*args, **kwargs)
        return fn(*args, **kwargs)

    return call
