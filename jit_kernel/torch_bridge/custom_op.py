"""`register_custom_op`: opaque to `torch.compile`, and free of the dispatcher's cost in eager calls."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from . import native, torch_internals
from .torch_internals import OpOverload
from .walk import tensors_in

F = TypeVar("F", bound=Callable[..., Any])
Autograd = tuple[Callable[..., Any] | None, Callable[..., Any] | None]  # backward and setup_context

NAMESPACE = "jit_kernel"
_BESIDE_BUILTIN = "user"  # the overload that a user's op gets if a built-in one has its name

_libraries: dict[str, torch.library.Library] = {}
_user_ops: dict[str, "_UserOp"] = {}


def define_op(qualified_name: str, schema: str, impl: Callable[..., Any], fake: Callable[..., Any]) -> OpOverload:
    """Register an operator, in place of any that we registered under this name."""
    namespace, name = qualified_name.split("::")
    if qualified_name in _libraries:
        torch_internals.destroy(_libraries.pop(qualified_name))
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, impl, "CompositeExplicitAutograd")
    for key in ("Negative", "Conjugate"):  # torch's own handling fails on most ops that write
        library.impl(name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(qualified_name, fake, lib=library)
    _libraries[qualified_name] = library
    name, _, overload_name = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload_name or "default")


class _UserOp:
    """A registered function. It pickles as its registration, which a Ray worker then repeats."""

    def __init__(
        self, name: str, fn: Callable[..., Any], mutated: tuple[str, ...], fake: Callable[..., Any], autograd: Autograd
    ) -> None:
        self.name, self.fn, self.mutated, self.fake, self.autograd = name, fn, mutated, fake, autograd
        self.origin = (fn.__module__, fn.__qualname__)
        self._parameters = list(inspect.signature(fn).parameters)
        self._places = [(self._parameters.index(argument), argument) for argument in mutated]
        if name in _user_ops and _user_ops[name].origin != self.origin:  # the same, as when a notebook cell runs twice
            raise ValueError(f"the op {name} exists already; choose another op_name")
        is_builtin = name in _libraries and (name not in _user_ops or f"{name}.{_BESIDE_BUILTIN}" in _libraries)
        schema = torch.library.infer_schema(fn, mutates_args=mutated)
        qualified = f"{name}.{_BESIDE_BUILTIN}" if is_builtin else name
        self.op = define_op(qualified, schema, self._dispatched, self._trace)
        if autograd[0]:
            torch.library.register_autograd(
                qualified, autograd[0], setup_context=autograd[1], lib=_libraries[qualified]
            )
        _user_ops[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name, self.fn, self.mutated, self.fake, self.autograd)

    def _written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in self._places])

    def _refuse_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Below the dispatcher gradients are still on only if the op has no backward."""
        native.refuse_gradients(self.name, tensors_in((args, kwargs)))

    def _dispatched(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_gradients(args, kwargs)
        return self.run(*args, **kwargs)

    def _trace(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_gradients(args, kwargs)
        torch_internals.keep_view_offsets(self._written(args, kwargs))
        return self.fake(*args, **kwargs)

    def _prepared(self, name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
            return [self._prepared(name, item) for item in value]
        if not (isinstance(value, Tensor) and torch_internals.has_own_memory(value)):
            return value
        native.require_storage(f"{self.name}: {name}", value, native.byte_span(value))
        return native.with_own_values(f"{self.name}: {name}", value, written=name in self.mutated)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function as the dispatcher would call a kernel."""
        args = (*map(self._prepared, self._parameters, args), *args[len(self._parameters) :])
        kwargs = {name: self._prepared(name, value) for name, value in kwargs.items()}
        for watcher in torch_internals.write_watchers():
            watcher.will_write(self._written(args, kwargs))
        return self.run_plain(args, kwargs)

    def run_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.fn(*args, **kwargs)
        if self._places:
            increment_version(self._written(args, kwargs))
        return result

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if native.is_plain(*args, *kwargs.values()):
            return self.run_plain(args, kwargs)
        tensors = tensors_in((args, kwargs))
        native.refuse_tangents(self.name, tensors)
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if needs_gradient and torch_internals.has_backward(self.op):
            return self.op(*args, **kwargs)
        if torch_internals.is_transformed():
            native.refuse_gradients(self.name, tensors)
        return (self.op if torch_internals.needs_dispatcher(tensors) else self.run)(*args, **kwargs)


def _unpickled(
    name: str, fn: Callable[..., Any], mutated: tuple[str, ...], fake: Callable[..., Any], autograd: Autograd
) -> _UserOp:
    known = _user_ops.get(name)
    if known and known.fn.__code__ == fn.__code__:  # registering again would break the calls that hold it
        twin = object.__new__(_UserOp)
        vars(twin).update(vars(known), fn=fn)
        return twin
    return _UserOp(name, fn, mutated, fake, autograd)


def _default_fake(fn: Callable[..., Any], schema: str, out_shape: str | None) -> Callable[..., Any]:
    if out_shape is None:
        if not schema.endswith("-> ()"):
            raise ValueError(f"{fn.__name__} returns a value, so register_custom_op needs out_shape or fake_impl")
        return lambda *args, **kwargs: None
    signature = inspect.signature(fn)
    if out_shape not in signature.parameters:
        raise ValueError(f"out_shape must name an argument of {fn.__name__}, got {out_shape!r}")
    return lambda *args, **kwargs: torch.empty_like(signature.bind(*args, **kwargs).arguments[out_shape])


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
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
) -> Any:
    """Make an annotated function opaque to `torch.compile`. Eager calls on plain tensors go straight to it.

    Args:
        fn: The function, whose parameters and result have type annotations.
        op_name: "name", which goes into the namespace `jit_kernel`, or "namespace::name".
        mutates_args: The arguments that it writes.
        out_shape: The argument `x` for which the result is like `torch.empty_like(x)`.
        fake_impl: For any other result, a function that makes it from fake tensors.
        backward, setup_context: As in `torch.library.register_autograd`.

    Example:
        >>> @jk.register_custom_op(mutates_args=["x"])
        ... def twice_(x: torch.Tensor) -> None:
        ...     TWICE[1, x.numel()](x)
    """
    if fn is None:
        options = {"op_name": op_name, "mutates_args": mutates_args, "out_shape": out_shape, "fake_impl": fake_impl}
        return functools.partial(register_custom_op, **options, backward=backward, setup_context=setup_context)
    name = op_name or fn.__name__
    if not re.fullmatch(r"([A-Za-z_]\w*::)?[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"op_name must be an identifier or namespace::identifier, got {name!r}")
    if out_shape is not None and fake_impl is not None:
        raise ValueError("register_custom_op takes out_shape or fake_impl, not both")
    if isinstance(mutates_args, str):
        raise TypeError(f"mutates_args must be a list of names, got {mutates_args!r}")
    mutated = tuple(mutates_args or ())
    for keyword, given in (("backward", backward), ("setup_context", setup_context)):
        if given is not None and not callable(given):
            raise TypeError(f"{keyword} must be a function, got {given!r}")
    if setup_context and not backward:
        raise ValueError("setup_context saves what backward needs, so give backward too")
    if backward and mutated:
        raise ValueError(f"{name} writes {mutated[0]}, and torch gives no backward to such an op; return a new tensor")
    schema = torch.library.infer_schema(fn, mutates_args=mutated)
    fake = fake_impl or _default_fake(fn, schema, out_shape)
    registered = _UserOp(name if "::" in name else f"{NAMESPACE}::{name}", fn, mutated, fake, (backward, setup_context))

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return registered.op(*args, **kwargs) if is_dynamo_compiling() else registered.call(args, kwargs)

    return call
