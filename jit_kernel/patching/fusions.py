"""Each fusion as data: its name, the conditions under which it runs, and its kernels.

The report, the builds of `patch` and `prewarm --model` all come from here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..kernels.axes import spell
from ..kernels.template import Need
from ..ops import activation, model_rope, norm_kernel
from ..ops.decode import matvec
from ..ops.machinery.expect import FLOATS, HALVES
from ..ops.machinery.op import Op
from .steps import gates, norms, products, rope
from .steps.launch import Unfused, require_dtype, require_unwatched
from .subclass import stock_class


@dataclass(frozen=True)
class Setting:
    """What surrounds a module."""

    config: Any  # of the nearest whole model
    dtype: torch.dtype
    on_gpu: bool
    decodes: bool  # whether generate() calls it with one token
    is_cuda: bool  # unlike `on_gpu`, which holds under emulation too

    def leaves_to_torch(self, norm: Any) -> bool:
        """Outside decode, the cost of taking one of torch's own norms over outweighs what large inputs would gain."""
        return self.is_cuda and not self.decodes and stock_class(norm) in norms.TORCHS_NORMS


@dataclass(frozen=True)
class Site:
    """Where a rule has matched, in one module."""

    module: nn.Module
    setting: Setting
    words: Mapping[str, str]  # the source text that each placeholder stands for
    function: Callable[[str], Any]  # finds one by the name that the method calls it

    def child(self, word: str) -> Any:
        return getattr(self.module, self.words.get(word, "").partition(".")[2], None)

    def size(self, *names: str) -> int | None:
        """The first of these attributes that the module has."""
        return next((size for name in names if type(size := vars(self.module).get(name)) is int), None)


class Fusion(NamedTuple):
    name: str
    # Raises `Unfused` if a plain call would fall back, and gives None if the call would not get there at all.
    kernels: Callable[[Site], list[Need] | None]
    otherwise: "Fusion | None" = None  # what runs in its place
    is_minor: bool = False  # no reason by itself to take a module over
    is_futile: Callable[[Site], bool] = lambda site: False  # whether it would only cost time there


def require_float(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise Unfused(f"we have no kernels for {spell(dtype)}")


def norm_kernel_for(
    found: norms.Operands, module: Any, width: int, dtype: torch.dtype, *, add: bool = False, modulates: bool = False
) -> Need:
    """`width` serves if the norm does not state its own."""
    kind, weight, _ = found
    require_float(dtype)
    width = len(weight) if weight is not None else (vars(module).get("normalized_shape") or [width])[-1]
    stages = norm_kernel.rms_stages(add or modulates or weight is None)
    stages = "gated" if kind.gate else "layernorm" if kind.op == "layernorm" else stages
    return norm_kernel.KERNEL, norm_kernel.variant(width, dtype, add=add, stages=stages)


def width_of(setting: Setting) -> int:
    return next((size for size in [getattr(setting.config, "hidden_size", 0)] if type(size) is int), 0)


def of_norms(name: str, *, add: bool = False, modulates: bool = False, in_float32: bool = False) -> Fusion:
    def kernels(site: Site) -> list[Need]:
        needs, dtype = [], site.setting.dtype
        for module in (site.child(word) for word in site.words if word.startswith("NORM")):
            require_unwatched(module)
            kind, *vectors = found = norms.operands(module)
            require_dtype(dtype, *(() if in_float32 else vectors))
            if modulates and kind.op == "gemma_rmsnorm":
                raise Unfused("Gemma's norm has no modulation")
            needs.append(norm_kernel_for(found, module, width_of(site.setting), dtype, add=add, modulates=modulates))
        return needs

    return Fusion(name, kernels)


def of_activation(name: str, find_op: Callable[[Site], Op]) -> Fusion:
    def kernels(site: Site) -> list[Need]:
        experts = getattr(site.setting.config, "_experts_implementation", None)
        if type(site.module).__name__.endswith("Experts") and experts not in (None, "eager"):
            raise Unfused(f"its experts_implementation is {experts}")
        require_float(site.setting.dtype)
        function = find_op(site).name.removesuffix("_and_mul")
        return [(activation.KERNEL, {"function": function, "dtype": site.setting.dtype})]

    return Fusion(name, kernels)


def qk_norm_rope_kernel(site: Site, head_dim: int, is_neox: bool, across_heads: bool = False) -> Need:
    """For the norms NORM1 and NORM2 of Q and K, and NORM3 and NORM4 of a second stream, where the module has them."""
    dtype = site.setting.dtype
    rope.require_heads(dtype, head_dim)
    for q_norm, k_norm in ((site.child("NORM1"), site.child("NORM2")), (site.child("NORM3"), site.child("NORM4"))):
        if q_norm is not None or k_norm is not None:
            rope.norm_arguments(q_norm, k_norm, None, None, dtype)
    return model_rope.KERNEL, model_rope.variant(head_dim, is_neox, dtype, across_heads)


def _gemv_kernels(site: Site) -> list[Need] | None:
    setting = site.setting
    if not (setting.on_gpu and setting.decodes and setting.dtype in HALVES):
        return None
    for word in (word for word in site.words if word.startswith("LINEAR")):
        require_dtype(setting.dtype, *products.operands(site.child(word)))
    return [(matvec.KERNEL, {"dtype": setting.dtype})]


def never_decodes(site: Site) -> bool:
    return not site.setting.decodes


def _has_torchs_norm(site: Site) -> bool:
    return site.setting.leaves_to_torch(site.child("NORM"))


ADD_NORM = of_norms("add + norm", add=True)._replace(is_futile=_has_torchs_norm)
GATED_ACTIVATION = of_activation("gated activation", lambda site: gates.op_for(site.child("ACT")))
GATED_ADD = Fusion("gated add", lambda site: [])
GEMV = Fusion("batch-1 GEMV", _gemv_kernels, is_minor=True, is_futile=never_decodes)
