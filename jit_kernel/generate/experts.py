"""Records a mixture of experts as products that index the experts where they lie."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.decode import experts, matvec
from ..patching.steps import gates
from ..patching.steps.launch import Unfused
from ..torch_bridge import torch_internals
from . import guards
from .tape import Recorder, aten, memory_of

_FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated"}


def has_known_experts(module: Any) -> bool:
    """Tells by the flags with which transformers picks among its own implementations of experts."""
    if not (state := vars(module)).keys() >= _FLAGS:
        return False
    forward = type(module).forward
    return (
        not (state.get("has_post_expert_norm") or state.get("_is_expert_parallel"))
        and guards.is_library(forward.__code__, getattr(forward, "__globals__", {}))
        and module.config._experts_implementation in (None, "auto", "eager", "batched_mm", "grouped_mm")
    )


def indexed_product(
    recorder: Recorder, x: Tensor, weight: Tensor, chosen: Tensor, out: Tensor, *, is_transposed: bool, **options: Any
) -> Tensor:
    """`x` has a row for each token, or one for each of its slots."""
    if is_transposed and x.dim() == 2:
        x = x[:, None].expand(-1, chosen.shape[1], -1)
    op = experts.OP if is_transposed else matvec.OP
    for rows, slots, result in zip(*(each.split(matvec.MAX_TOKENS) for each in (x, chosen, out)), strict=True):
        recorder.add_ours(op, op.arguments_from(input=rows, out=result, weight=weight, experts=slots, **options))
    return out


def _fused_gate(module: Any) -> int | None:
    """Returns the activation as `matvec` numbers it, if that kernel can do all up to the second product."""
    is_default = getattr(type(module)._apply_gate, "__qualname__", None) == "_default_apply_gate"
    if not (is_default and module.has_gate and module.is_concatenated) or module.has_bias or module.is_transposed:
        return None
    try:
        with torch_internals.unwatched():  # since it may try the activation
            return matvec.GATED_OPS.index(gates.op_for(module.act_fn).name)
    except Unfused:
        return None


def _is_a_ranking(recorder: Recorder, chosen: Tensor, count: int) -> bool:
    """Whether `topk` alone made it from one score for each expert, so that a token's experts all exist and differ."""
    writers = [call for call in recorder.calls if memory_of(chosen) in call.writes]
    if [call.op for call in writers] != [aten.topk.default]:
        return False
    scores, places = writers[0]["self"], writers[0].results[1]
    is_along_rows = writers[0]["dim"] in (None, -1, scores.dim() - 1) and places.is_contiguous()
    has_same_rows = (places.numel(), places.shape[-1]) == (chosen.numel(), chosen.shape[1])
    return is_along_rows and has_same_rows and scores.shape[-1] <= count


def forward(recorder: Recorder, module: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Stands in for the forward of transformers' experts."""
    x, chosen, count = x.contiguous(), chosen.contiguous(), len(module.down_proj)
    if _is_a_ranking(recorder, chosen, count):
        parts = _by_slot(recorder, module, x, chosen)
    else:  # a token may name an expert twice, so each slot counts as a token; one past the last means no expert
        is_empty = chosen == count
        shares, alone = shares.masked_fill(is_empty, 0), chosen.masked_fill(is_empty, 0).view(-1, 1)
        rows = x[:, None].expand(-1, chosen.shape[1], -1).contiguous().flatten(0, 1)
        parts = _by_slot(recorder, module, rows, alone).view(*chosen.shape, -1)
    total = parts[:, 0].float() * shares[:, :1]
    for slot in range(1, chosen.shape[1]):  # all of which becomes one kernel
        total = torch.addcmul(total, parts[:, slot], shares[:, slot, None])
    return total.to(x.dtype)


def _by_slot(recorder: Recorder, module: Any, x: Tensor, chosen: Tensor) -> Tensor:
    """Returns the output of each token's experts, which must all differ."""

    def layer(name: str, rows: Tensor) -> Tensor:
        weight, is_transposed = getattr(module, name), module.is_transposed
        out = x.new_empty(*chosen.shape, weight.shape[2 if is_transposed else 1])
        indexed_product(recorder, rows.contiguous(), weight, chosen, out, is_transposed=is_transposed)
        return out + functional.embedding(chosen, getattr(module, f"{name}_bias")) if module.has_bias else out

    if (function := _fused_gate(module)) is not None:
        gate, up = module.gate_up_proj.chunk(2, 1)
        inner = x.new_empty(*chosen.shape, gate.shape[1])
        indexed_product(recorder, x, gate, chosen, inner, is_transposed=False, weight2=up, gate=function)
    elif module.has_gate:
        inner = module._apply_gate(layer("gate_up_proj", x).flatten(0, 1)).unflatten(0, chosen.shape)
    else:
        inner = module.act_fn(layer("up_proj", x))
    return layer("down_proj", inner)
