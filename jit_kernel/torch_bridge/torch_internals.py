"""Every private torch API that the package uses. `make test-torch` tries them on another torch version."""

import contextlib
import ctypes
import functools
import logging
import operator
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_keys
from torch.autograd import forward_ad
from torch.nn.modules import linear as torch_linear
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch as python_dispatch
from torch.utils._device import DeviceContext

from ..once import no_fork
from .walk import tensors_in

log = logging.getLogger("jit_kernel")

F = TypeVar("F", bound=Callable)
OpOverload = torch._ops.OpOverload


def _keys(*names: str) -> int:
    """The bits of those dispatch keys that this torch has."""
    bits = 0
    for name in names:
        if name in DispatchKey.__members__:
            bits |= DispatchKeySet(DispatchKey.__members__[name]).raw_repr()
    return bits


# Any other key means that the dispatcher has work to do before a kernel may run.
_PLAIN_TENSOR_KEYS = _keys(
    "CPU", "CUDA", "HIP", "MPS", "XPU", "PrivateUse1", "ADInplaceOrView", "AutogradCPU", "Named",
    *(name for name in DispatchKey.__members__ if name.startswith("Autocast")),
)  # fmt: skip
_PLAIN_THREAD_KEYS = _keys(
    "BackendSelect", "ADInplaceOrView", "PythonDispatcher", "PythonTLSSnapshot", "FuncTorchDynamicLayerBackMode"
)
_MODE_KEY = _keys("Python")
_SIGN_KEYS = _keys("Negative", "Conjugate")
_THREAD_KEYS_SYMBOL = b"_ZN3c104impl26raw_local_dispatch_key_setE"


def is_traced() -> bool:
    """Whether a tracer, a dispatch mode or a torch.func transform is on in this thread."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    keys = included.raw_repr() & ~excluded.raw_repr() & ~_PLAIN_THREAD_KEYS
    if keys == _MODE_KEY:
        return not all(isinstance(mode, _WriteMode) for mode in python_dispatch._get_current_dispatch_mode_stack())
    return bool(keys)


class WriteWatcher(Protocol):
    def will_write(self, tensors: Iterable[Tensor]) -> None: ...
    def will_draw(self, generator: torch.Generator | None) -> None: ...
    def will_launch(self, name: str, digest: str) -> None: ...
    def has_allocated(self, tensors: Sequence[Tensor], *, are_blank: bool) -> None: ...


class SchemaParameter(NamedTuple):
    name: str
    type: str
    written: bool
    optional: bool
    default: Any


def schema_parameters(schema: str) -> list[SchemaParameter]:
    found = []
    for each in torch._C.parse_schema(schema).arguments:
        optional = isinstance(each.type, torch._C.OptionalType)
        kind = each.type.getElementType() if isinstance(each.type, torch._C.OptionalType) else each.type
        is_written = bool(each.alias_info and each.alias_info.is_write)
        found.append(SchemaParameter(each.name, str(kind), is_written, optional, each.default_value))
    return found


def written_arguments(op: OpOverload, given: Mapping[str, Any]) -> list[Any]:
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


class _Intercepting(python_dispatch.TorchDispatchMode):
    """Hands each op to `run`, with its arguments by name."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[OpOverload, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        return self._run(op, dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs)


class _WriteMode(_Intercepting):
    """Only watches, so it does not count as tracing. It does send our launches through Python."""

    def __init__(self, watcher: WriteWatcher) -> None:
        super().__init__(self._watch)
        self.watcher = watcher

    def _watch(self, op: OpOverload, given: dict[str, Any]) -> Any:
        self.watcher.will_write(tensors_in(written_arguments(op, given)))
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.watcher.will_draw(given.get("generator"))
        result = op(**given)
        old = {each.untyped_storage().data_ptr() for each in tensors_in(given) if has_own_memory(each)}
        made = (each for each in tensors_in(result) if has_own_memory(each))
        new = [each for each in made if each.untyped_storage().data_ptr() not in old]
        self.watcher.has_allocated(new, are_blank="empty" in op.name())
        return result


@contextlib.contextmanager
def _inside(mode: _Intercepting) -> Iterator[None]:
    """Turns the mode on for this thread alone. Entering it would also set flags for the whole process."""
    python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        python_dispatch._pop_mode()


def watching_writes(watcher: WriteWatcher) -> contextlib.AbstractContextManager[None]:
    return _inside(_WriteMode(watcher))


def intercepting(run: Callable[[OpOverload, dict[str, Any]], Any]) -> contextlib.AbstractContextManager[None]:
    return _inside(_Intercepting(run))


unwatched = python_dispatch._disable_current_modes


def write_watchers() -> list[WriteWatcher]:
    """Returns those that must be told before a write that torch's dispatcher does not see."""
    stack = python_dispatch._get_current_dispatch_mode_stack()
    return [mode.watcher for mode in stack if isinstance(mode, _WriteMode)]


def is_transformed() -> bool:
    """Whether a torch.func transform is on."""
    return torch._C._are_functorch_transforms_active()


def has_own_memory(tensor: Tensor) -> bool:
    """False for fake, meta, sparse and wrapper tensors, whose data pointer says nothing."""
    return not _dispatch_keys(tensor).raw_repr() & ~(_PLAIN_TENSOR_KEYS | _SIGN_KEYS)


def needs_dispatcher(values: Iterable[object]) -> bool:
    """Whether something other than a kernel must see a call with these arguments."""
    for value in values:
        if isinstance(value, Tensor):
            overrides = (
                type(value) is not Tensor and value.__torch_function__ is not torch._C._disabled_torch_function_impl
            )
            if overrides or not has_own_memory(value):
                return True
    return is_traced()


def has_tangent(values: Iterable[object]) -> bool:
    """Whether one is a dual tensor of forward-mode AD."""
    return forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values
    )


def awaited(tensor: Tensor) -> Tensor:
    """The result of a collective that may still run, or else the tensor itself."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    return tensor.trigger_wait() if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor) else tensor


def version_of(tensor: Tensor) -> int:
    """Goes up with each write. An inference tensor has none."""
    return -1 if tensor.is_inference() else tensor._version


def has_host_memory(tensor: Tensor) -> bool:
    is_wrapper = torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor)
    return tensor.is_cpu and tensor.layout is torch.strided and not is_wrapper


def _is_only_placed(module: torch.nn.Module) -> bool:
    """Whether accelerate's hook for a `device_map` only moves its inputs to its weights. Our ops check for that."""
    state, hooks = module.__dict__, sys.modules.get("accelerate.hooks")
    hook, wrapper = state.get("_hf_hook"), getattr(state["forward"], "func", None)
    return bool(
        hooks
        and type(hook) is hooks.AlignDevicesHook
        and not (hook.offload or hook.io_same_device or hook.no_grad)  # type: ignore[union-attr]
        and getattr(wrapper, "__globals__", None) is vars(hooks)
        and state.get("_old_forward") == MethodType(type(module).forward, module)
    )


def is_watched(module: torch.nn.Module) -> bool:
    """Whether calling it runs more than its class's forward: a hook, or what another library put in its place."""
    state = module.__dict__
    everywhere = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    is_replaced = "forward" in state and not _is_only_placed(module)
    is_replaced |= type(module).__call__ is not torch_module.Module._wrapped_call_impl
    is_compiled = "_compiled_call_impl" in state
    return bool(state["_forward_hooks"] or state["_forward_pre_hooks"] or everywhere or is_replaced or is_compiled)


def global_hook_tables() -> list[Any]:
    return [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Returns the hooks that its call runs."""
    tables = (module._forward_hooks, module._forward_pre_hooks, *global_hook_tables())
    return [hook for hooks in tables for hook in hooks.values()]


def is_compiled(module: torch.nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def tables_of(module: torch.nn.Module) -> list[Any]:
    """The dicts that hold its attributes, tensors, submodules and hooks."""
    hooks = [module._forward_hooks, module._forward_pre_hooks]
    return [vars(module), module._parameters, module._buffers, module._modules, *hooks]


buffers_of = operator.attrgetter("_buffers")
parameters_of = operator.attrgetter("_parameters")
children_of = operator.attrgetter("_modules")


def has_tensors(module: torch.nn.Module) -> bool:
    """Whether it has parameters or buffers of its own."""
    return bool(module._parameters or module._buffers)


def leaf_parameters(module: Any) -> dict[str, Any] | None:
    """Returns None unless it is a module with no submodule and no buffer."""
    is_leaf = isinstance(module, torch_module.Module) and not (module._modules or module._buffers)
    return module._parameters if is_leaf else None


def twin_of(module: Any, kind: type, parameters: Any, buffers: Any = (), children: Any = ()) -> Any:
    """A shallow copy of that class, with these tensors and submodules."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(module), _parameters=dict(parameters), _buffers=dict(buffers), _modules=dict(children))
    return twin


def state_to_copy(owner: object) -> dict[str, Any]:
    """Returns its attributes, as `nn.Module.__getstate__` gives them."""
    return {name: value for name, value in vars(owner).items() if name != "_compiled_call_impl"}


def linear_operands(module: Any) -> tuple[Any, Any] | None:
    """The weight and bias of an `nn.Linear` whose call would do nothing but `F.linear` with those."""
    if type(module) is not torch_linear.Linear or is_watched(module):
        return None
    state, parameters = module.__dict__, module._parameters
    are_parameters = "weight" in parameters and "bias" in parameters and "weight" not in state and "bias" not in state
    is_stock = getattr(torch_linear.Linear.forward, "__globals__", None) is torch_linear.__dict__
    return (parameters["weight"], parameters["bias"]) if are_parameters and is_stock else None


def overrides_linear() -> bool:
    """Whether a library has replaced `F.linear`."""
    return torch_linear.F.linear is not torch._C._nn.linear


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is on in this thread, other than that of a default device."""
    return bool(torch._C._len_torch_function_stack()) and not all(
        type(mode) is DeviceContext for mode in torch.overrides._get_current_function_mode_stack()
    )


stock_attention = torch._C._nn.scaled_dot_product_attention


def picks_cudnn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    choice = torch._fused_sdp_choice(query, key, value, mask, 0.0, is_causal)
    return choice == torch._C._SDPBackend.CUDNN_ATTENTION.value


def flash_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Tensor:
    return torch._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal, scale=scale)[0]


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    return torch._scaled_dot_product_efficient_attention(query, key, value, bias, False, 0.0, is_causal, scale=scale)[0]


is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Returns the dtype to which autocast converts on this tensor's kind of device, if it is on."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _offset_of(words: list[tuple[int, int]], size: int) -> int:
    """The one offset within `size` bytes at which each address holds its word."""
    memories = [(struct.unpack(f"{size // 8}Q", ctypes.string_at(address, size)), word) for address, word in words]
    [index] = (index for index in range(size // 8) if all(memory[index] == word for memory, word in memories))
    return index * 8


def _try_thread_keys(c10: ctypes.CDLL) -> None:
    """Native code must see a dispatch mode in this thread's keys, where it reads them."""
    words = (ctypes.c_uint64 * 2).in_dll(c10, _THREAD_KEYS_SYMBOL.decode())  # included, then excluded
    with unwatched():
        without = words[0]
        with intercepting(lambda op, arguments: op(**arguments)):
            added = words[0] & ~without
    if not added & _MODE_KEY & ~_PLAIN_THREAD_KEYS:
        raise ValueError("a dispatch mode does not show in the thread's keys")


def native_internals() -> dict[str, Any] | None:
    """Finds in the running torch what include/jit_kernel/runtime/torch.h needs, rather than assume it.

    None if this torch is laid out otherwise. Python then checks every call, which is slower but as right.
    """
    with (
        unwatched(),
        torch._C._DisableFuncTorch(),
        torch._C.DisableTorchFunction(),
    ):
        with torch.inference_mode(False):
            samples = [plain := torch.empty(1, device="cpu"), torch._neg_view(plain)]
        with torch.inference_mode():
            samples.append(torch.empty(1, device="cpu"))
    try:
        c10, cpu = (ctypes.CDLL(name, os.RTLD_NOLOAD) for name in ("libc10.so", "libtorch_cpu.so"))
        _try_thread_keys(c10)
        functions = {
            "requires_grad": c10._ZNK3c1010TensorImpl13requires_gradEv,
            "is_grad_enabled": cpu.aoti_torch_grad_mode_is_enabled,
            "storage_size": cpu.aoti_torch_get_storage_size,
            "storage_offset": cpu.aoti_torch_get_storage_offset,
            "bump_version": cpu._ZN5torch8autograd4impl12bump_versionERKN2at6TensorE,
        }
        impl_offset = _offset_of([(id(sample), sample._cdata) for sample in samples], Tensor.__basicsize__ // 8 * 8)
        keys_offset = _offset_of([(sample._cdata, _dispatch_keys(sample).raw_repr()) for sample in samples], 192)
    except (OSError, AttributeError, ValueError) as error:
        log.warning(
            "calls will take longer, since torch %s is not laid out as we know it: %r", torch.__version__, error
        )
        return None
    return {
        **{name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()},
        "impl_offset": impl_offset,
        "keys_offset": keys_offset,
        "plain_tensor_keys": _PLAIN_TENSOR_KEYS,
        "plain_thread_keys": _PLAIN_THREAD_KEYS,
        "versioned_key": _keys("ADInplaceOrView"),
        "c10": c10._handle,
        "thread_keys_symbol": _THREAD_KEYS_SYMBOL,
        "forward_ad": vars(forward_ad),
        "level_name": "_current_level",
        "no_torch_function": torch._C._disabled_torch_function_impl,
    }


def has_backward(op: OpOverload) -> bool:
    """Whether `torch.library.register_autograd`, or the like, has given it one."""
    keys = ("Autograd", "AutogradCUDA", "AutogradCPU")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def constant_when_traced(fn: F) -> F:
    """Like `torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def undecidable_when_traced() -> type[Exception]:
    """Returns the exception that a comparison raises if a size depends on data."""
    with no_fork:
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def keep_view_offsets(written: Iterable[object]) -> None:
    """Call this while a custom op is traced, so that Inductor writes its views where they lie.

    Inductor has no lowering for `sym_storage_offset`. Its fallback gives None, which `as_strided` reads as 0.
    This can go once pytorch#198068 is fixed in every torch that we support.
    """
    if not any(isinstance(view, Tensor) and isinstance(view.storage_offset(), torch.SymInt) for view in written):
        return
    # Its disk caches may hold graphs that were compiled without the lowering.
    tag = torch.compiler.config.cache_key_tag
    if not tag.endswith("+view-offsets"):
        torch.compiler.config.cache_key_tag = f"{tag}+view-offsets"
    # If Inductor is to compile this graph, it is imported by the time the op is traced again.
    if lowering := sys.modules.get("torch._inductor.lowering"):
        op = torch.ops.aten.sym_storage_offset.default
        if op not in lowering.lowerings or op in lowering.fallbacks:
            lowering.fallbacks.discard(op)
            lowering.lowerings[op] = _lower_storage_offset


def _lower_storage_offset(tensor: object) -> Any:
    with no_fork:
        from torch._inductor.virtualized import V

    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


@contextlib.contextmanager
def allocating_in(device: int, pool: tuple[int, int]) -> Iterator[Callable[[], None]]:
    """This thread's GPU memory comes from that pool, which torch keeps until the function that this gives is called."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield functools.partial(torch._C._cuda_releasePool, device, pool)
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_to_all(targets: Sequence[Tensor], amounts: Sequence[int]) -> None:
    torch._foreach_add_(list(targets), list(amounts))


def sleep_on_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)
