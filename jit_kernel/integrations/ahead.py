"""Guesses the kernels of a patched model, so that its first call need not compile them one after another."""

from collections.abc import Iterator

import torch
from torch import nn

from ..ops import activation, matvec, model_rope, norm_kernel
from ..runtime import gpu
from ..warmup.needs import Need
from ..warmup.prewarm import build_guesses
from . import recognize, takeover, transformers


def _width(norm: nn.Module) -> int:
    weight = norm._parameters.get("weight")
    return len(weight) if weight is not None else vars(norm).get("normalized_shape", (0,))[-1]


def _norm(module: nn.Module, dtype: torch.dtype, *, add: bool) -> Iterator[Need]:
    if kind := recognize.norm(module) or recognize.norm(module, gated=True):
        stages = "gated" if kind.gate else "layernorm" if kind.op == "layernorm" else norm_kernel.rms_stages(add)
        yield norm_kernel.KERNEL, norm_kernel.variant(_width(module), dtype, add=add, stages=stages)


def _rope(module: nn.Module, dtype: torch.dtype) -> Iterator[Need]:
    state, is_neox = vars(module), takeover.library_of(module) != "diffusers"
    head_dim = state["inner_dim"] // state["heads"] if state.keys() >= {"inner_dim", "heads"} else state.get("head_dim")
    if not isinstance(head_dim, int):
        return
    across = not is_neox and any(recognize.norm(child) and _width(child) > head_dim for child in module.children())
    yield model_rope.KERNEL, model_rope.variant(head_dim, is_neox, dtype, across)


def _needs(module: nn.Module, fusions: str, dtype: torch.dtype) -> Iterator[Need]:
    """`fusions` is the module's line in the report."""
    yield from _norm(module, dtype, add=False)
    for child in module.children():
        if "add + norm" in fusions:
            yield from _norm(child, dtype, add=True)
        if "activation" in fusions and (op := recognize.activation(child)):
            yield activation.KERNEL, {"function": op.removesuffix("_and_mul"), "dtype": dtype}
    if "RoPE" in fusions:
        yield from _rope(module, dtype)
    if transformers.PRODUCTS in fusions:
        yield matvec.KERNEL, {"dtype": dtype}


def build_for(root: nn.Module, replaced: list[tuple[nn.Module, str]]) -> None:
    """Does nothing for a model that is not on a GPU yet."""
    matrix = next((each for each in root.parameters() if each.dim() == 2), None)
    if matrix is None or (device := gpu.index_of(matrix)) is None:
        return
    build_guesses((need for module, fusions in replaced for need in _needs(module, fusions, matrix.dtype)), device)
