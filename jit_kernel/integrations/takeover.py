"""Decides for one module whether our ops take it over, and does so."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from . import attention, diffusers, fused, products, recognize, subclass, transformers
from .rewrite import Rewritten, Unreadable, rewrite
from .rules import Match

LIBRARIES = {"transformers": transformers, "diffusers": diffusers}
# What a reader of the report would look for in it.
_OF_INTEREST = re.compile(r"(Norm|NormGated|MLP|Attention|Processor\w*|Layer|Block)$")


class Left(Exception):
    """Why a module stays as it is."""


def library_of(owner: object) -> str:
    return type(owner).__module__.partition(".")[0]


def check_version(library: str) -> None:
    if library in LIBRARIES:
        version, (first, beyond) = sys.modules[library].__version__, LIBRARIES[library].VERSIONS
        if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) < beyond:
            raise Left(f"{library} {version} is not a version that we know")


def _norm_forward(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    result = fused.try_norm(module, *args) if 0 < len(args) <= 2 and args[-1] is not None and not kwargs else None
    return stock(module, *args, **kwargs) if result is None else result


@functools.cache
def _norm_class(stock: Any, forward: Callable[..., Any]) -> type:
    return subclass.new_subclass(stock, "forward", functools.partial(_norm_forward, forward))


@functools.cache
def _rewritten(library: str, method: Callable[..., Any]) -> Rewritten | None:
    """Code from elsewhere, such as a model's own on the Hub, is mostly derived from transformers."""
    ours = LIBRARIES.get(library, transformers)
    found = rewrite(method, ours.RULES, {"ours": ours, "fused": fused, "products": products, "attention": attention})
    return found if found and any(match.what != transformers.PRODUCTS for match in found.matches) else None


@functools.cache
def _rewritten_class(stock: Any, name: str, function: Callable[..., Any]) -> type:
    return subclass.new_subclass(stock, name, function)


def _unknown_operand(match: Match, module: nn.Module, method: Any) -> str | None:
    for role, text in match.operands:
        found = getattr(module, text.partition(".")[2], None)
        if role == "ROPE" and not transformers.knows_rope(inspect.unwrap(method).__globals__.get(text)):
            return f"{text} is no RoPE that we have"
        if role == "ACT" and not recognize.activation(found):
            return f"{text} is no activation that we have"
        if role == "NORM" and found is not None and not recognize.norm(found):
            return f"{text} is no norm that we have"
    return None


def _choose(owner: Any, module: nn.Module) -> tuple[type, str] | None:
    stock, name = subclass.stock_class(owner), subclass.method_name(owner)
    if owner is module and "norm" in stock.__name__.lower() and not any(True for _ in module.children()):
        if not (kind := recognize.norm(module) or recognize.norm(module, gated=True)):
            raise Left("it computes no norm that we have")
        return _norm_class(stock, stock.forward), kind.op
    # A whole model is looked up by its class in too many places, and torch's own modules have nothing to fuse.
    if hasattr(stock, "save_pretrained") or library_of(owner) == "torch":
        return None
    try:
        found, why = _rewritten(library_of(owner), method := getattr(stock, name, None)), "no lines that we fuse"
    except Unreadable as error:
        found, why = None, str(error)
    if not found:
        if _OF_INTEREST.search(stock.__name__):
            raise Left(f"its {name}: {why}")
        return None
    unknown = {match.what: _unknown_operand(match, module, method) for match in reversed(found.matches)}
    if all(reasons := [why for what, why in unknown.items() if what != transformers.PRODUCTS]):
        raise Left(reasons[0])
    fusions = (what if why is None else f"not {what}, since {why}" for what, why in sorted(unknown.items()))
    return _rewritten_class(stock, name, found.function), "; ".join(fusions)


def take_over(owner: Any, module: nn.Module) -> str | None:
    """`owner` is `module` or its attention processor. Returns what is fused, or None if it is of no interest."""
    if not (chosen := _choose(owner, module)):
        return None
    if why := subclass.obstacle(owner):
        raise Left(why)
    subclass.set_class(owner, chosen[0])
    return chosen[1]
