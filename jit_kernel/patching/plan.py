"""Decides for each module which class it gets, what a plain call then fuses, and which kernels that takes."""

import ast
import functools
import inspect
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..arch import OLDEST_ARCH, arch_number
from ..kernels.template import Need
from ..torch_bridge import gpu, torch_internals
from ..torch_bridge.walk import code_objects
from . import explain, subclass
from .fusions import Fusion, Setting, Site, norm_kernel_for, width_of
from .libraries import diffusers, transformers
from .outline import Outline
from .recognition import recognize
from .rewrite import Rewritten, Unreadable, definition_of, rewrite
from .steps import attention, delta, gates, norms, products
from .steps.launch import Unfused, require_dtype

log = logging.getLogger("jit_kernel")

LIBRARIES = {"transformers": transformers, "diffusers": diffusers}
# What a reader of the report would look for in it, beside modules with weights of their own.
_HEAVY = re.compile(
    r"(MLP|FeedForward|Attention|Processor\w*|Layer|Block|Router|Gate|Gating|Experts|Mo[eE]|Mixer|Net)$"
)
_LIGHT = re.compile(r"Embed|Linear|Conv|Proj|Head")


@dataclass
class Plan:
    path: str
    owner: Any  # a module, or the attention processor of one
    module: nn.Module
    new_class: type | None = None
    rewritten: Rewritten | None = None
    fusions: set[str] = field(default_factory=set)
    obstacles: dict[str, str] = field(default_factory=dict)  # by fusion
    kernels: list[Need] = field(default_factory=list)


def library_of(owner: object) -> str:
    return type(owner).__module__.partition(".")[0]


def owners(prefix: str, root: nn.Module) -> Iterator[Plan]:
    """Each module and each attention processor, parents first."""
    for path, module in root.named_modules(prefix=prefix):
        yield Plan(path, module, module)
        if _processor_of(module):
            yield Plan(f"{path}.processor", module.processor, module)


def _processor_of(module: nn.Module) -> Any:
    return (
        processor if callable(processor := vars(module).get("processor")) and hasattr(module, "set_processor") else None
    )


def version_of(library: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules[library].__version__)[:2]))


def _unknown_version(library: str) -> str | None:
    first, beyond = LIBRARIES[library].VERSIONS
    is_known = first <= version_of(library) < beyond
    return None if is_known else f"{library} {sys.modules[library].__version__} is not a version that we know"


def _unservable_gpu(root: nn.Module) -> str | None:
    for weight in {each.device: each for each in root.parameters()}.values():
        index = gpu.index_of(weight)
        if index is None and weight.is_cuda:
            return "our kernels need an NVIDIA GPU"
        if index is not None and arch_number(gpu.device_arch(index)) < OLDEST_ARCH:
            return f"our kernels need sm_{OLDEST_ARCH} (Turing) or later, and its GPU is sm_{gpu.device_arch(index)}"
    return None


def _norm_forward(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    try:
        if kwargs or not 0 < len(args) <= 2 or args[-1] is None:
            raise Unfused("a norm is called with other arguments than an input and a gate")
        if not norms.is_best_left_to_torch(module, args[0]):
            return norms.alone(module, *args)
    except Unfused as why:
        explain.fell_back(why)
    return stock(module, *args, **kwargs)


@functools.cache
def _norm_class(stock: Any, forward: Callable[..., Any]) -> type:
    return subclass.new_subclass(stock, "forward", functools.partial(_norm_forward, forward))


_rewritten_class = functools.cache(subclass.new_subclass)


@functools.cache
def _rewritten(library: str, method: Callable[..., Any]) -> Rewritten | None:
    """Code from elsewhere, such as a model's own on the Hub, is mostly derived from transformers."""
    ours = LIBRARIES.get(library, transformers)
    helpers = {"ours": ours.steps, "attention": attention, "gates": gates, "norms": norms, "products": products}
    helpers["delta"] = delta
    found = rewrite(method, ours.RULES, helpers)
    return found if found and not all(match.fusion.is_minor for match in found.matches) else None


@functools.cache
def _outline(method: Any) -> Outline:
    return Outline(definition_of(inspect.unwrap(method)))


def _function_named(method: Any, name: str) -> Any:
    """One that the method defines, or a global."""
    inner = inspect.unwrap(method)
    code = next((each for each in code_objects(inner.__code__) if each.co_name == name), None)
    return _local_function(code, inner) if code and not code.co_freevars else inner.__globals__.get(name)


@functools.cache
def _local_function(code: Any, method: FunctionType) -> FunctionType:
    return FunctionType(code, method.__globals__)


class _Planner:
    def __init__(self, root: nn.Module, on_gpu: bool | None) -> None:
        self._settings = {id(root): self._setting(root, None, on_gpu)}
        # By submodule: the dtypes in which it is called, if its parent's code shows that, and the fusions that skip it.
        self._called: dict[int, set[torch.dtype]] = {}
        self._skipped: set[int] = set()
        self._gated: set[int] = set()  # those that are called with two arguments
        self._head_dims: dict[int, int | None] = defaultdict(lambda: None)
        self._on_gpu = on_gpu

    @staticmethod
    def _setting(module: Any, outer: Setting | None, on_gpu: bool | None) -> Setting:
        is_model = hasattr(module, "save_pretrained") and library_of(module) != "peft"
        if outer and not is_model:
            return outer
        weight = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))
        config, dtype = getattr(module, "config", None), getattr(module, "dtype", None) if is_model else None
        generates = (outer and outer.decodes) or (hasattr(module, "can_generate") and module.can_generate())
        decodes = bool(generates) and (hasattr(config, "vocab_size") or hasattr(config, "text_config"))
        on_gpu = gpu.index_of(weight) is not None if on_gpu is None else on_gpu
        return Setting(
            config, dtype if isinstance(dtype, torch.dtype) else weight.dtype, on_gpu, decodes, weight.is_cuda
        )

    def fill(self, plan: Plan) -> None:
        owner, module, setting = plan.owner, plan.module, self._settings[id(plan.module)]
        stock, is_leaf = subclass.stock_class(owner), not torch_internals.children_of(module)
        for name, child in module.named_children() if owner is module else ():
            inner = replace(setting, decodes=False) if name == "encoder" else setting
            self._settings[id(child)] = self._setting(child, inner, self._on_gpu)
            self._head_dims[id(child)] = vars(module).get("head_dim")
        try:
            if owner is module and "norm" in stock.__name__.lower() and is_leaf:
                self._fill_norm(plan, stock, setting)
            elif library_of(owner) != "torch" and not _processor_of(owner):  # torch's own have nothing to fuse
                self._fill_method(plan, stock, setting)
        except Unfused as why:
            plan.obstacles[""] = str(why)

    def _fill_norm(self, plan: Plan, stock: Any, setting: Setting) -> None:
        module = plan.module
        found = None if id(module) in self._gated else recognize.norm(module)
        if not (found := found or recognize.norm(module, gated=True)):
            raise Unfused("unsupported norm")
        _require_plain_class(module)
        is_left = setting.leaves_to_torch(module)
        if is_left and id(module) not in self._skipped:
            raise Unfused(norms.SOONER_BY_TORCH)
        plan.new_class = None if is_left else _norm_class(stock, stock.forward)
        for dtype in () if is_left else self._called.get(id(module), [setting.dtype]):
            require_dtype(dtype, *found[1:])
            plan.kernels.append(norm_kernel_for(found, module, self._head_dims[id(module)] or width_of(setting), dtype))
        if plan.kernels or id(module) in self._skipped:
            plan.fusions.add(found[0].op if plan.kernels else f"{found[0].op}, in its parent's fusion")

    def _fill_method(self, plan: Plan, stock: Any, setting: Setting) -> None:
        name, module = subclass.method_name(plan.owner), plan.module
        has_weights = (
            plan.owner is module and torch_internals.parameters_of(module) and not _LIGHT.search(stock.__name__)
        )
        # A whole model is looked up by its class in too many places to get another.
        is_model = hasattr(stock, "save_pretrained")
        is_heavy = not is_model and (has_weights or _HEAVY.search(stock.__name__))
        try:
            outline = _outline(method := getattr(stock, name, None))
            found = None if is_model else _rewritten(library_of(plan.owner), method)
        except Unreadable as error:
            if is_heavy:
                raise Unfused(f"its {name}: {error}") from None
            return
        site_of = functools.partial(Site, module, setting, function=functools.partial(_function_named, method))
        if found and all(match.fusion.is_futile(site_of(match.words)) for match in found.matches):
            found = None
        if found:
            _require_plain_class(plan.owner)
            plan.new_class, plan.rewritten = _rewritten_class(stock, name, found.function), found
        arguments = (module,) if plan.owner is module else (plan.owner, module)
        for call in outline.calls(found.definition if found else outline.definition):
            self._gated |= {id(getattr(module, call.name, None))} if len(call.node.args) == 2 else set()
            is_float32 = call.is_float32 or (is_model and getattr(setting.config, "residual_in_fp32", False))
            dtype = torch.float32 if is_float32 else setting.dtype
            self._note_call(getattr(module, call.name, None), dtype if outline.reaches(call.node, *arguments) else None)
        for match in found.matches if found else ():
            site = site_of(match.words)
            is_reached = outline.reaches(match.node, *arguments)
            is_fused = is_reached and _add(plan, match.fusion, site)
            for child in (site.child(word) for word in match.words if word.startswith(("NORM", "ACT"))):
                self._note_call(child, setting.dtype if is_reached and not is_fused else None)
                self._skipped |= {id(child)} if is_fused else set()
        if self._called.get(id(plan.owner)) == set():  # its parent never calls it
            plan.fusions = {f"{each}, in its parent's fusion" for each in plan.fusions if id(module) in self._skipped}
            plan.kernels = []
            return
        if is_heavy and not (plan.fusions or plan.obstacles):
            raise Unfused(f"its {name} runs no lines that we fuse")

    def _note_call(self, child: Any, dtype: torch.dtype | None) -> None:
        if isinstance(child, nn.Module):
            self._called.setdefault(id(child), set()).update([dtype] if dtype else [])


def _require_plain_class(owner: Any) -> None:
    if why := subclass.obstacle(owner):
        raise Unfused(why)


def _add(plan: Plan, fusion: Fusion, site: Site) -> bool:
    """Whether this fusion itself runs."""
    try:
        if (kernels := fusion.kernels(site)) is None:
            return False
    except Unfused as why:
        if fusion.otherwise:
            _add(plan, fusion.otherwise, site)
        else:
            plan.obstacles[fusion.name] = str(why)
        return False
    plan.fusions.add(fusion.name)
    plan.kernels += kernels
    return True


def plans_for(root: nn.Module, prefix: str = "", *, on_gpu: bool | None = None) -> list[Plan]:
    """Changes nothing. `on_gpu` says where the model will be, if that is not where it is."""
    plans = list(owners(prefix, root))
    libraries = LIBRARIES.keys() & {library_of(plan.owner) for plan in plans}
    why = next(filter(None, map(_unknown_version, libraries)), None) or _unservable_gpu(root)
    if why:
        log.warning("%s, so the model is left alone", why)
        return [replace(plans[0], obstacles={"": why})]
    planner = _Planner(root, on_gpu)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        for plan in plans:
            planner.fill(plan)
    return plans


def source_of(plan: Plan) -> str:
    assert plan.rewritten
    return ast.unparse(plan.rewritten.definition).replace("_jit_kernel_", "")


def generators(root: nn.Module) -> list[Any]:
    """The models of transformers in it whose `generate()` can be given graphs."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if not mixin or _unknown_version("transformers") or _unservable_gpu(root):
        return []
    return [each for each in root.modules() if isinstance(each, mixin) and not subclass.obstacle(each)]
