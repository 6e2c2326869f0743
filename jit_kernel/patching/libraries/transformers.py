"""The lines that `patch` fuses in transformers' models."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...kernels.template import Need
from ...ops import rotary
from ...ops.decode import delta_rule
from ...ops.machinery.expect import HALVES
from ..fusions import ADD_NORM, GATED_ACTIVATION, GEMV, Fusion, Site, never_decodes, qk_norm_rope_kernel, require_float
from ..rules import Rule
from ..steps import delta
from ..steps.launch import Unfused
from ..steps.rope import Rope
from . import transformers_steps as steps

VERSIONS = ((5, 0), (6, 0))  # from, and up to


def _sizes(site: Site) -> tuple[int, int]:
    """Of the heads that the RoPE function is given, and of the part of them that turns."""
    is_cut = re.search("rot|_pe", site.words["Q"])
    if is_cut and (size := site.size("rotary_ndims", "qk_rope_head_dim", "rotary_dim")):
        return size, size
    if not (size := site.size("head_dim", "head_size", "attention_head_size")):
        raise Unfused("the module does not state its head size")
    parameters = getattr(site.setting.config, "rope_parameters", None)
    share = parameters.get("partial_rotary_factor", 1) if isinstance(parameters, Mapping) else 1
    return size, int(size * share)


def _rope_of(site: Site, forms: tuple[Callable[..., Any], ...]) -> tuple[Rope, int]:
    head_dim, turned = _sizes(site)
    reasons = []
    for form, width in ((form, width) for width in (turned, turned // 2, head_dim) for form in forms):
        try:
            return steps.rope_of(site.function(site.words["ROPE"]), form, head_dim, width), head_dim
        except Unfused as why:
            reasons.append(why)
    raise reasons[0]


def _rope_kernels(site: Site) -> list[Need]:
    (kind, head_dim), dtype = _rope_of(site, (steps.heads_first, steps.packed)), site.setting.dtype
    require_float(dtype)
    if not steps.is_fused(kind, dtype, head_dim, False):
        return [(rotary.KERNEL, rotary.variant(True, dtype))]
    return [qk_norm_rope_kernel(Site(site.module, site.setting, {}, site.function), head_dim, kind.is_neox)]


def _norm_rope_kernels(
    site: Site, form: Callable[..., Any] = steps.heads_first, across_heads: bool = False
) -> list[Need]:
    kind, head_dim = _rope_of(site, (form,))
    return [qk_norm_rope_kernel(site, head_dim, kind.is_neox, across_heads)]


def _short_attention(site: Site) -> list[Need] | None:
    weight, setting = next(site.module.parameters(), None), site.setting
    is_sdpa = getattr(setting.config, "_attn_implementation", None) == "sdpa"
    return (
        []
        if is_sdpa and setting.decodes and setting.dtype in HALVES and weight is not None and weight.is_cuda
        else None
    )


def _delta_rule_kernels(name: str, site: Site) -> list[Need] | None:
    if not site.setting.on_gpu:
        return None
    delta.require_known(site.function(name))
    variant: dict[str, Any] = {"key_dim": site.size("head_k_dim"), "value_dim": site.size("head_v_dim")}
    variant["dtype"] = site.setting.dtype
    if site.setting.dtype not in HALVES or not delta_rule.is_valid(**variant):
        raise Unfused("the kernel lacks its dtype or the size of its heads")
    return [(delta_rule.KERNEL, variant)]


_DELTA_RULES = ("torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule")
_ROPE = Fusion("RoPE", _rope_kernels)
_NORM_ROPE = Fusion("QK norm + RoPE", _norm_rope_kernels, otherwise=_ROPE)
_NORM_ROPE_ACROSS = _NORM_ROPE._replace(kernels=functools.partial(_norm_rope_kernels, across_heads=True))
_NORM_ROPE_ONE = Fusion("QK norm + RoPE", functools.partial(_norm_rope_kernels, form=steps.one_by_one))
_SHORT_ATTENTION = Fusion("short attention without cuDNN", _short_attention, is_futile=never_decodes)

_ATTENTION_LOOKUPS = ("ALL_ATTENTION_FUNCTIONS.get_interface(NAME, DEFAULT)", "ALL_ATTENTION_FUNCTIONS[NAME]")
_QKV = """
    Q = {q}
    K = {k}
    V = {v}
"""


def _joined_qkv(heads: str, values: str = "{}.view(S).transpose(1, 2)") -> Rule:
    """`heads` makes Q's or K's from a projection, and `values` V's."""
    old = _QKV.format(q=heads.format("LINEAR1(X)", 1), k=heads.format("LINEAR2(X)", 2), v=values.format("LINEAR3(X)"))
    new = _QKV.format(q=heads.format("Q", 1), k=heads.format("K", 2), v=values.format("V"))
    return Rule(GEMV, old, f"    Q, K, V = products.qkv(LINEAR1, LINEAR2, LINEAR3, X){new}")


RULES = [
    _joined_qkv("{0}.view(S).transpose(1, 2)"),
    _joined_qkv("MODULE{1}({0}.view(S)).transpose(1, 2)"),
    _joined_qkv("MODULE{1}({0})", "{}"),
    Rule(
        _NORM_ROPE,
        """
        Q = NORM1(QUERY).transpose(1, 2)
        K = NORM2(KEY).transpose(1, 2)
        V = VALUE
        C, S = P
        Q, K = ROPE(Q, K, C, S)
        """,
        """
        Q, K, V = QUERY, KEY, VALUE
        C, S = P
        Q, K = ours.norm_rope(NORM1, NORM2, ROPE, Q, K, C, S)
        """,
    ),
    Rule(
        _NORM_ROPE,
        """
        Q = NORM1(Q)
        K = NORM2(K)
        C, S = P
        Q, K = ROPE(Q, K, C, S)
        """,
        """
        C, S = P
        Q, K = ours.norm_rope_heads_first(NORM1, NORM2, ROPE, Q, K, C, S)
        """,
    ),
    Rule(
        _NORM_ROPE_ACROSS,
        """
        Q = NORM1(QUERY)
        K = NORM2(KEY)
        V = VALUE
        Q = Q.view(H).transpose(1, 2)
        K = K.view(H).transpose(1, 2)
        V = V.view(H).transpose(1, 2)
        C, S = P
        Q, K = ROPE(Q, K, C, S)
        """,
        """
        Q, K, V = QUERY, KEY, VALUE.view(H).transpose(1, 2)
        C, S = P
        Q, K = ours.norm_rope_across(NORM1, NORM2, ROPE, Q, K, H, C, S)
        """,
    ),
    Rule(
        _NORM_ROPE_ONE,
        "Q = NORM1(Q)\nQ = ROPE(Q, C, S, unsqueeze_dim=2)",
        "Q = ours.norm_rope_one(NORM1, ROPE, Q, C, S)",
    ),
    Rule(_ROPE, "Q, K = ROPE(Q, K, C, S)", "Q, K = ours.rope(ROPE, Q, K, C, S)"),
    *(Rule(_SHORT_ATTENTION, lookup, f"attention.interface({lookup})") for lookup in _ATTENTION_LOOKUPS),
    *(
        Rule(Fusion("delta rule", functools.partial(_delta_rule_kernels, name)), name, f"delta.rule({name})")
        for name in _DELTA_RULES
    ),
    Rule(
        ADD_NORM,
        """
        H = R + ADDEND
        R = H
        H = NORM(H)
        """,
        "H, R = norms.add_norm(NORM, R, ADDEND)",
    ),
    Rule(GATED_ACTIVATION, "ACT(LINEAR1(X)) * LINEAR2(X)", "products.gated(ACT, LINEAR1, LINEAR2, X)"),
    Rule(GATED_ACTIVATION, "ACT(INPUT) * UP", "gates.gated(ACT, INPUT, UP)"),
    Rule(GATED_ACTIVATION, "U * ACT(G)", "gates.gated(ACT, G, U)"),
    Rule(GEMV, "LINEAR(INPUT)", "products.linear(LINEAR, INPUT)"),
]
